"""Prints, as JSON, a device's name and the two rates that set every floor: copying, and multiplying matrices.

Its argument is `cuda`, `cpu` or `auto`.
"""

import json
import platform
import re
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

from tests.support.card import sized

# The dtype, the bytes that are copied, which are far beyond any cache, and the side of the matrices.
CASES = {"cuda": ("bfloat16", *sized((2**31, 8192), (2**20, 128))), "cpu": ("float32", 2**29, 2048)}


def median_s(work: Callable[[], object], on_gpu: bool) -> float:
    if not on_gpu:
        return statistics.median(timeit.repeat(work, number=1, repeat=9))
    from triton.testing import do_bench

    return float(do_bench(work, return_mode="median")) / 1e3


def processor() -> str:
    named = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"


def measure(case: str) -> dict[str, object]:
    (dtype, copy_bytes, side), on_gpu = CASES[case], case == "cuda"
    like = {"dtype": getattr(torch, dtype), "device": "cuda" if on_gpu else "cpu"}
    square = torch.randn(side, side, **like)  # A card multiplies zeros faster.
    source = torch.randn(copy_bytes // square.itemsize, **like)
    target = torch.empty_like(source)
    return {
        "device": torch.cuda.get_device_name() if on_gpu else processor(),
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
