"""Prints, as JSON, the device's name and the two rates that set every floor: copying, and bfloat16 matmul.

With --cpu it takes a small measurement of the processor instead, for a rehearsal.
"""

import json
import platform
import statistics
import sys
import timeit
from collections.abc import Callable

import torch


def median_s(work: Callable[[], object], device: str) -> float:
    if device == "cpu":
        return statistics.median(timeit.repeat(work, number=1, repeat=5))
    from triton.testing import do_bench

    return float(do_bench(work, return_mode="median")) / 1e3


def measure(device: str) -> dict[str, object]:
    # 2 GiB is far beyond any cache. The values are random because a card multiplies zeros faster.
    copy_values, side = (1 << 30, 8192) if device == "cuda" else (1 << 22, 256)
    source = torch.randn(copy_values, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)
    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU",
        "cuda": torch.version.cuda,
        # Bytes read and bytes written both count.
        "copy_bytes_per_s": 2 * source.nbytes / median_s(lambda: target.copy_(source), device),
        "matmul_flops_per_s": 2 * side**3 / median_s(lambda: square @ square, device),
    }


if __name__ == "__main__":
    on_cpu = "--cpu" in sys.argv
    if not on_cpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. `benchmarks/gpu.py --rehearse` runs without one.")
    print(json.dumps(measure("cpu" if on_cpu else "cuda")))
