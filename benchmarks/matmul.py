"""Prints the time of the packed and grouped products at real models' per-rank shapes. Needs a GPU.

Run it from the checkout as `python -m benchmarks.matmul`. Each product is timed in a graph, over enough copies of its
weights that none is still in the card's cache when its turn comes again.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from shoal_kernels.gpu import GpuKernels
from shoal_kernels.matrix import Matrix
from tests.kernels.weights import random_experts, random_matrix

TOKEN_COUNTS = (1, 32, 256, 4096)
STREAMED_BYTES = 256 << 20
# name: (form, outputs, inputs)
LINEARS = {
    "72B down, TP 2, cuBLAS": ("plain", 8192, 14848),
    "72B down, TP 2, int4": ("int4-128", 8192, 14848),
    "72B down, TP 2, act-order": ("ordered-128", 8192, 14848),
    "Qwen3-8B gate and up, FP8": ("fp8-128-128", 24576, 4096),
}
# name: (form, top_k, experts, width, hidden)
EXPERTS = {
    "Mixtral experts, TP 8": ("plain", 2, 8, 1792, 4096),
    "Qwen3-30B-A3B experts": ("plain", 8, 128, 768, 2048),
    "V2-Lite experts": ("plain", 6, 64, 1408, 2048),
    "R1 experts, TP 16, FP8": ("fp8-128-128", 8, 256, 128, 7168),
}


def stored_bytes(matrix: Matrix) -> int:
    parts = [matrix] if isinstance(matrix, Tensor) else vars(matrix).values()
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


def report(name: str, tokens: int, runs: list[Callable[[], Tensor]], read_bytes: float, flops: int) -> None:
    time_s = float(do_bench_cudagraph(lambda: [run() for run in runs], return_mode="median")) / 1e3 / len(runs)
    print(f"{name:30}{tokens:8}{time_s * 1e6:12.1f}{read_bytes / time_s / 1e12:10.2f}{flops / time_s / 1e12:10.1f}")


def time_linear(name: str, form: str, outputs: int, inputs: int) -> None:
    make = partial(random_matrix, form, (outputs, inputs), torch.bfloat16, "cuda")
    read_bytes = stored_bytes(make())
    copies = [make() for _ in range(STREAMED_BYTES // read_bytes + 1)]
    for tokens in TOKEN_COUNTS:
        x = torch.randn(tokens, inputs, dtype=torch.bfloat16, device="cuda")
        runs: list[Callable[[], Tensor]] = [partial(GpuKernels.linear, x, matrix, None) for matrix in copies]
        report(name, tokens, runs, read_bytes, 2 * tokens * outputs * inputs)


def time_experts(name: str, form: str, top_k: int, count: int, width: int, hidden: int) -> None:
    experts = random_experts(form, count, width, hidden, torch.bfloat16, "cuda")
    expert_bytes = sum(map(stored_bytes, (experts.gate, experts.up, experts.down))) / count
    for tokens in TOKEN_COUNTS:
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
        shares, ids = torch.rand(tokens, count, device="cuda").topk(top_k)
        turns = [((ids + shift) % count).int() for shift in range(0, count, top_k)]  # other experts, for copies
        runs: list[Callable[[], Tensor]] = [partial(GpuKernels.experts_mlp, x, experts, each, shares) for each in turns]
        report(name, tokens, runs, len(ids.unique()) * expert_bytes, 6 * tokens * top_k * width * hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device, and torch sees none.\n")
    print(f"{torch.cuda.get_device_name()}, bfloat16 activations")
    print(f"{'':30}{'tokens':>8}{'us':>12}{'TB/s':>10}{'TFLOP/s':>10}")
    for name, linear in LINEARS.items():
        time_linear(name, *linear)
    for name, experts in EXPERTS.items():
        time_experts(name, *experts)


if __name__ == "__main__":
    main()
