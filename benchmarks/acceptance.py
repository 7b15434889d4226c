"""How many drafts are accepted, and what that does to speed: `python -m benchmarks.acceptance [--help] FLAGS`.

FLAGS go to `shoal serve`, as in `--speculative-algorithm NGRAM`. Without any, it measures plain decoding.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.table import print_header, print_row
from tests.support.servers import Server

NEW_TOKENS = 96
_LETTER = (
    "The comittee met on Wensday to discus the budget for the new library, but the desision was posponed because two "
    "members were away. The chair asked the treasurer to send a revised estimate for the roof and the heating before "
    "the next meeting, which will be held in the town hall on the first Monday of March."
)
_CODE = (
    "def mean(xs):\n    if not xs:\n        return 0.0\n    return sum(xs) / len(xs)\n\n"
    "def variance(xs):\n    centre = mean(xs)\n    return mean([(x - centre) ** 2 for x in xs])\n"
)
_RECORDS = '[{"name": "Oslo", "country": "Norway", "river": "Akerselva"}, {"name": "Lyon", "country": "France"}]'
PROMPTS = {
    "free text": (
        "Why is the sky blue?",
        "Write a short story about a lighthouse keeper.",
        "Write a Python function that checks whether a number is prime.",
        "List five things to pack for a week of hiking, with a reason for each.",
    ),
    "copying": (
        f"Fix the spelling: {_LETTER}",
        f"Repeat this text word for word: {_LETTER}",
        f"Add type hints to this code:\n\n```python\n{_CODE}```",
        f"Indent this JSON:\n\n{_RECORDS}",
    ),
}


def measure(server: Server, prompts: tuple[str, ...], temperature: float, streams: int) -> list[str]:
    def usage(prompt: str):
        messages = [{"role": "user", "content": prompt}]
        *_, last = server.client.generate(messages=messages, max_new_tokens=NEW_TOKENS, temperature=temperature, seed=0)
        return last.usage

    start = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        usages = list(pool.map(usage, prompts))
    spent_s = time.perf_counter() - start
    tokens, accepted = sum(each.completion_tokens for each in usages), sum(each.accepted_drafts for each in usages)
    checked = accepted + sum(each.rejected_drafts for each in usages)
    rate = f"{accepted / checked:.0%} of {checked}" if checked else "none"
    return [rate, f"{tokens / (tokens - accepted):.2f}", f"{tokens / spent_s:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4])
    given, flags = parser.parse_known_args()
    print_header("Prompts", "Temperature", "Streams", "Drafts accepted", "Tokens per step", "Tokens/s")
    # Without the prefix cache, no row gains from those before it.
    with Server(given.model_path, "--context-length", 256, "--disable-radix-cache", *flags) as server:
        for kind, prompts in PROMPTS.items():
            for temperature in given.temperatures:
                for streams in given.streams:
                    print_row(kind, f"{temperature:g}", str(streams), *measure(server, prompts, temperature, streams))
