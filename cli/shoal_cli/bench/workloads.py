"""The requests that a benchmark sends.

Prompts are random token ids and end-of-sequence is ignored, so every engine does the same work whatever its weights.
A salt changes the ids and nothing else, which keeps a prefix cache from answering one run out of an earlier one.
"""

import random
from dataclasses import dataclass
from typing import Literal, NamedTuple

WorkloadName = Literal["single", "batch32", "mixed", "prefill"]

WARM_UP_TOKENS = 16


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    temperature: float
    due_s: float  # After the start of the run.


class Shape(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    due_s: float = 0.0


@dataclass(frozen=True)
class Workload:
    name: str
    shapes: list[Shape]
    temperature: float = 0.0

    @property
    def counts(self) -> Literal["input", "output"]:
        """The tokens that its rate is measured in. The first output token comes with the prefill."""
        return "input" if self.name == "prefill" else "output"

    def requests(self, salt: int, vocab_size: int | None) -> list[Request]:
        ids, modulus = random.Random(f"{self.name}/{salt}"), vocab_size or 10_001
        return [
            Request([ids.randint(100, 10_000) % modulus for _ in range(prompt)], output, self.temperature, due_s)
            for prompt, output, due_s in self.shapes
        ]

    def warm_up(self) -> "Workload":
        """The requests that are due at the start, with short outputs."""
        shapes = [Shape(prompt, min(output, WARM_UP_TOKENS)) for prompt, output, due_s in self.shapes if not due_s]
        return Workload(self.name, shapes, self.temperature)


def fixed(name: WorkloadName, scale: float = 1.0) -> Workload:
    """Published figures rest on these lengths. `scale` multiplies them, and the number of requests."""
    lengths = random.Random(0)
    full = {
        "single": [(128, 512)],
        "batch32": [(512, 256)] * 32,
        "mixed": [(lengths.randint(100, 1024), lengths.randint(100, 1024)) for _ in range(256)],
        "prefill": [(4000, 1)] * 32,
    }[name]

    def scaled(number: int) -> int:
        return max(1, round(number * scale))

    shapes = [Shape(scaled(prompt), scaled(output)) for prompt, output in full[: scaled(len(full))]]
    return Workload(name, shapes, 0.6 if name == "mixed" else 0.0)


def poisson(requests_per_s: float, count: int, prompt_tokens: int, output_tokens: int) -> Workload:
    """Independent arrivals, at the same times on every run. An infinite rate sends them all at once."""
    gaps, due_s, shapes = random.Random(0), 0.0, []
    for _ in range(count):
        shapes.append(Shape(prompt_tokens, output_tokens, due_s))
        due_s += gaps.expovariate(requests_per_s)
    return Workload(f"{requests_per_s:g}/s", shapes)
