"""Prints the time per layer of Triton's and FlashInfer's paged attention, case by case. Needs a GPU and FlashInfer.

"step" is what tuning compares: wall time with planning and launching. "kernel" is the device's time alone, in a graph.
"""

import argparse
from functools import partial

import torch
from torch import Tensor

from benchmarks.table import print_header, print_row
from benchmarks.timing import replayed_s
from shoal_kernels.attention import flashinfer, measure
from shoal_kernels.attention.choice import HEAD_DIMS, Case, cases_to_measure
from shoal_kernels.attention.gpu import plan_triton
from shoal_kernels.interface import AttentionShape
from tests.support.card import sized

PAGE_SIZE = 16
_CASES = [
    *cases_to_measure(8192),
    Case("decode", 1, 1, 384),
    Case("decode", 32, 1, 640),
    Case("decode", 256, 1, 800),
    Case("prefill", 4, 4000, 4000),
]
CASES = sized(_CASES, [Case("decode", 2, 1, 48), Case("prefill", 1, 20, 32)])


def kernel_s(planner: measure.Planner, case: Case, shape: AttentionShape, cache: Tensor) -> float:
    batch = measure.make_batch(case, cache)
    queries = measure.make_queries(batch, shape, cache)
    run = partial(planner(case.phase, batch, shape, cache), queries, cache, torch.empty_like(queries))
    return replayed_s(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=sized(32, 2))
    parser.add_argument("--kv-heads", type=int, default=sized(8, 1))
    parser.add_argument("--head-dim", type=int, default=128, choices=HEAD_DIMS)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device, and torch sees none.\n")

    shape = AttentionShape(flags.heads, flags.kv_heads, flags.head_dim, flags.head_dim**-0.5, None)
    pages = max(case.requests * case.kv_length for case in CASES) // PAGE_SIZE
    cache = torch.zeros(2, pages, PAGE_SIZE, shape.kv_heads, shape.head_dim, dtype=torch.bfloat16, device="cuda")
    library = flashinfer.FlashInferAttention(cache.device)
    print(f"{torch.cuda.get_device_name()}, FlashInfer {library.version}, bfloat16, one layer")
    columns = "Triton step", "FlashInfer step", "Triton kernel", "FlashInfer kernel"
    print_header("Requests x queries x keys", *columns)
    for case in sorted(CASES, key=lambda case: case.phase):
        steps = measure.compare(plan_triton, library.plan, case, shape, cache)
        kernels = [kernel_s(planner, case, shape, cache) for planner in (plan_triton, library.plan)]
        name = f"{case.phase} {case.requests} x {case.query_length} x {case.kv_length}"
        print_row(name, *(f"{each * 1e6:.1f} us" for each in steps + kernels))


if __name__ == "__main__":
    main()
