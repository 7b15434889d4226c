"""Prints the time of the packed and grouped products at real models' per-rank shapes. Needs a GPU.

Run it from the checkout as `python -m benchmarks.matmul`. Each product is timed in a graph, over enough copies of its
weights that none is still in the card's cache when its turn comes again.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.table import print_header, print_row
from benchmarks.timing import replayed_s
from shoal_kernels.gpu import GpuKernels
from shoal_shard.tuning.tiles import copies, expert_turns, stored_bytes
from tests.kernels.weights import random_experts, random_matrix
from tests.support.card import sized

TOKEN_COUNTS = sized((1, 8, 32, 256, 4096), (1, 32))
# name: (form, outputs, inputs)
LINEARS = {
    "72B down, TP 2, plain": ("plain", 8192, 14848),
    "72B down, TP 2, int4": ("int4-128", 8192, 14848),
    "72B down, TP 2, act-order": ("ordered-128", 8192, 14848),
    "Qwen3-0.6B down, plain": ("plain", 1024, 3072),
    "Qwen3-8B gate and up, FP8": ("fp8-128-128", 24576, 4096),
}
# name: (form, top_k, experts, width, hidden)
EXPERTS = {
    "Mixtral experts, TP 8": ("plain", 2, 8, 1792, 4096),
    "Qwen3-30B-A3B experts": ("plain", 8, 128, 768, 2048),
    "V2-Lite experts": ("plain", 6, 64, 1408, 2048),
    "R1 experts, TP 16, FP8": ("fp8-128-128", 8, 256, 128, 7168),
}


def report(name: str, tokens: int, runs: list[Callable[[], Tensor]], read_bytes: float, flops: int) -> None:
    time_s = replayed_s(lambda: [run() for run in runs]) / len(runs)
    rates = f"{read_bytes / time_s / 1e12:.2f}", f"{flops / time_s / 1e12:.1f}"
    print_row(name, str(tokens), f"{time_s * 1e6:.1f}", *rates)


def time_linear(kernels: GpuKernels, name: str, form: str, outputs: int, inputs: int) -> None:
    matrices = copies(random_matrix(form, (outputs, inputs), torch.bfloat16, "cuda"))
    for tokens in TOKEN_COUNTS:
        x = torch.randn(tokens, inputs, dtype=torch.bfloat16, device="cuda")
        runs: list[Callable[[], Tensor]] = [partial(kernels.linear, x, matrix, None) for matrix in matrices]
        report(name, tokens, runs, stored_bytes(matrices[0]), 2 * tokens * outputs * inputs)


def time_experts(kernels: GpuKernels, name: str, form: str, top_k: int, count: int, width: int, hidden: int) -> None:
    experts = random_experts(form, count, width, hidden, torch.bfloat16, "cuda")
    expert_bytes = sum(map(stored_bytes, (experts.gate, experts.up, experts.down))) / count
    for tokens in TOKEN_COUNTS:
        x = torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda")
        turns = expert_turns(tokens, count, top_k, x.device)
        runs: list[Callable[[], Tensor]] = [partial(kernels.experts_mlp, x, experts, *each) for each in turns]
        report(name, tokens, runs, len(turns[0][0].unique()) * expert_bytes, 6 * tokens * top_k * width * hidden)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--enable-fused-projections", action="store_true", help="as for `shoal serve`")
    kernels = GpuKernels(fused_projections=parser.parse_args().enable_fused_projections)
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA device, and torch sees none.\n")
    print(f"{torch.cuda.get_device_name()}, bfloat16 activations")
    print_header("Product", "Tokens", "us", "TB/s", "TFLOP/s")
    for name, (form, *sizes) in LINEARS.items():
        time_linear(kernels, name, form, *sized(sizes, (128, 128)))
    for name, (form, *sizes) in EXPERTS.items():
        time_experts(kernels, name, form, *sized(sizes, (2, 2, 128, 128)))


if __name__ == "__main__":
    main()
