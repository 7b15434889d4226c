"""What the trials found, and what a user is told of it. It imports no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shoal_shard.config.settings import EngineSettings
from shoal_shard.errors import LaunchError

# For what --plain-ops does not name.
_OTHER_FLAGS = {
    "flashinfer": "--attention-backend triton",
    "graphs": "--disable-cuda-graph",
    "piecewise": "--disable-piecewise-cuda-graph",
}


@dataclass(frozen=True)
class Result:
    op: str  # one of --plain-ops, or "flashinfer", "graphs" or "piecewise"
    shape: str
    dtype: str
    where: str  # the rank and its card
    error: float
    tolerance: float
    raised: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def fault(self) -> str:
        twin = "an eager step" if self.op in ("graphs", "piecewise") else "its plain twin"
        if self.raised:
            fault = f"It raised {self.raised}"
        elif math.isinf(self.error):
            fault = f"It gives NaN or infinity, or another shape or type than {twin}"
        else:
            fault = f"It differs from {twin} by {self.error:.2%}, where rounding explains {self.tolerance:.1%}"
        return f"{fault}. Shape: {self.shape}; {self.dtype}; {self.where}."


class ProofError(LaunchError):
    def __init__(self, settings: EngineSettings, results: Sequence[Result]) -> None:
        """`results` are those that every rank knows of: all failures, and this rank's passes."""
        self.results = results
        failures = worst_by_op([each for each in results if not each.passed])
        lines = ["A kernel gives wrong results on this hardware:", *(f"  {each.op}: {each.fault}" for each in failures)]
        lines.append(f"To start without what failed, add {remedy(settings, [each.op for each in failures])}")
        super().__init__("\n".join([*lines, "Please report this with the output of `shoal doctor --kernels`."]))


def worst_by_op(results: Sequence[Result]) -> list[Result]:
    ops = dict.fromkeys(each.op for each in results)
    return [
        max((each for each in results if each.op == op), key=lambda each: each.error / each.tolerance) for op in ops
    ]


def remedy(settings: EngineSettings, ops: Sequence[str]) -> str:
    """The flags that replace these operations and no others, and any that were given and would contradict them."""
    plain = [op for op in ops if op not in _OTHER_FLAGS]
    added = [f"--plain-ops {' '.join([*settings.kernels.plain_ops, *plain])}"] * bool(plain)
    # Plain attention does away with FlashInfer too.
    added += [_OTHER_FLAGS[op] for op in ops if op not in plain and not (op == "flashinfer" and "attention" in plain)]
    dropped = []
    if settings.kernels.attention_backend and {"attention", "flashinfer"} & {*ops}:
        dropped.append(f"--attention-backend {settings.kernels.attention_backend}")
    if settings.graphs.enable_piecewise_cuda_graph and {"graphs", "piecewise"} & {*ops}:
        dropped.append("--enable-piecewise-cuda-graph")
        dropped += ["--piecewise-cuda-graph-max-tokens"] * bool(settings.graphs.piecewise_cuda_graph_max_tokens)
    return " ".join(added) + (f" and leave out {' and '.join(dropped)}" if dropped else "")
