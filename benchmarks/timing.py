"""Times work on a card."""

from collections.abc import Callable

import torch


def replayed_s(work: Callable[[], object]) -> float:
    """The median time of `work` in a graph."""
    from triton.testing import do_bench_cudagraph

    torch.cuda.synchronize()  # Triton runs the work on a stream of its own, which does not wait for the inputs.
    return float(do_bench_cudagraph(work, return_mode="median")) / 1e3
