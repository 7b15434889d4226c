"""What torch.compile would gain over the kernels that Shoal uses on this device: `python -m benchmarks.torch_compile`.

It can fuse only what lies between the matrix products and attention. So this times a layer of SmolLM2-135M on the CPU,
or of Qwen3-8B on a GPU, without its attention: once with Shoal's kernels, and once compiled from the plain ones.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest.mock import Mock

import torch
from torch import Tensor

from benchmarks.timing import replayed_s
from shoal_kernels.interface import Kernels
from shoal_kernels.plain import PlainKernels
from shoal_shard.config.settings import EngineSettings
from shoal_shard.engine.backend import backend_for
from tests.support.card import sized

LAYERS = 12  # Each has weights of its own, so that they do not stay in a cache.


def layer(kernels: Kernels, x: Tensor, residual: Tensor, weights: list[Tensor], *rope: Tensor) -> tuple[Tensor, Tensor]:
    norm, qkv, output, gate_up, down = weights
    x, residual = kernels.add_rms_norm(x, residual, norm, 1e-6)
    x = kernels.linear(kernels.rope_and_store(kernels.linear(x, qkv, None), None, *rope).flatten(1), output, None)
    x, residual = kernels.add_rms_norm(x, residual, norm, 1e-6)
    return kernels.linear(kernels.swiglu(kernels.linear(x, gate_up, None)), down, None), residual


def stack(
    run_layer: Callable[..., tuple[Tensor, Tensor]], x: Tensor, layers: list[list[Tensor]], *rope: Tensor
) -> None:
    x, residual = x.clone(), x.clone()
    for weights in layers:
        x, residual = run_layer(x, residual, weights, *rope)


def median_s(work: Callable[[], None], device: torch.device) -> float:
    work()
    if device.type == "cuda":
        return replayed_s(work)
    times_s = []
    for _ in range(30):
        start = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s)


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16 if on_gpu else torch.float32
    hidden, inner, kv_heads, head_dim = (
        sized((4096, 12288, 8, 128), (128, 128, 1, 64)) if on_gpu else (576, 1536, 3, 64)
    )
    random = partial(torch.randn, device=device, dtype=dtype)
    shapes = (hidden + 2 * kv_heads * head_dim, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
    layers = [[random(hidden), *(random(shape) * shape[1] ** -0.5 for shape in shapes)] for _ in range(LAYERS)]
    settings = EngineSettings("any", dtype=str(dtype).removeprefix("torch."))  # Named, so no config is read.
    kernels = backend_for(device).kernels(settings, Mock())
    held = [[norm, *(kernels.hold(matrix.clone()) for matrix in matrices)] for norm, *matrices in layers]
    for _, *matrices in held:
        for matrix in matrices:
            kernels.arrange(matrix)
    compiled = torch.compile(partial(layer, PlainKernels()), dynamic=False)
    print("| Batch | Shoal's kernels | torch.compile |\n|---|---|---|")
    for batch in (1, 16):
        places = torch.arange(batch, dtype=torch.int32, device=device)
        rope = random(batch, head_dim).float(), places, places.clone(), random(2, 2, 16, kv_heads, head_dim)
        rivals = (partial(layer, kernels), held), (compiled, layers)
        times_s = [median_s(partial(stack, run, random(batch, hidden), own, *rope), device) for run, own in rivals]
        print(f"| {batch} | " + " | ".join(f"{time_s / LAYERS * 1e6:.0f} us a layer" for time_s in times_s) + " |")


if __name__ == "__main__":
    main()
