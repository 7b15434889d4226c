"""Prints, as JSON, a device's name and the rates that set every floor: moving bytes, and multiplying matrices.

Its argument is `cuda`, `cpu` or `auto`.
"""

import json
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import partial

import torch

from shoal_kernels.cpu import processor
from tests.support.card import sized

# The dtype, the bytes that are copied, which are far beyond any cache, and the side of the matrices.
CASES = {"cuda": ("bfloat16", *sized((2**31, 8192), (2**20, 128))), "cpu": ("float32", 2**29, 2048)}
INSTRUCTION_SETS = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    *("asimd", "asimddp", "i8mm", "bf16", "sve"),
)


def median_s(work: Callable[[], object], on_gpu: bool) -> float:
    if not on_gpu:
        return statistics.median(timeit.repeat(work, number=1, repeat=9))
    from triton.testing import do_bench

    return float(do_bench(work, return_mode="median")) / 1e3


def cpu_peaks(square: torch.Tensor) -> dict[str, object]:
    """Each rate is that of the fastest run, since it stands for a limit."""

    def fastest_s(work: Callable[[], object]) -> float:
        return min(timeit.repeat(work, number=1, repeat=9))

    side = len(square)
    floats = [square, square.bfloat16()] if processor.multiplies_bfloat16() else [square]
    # oneDNN's product on packed weights. `torch._int_mm` is a plain loop where there is no AVX-512.
    levels = torch.randint(64, square.shape, dtype=torch.int8)
    weights = torch.ops.onednn.qlinear_prepack(levels, square.shape), torch.ones(side), torch.zeros(side).long()
    operands = levels.byte(), 1.0, 0, *weights, None, 1.0, 0, torch.float32, "none", [], ""
    float_s = min(fastest_s(partial(torch.mm, each, each)) for each in floats)
    int8_s = fastest_s(partial(torch.ops.onednn.qlinear_pointwise, *operands))
    sets = " ".join(each for each in INSTRUCTION_SETS if each in processor.features())
    return {
        "device": f"{processor.name()} ({sets}), {torch.get_num_threads()} threads",
        "threads": torch.get_num_threads(),
        "peak_ops_per_s": {"float": 2 * side**3 / float_s, "int8": 2 * side**3 / int8_s},
    }


def measure(case: str) -> dict[str, object]:
    (dtype, copy_bytes, side), on_gpu = CASES[case], case == "cuda"
    like = {"dtype": getattr(torch, dtype), "device": "cuda" if on_gpu else "cpu"}
    square = torch.randn(side, side, **like)  # A card multiplies zeros faster.
    source = torch.randn(copy_bytes // square.itemsize, **like)
    target = torch.empty_like(source)
    return {
        **({"device": torch.cuda.get_device_name()} if on_gpu else cpu_peaks(square)),
        "on_gpu": on_gpu,
        "cuda": torch.version.cuda,
        "dtype": dtype,
        # Bytes read and bytes written both count.
        "copy_bytes_per_s": 2 * copy_bytes / median_s(lambda: target.copy_(source), on_gpu),
        "matmul_flops_per_s": 2 * side**3 / median_s(lambda: square @ square, on_gpu),
    }


if __name__ == "__main__":
    case = sys.argv[1] if sys.argv[1] != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    if case == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Try `make bench` or `make rehearse`.")
    print(json.dumps(measure(case)))
