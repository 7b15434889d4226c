"""Runs the GPU kernels' own launch code on tensors without contents, and compiles whatever it launches.

Triton reads TRITON_INTERPRET when it is imported, so this runs in a process of its own and prints its findings as JSON.
To cover a new operation, call it from `step`.
"""

import importlib
import json
import pkgutil
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

import shoal_kernels
from shoal_kernels.gpu import GpuKernels
from shoal_kernels.interface import AttentionShape, QKNorm
from tests.kernels.inputs import make_batch, make_table, one_draw_each


@dataclass(frozen=True)
class Model:
    shape: AttentionShape
    dtype: torch.dtype
    hidden: int
    intermediate: int
    vocab: int
    qk_norm: bool


MODELS = {
    "qwen3-8b": Model(AttentionShape(32, 8, 128, 0.088, None), torch.bfloat16, 4096, 12288, 151936, True),
    "smollm2-135m": Model(AttentionShape(9, 3, 64, 0.125, None), torch.float32, 576, 1536, 49152, False),
}
# Attention alone, at the sizes that press hardest on shared memory or need padding.
HEADS = {
    f"{dim}-{dtype}": (AttentionShape(14, 2, dim, 0.1, 4096), getattr(torch, dtype))
    for dim in (16, 64, 80, 96, 128, 256)
    for dtype in ("float16", "bfloat16", "float32")
}


def empty_cache(shape, dtype):
    return torch.empty(2, 200_000, 16, shape.kv_heads, shape.head_dim, dtype=dtype, device="meta")


def step(kernels, model, cache, batch, options=False):
    def empty(*size, dtype=model.dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    shape, tokens, draws = model.shape, len(batch.positions), len(batch.rows)
    hidden, weight = empty(tokens, model.hidden), empty(model.hidden)
    kernels.rms_norm(hidden, weight, 1e-6)
    kernels.add_rms_norm(hidden, hidden, weight, 1e-6)
    kernels.swiglu(empty(tokens, 2 * model.intermediate))

    norm = QKNorm(empty(shape.head_dim), empty(shape.head_dim), 1e-6) if model.qk_norm else None
    qkv = empty(tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    slots = empty(2 * tokens, dtype=torch.int32)[tokens:]  # aligned for some token counts and not for others
    queries = kernels.rope_and_store(qkv, norm, empty(8, shape.head_dim, dtype=torch.float32), slots, slots, cache)
    kernels.plan_attention(batch, shape, cache)(queries, cache)

    kernels.find_sequels(empty(4, 100, dtype=torch.int32), slots, slots, draws)
    wanted = one_draw_each("meta", draws)
    if options:
        wanted = replace(wanted, drafts=empty(draws, 1, dtype=torch.int32), allowed=empty(draws, 16, dtype=torch.int32))
    kernels.sample(empty(draws, model.vocab, dtype=torch.float32), make_table("meta", {}), wanted, options)


def later_steps(kernels, model, cache):
    trees = {2: [-1, 0], 9: [-1] * 9}
    for requests, width, context in (
        (1, 1, 131072),
        (1, 2, 100),
        (2, 16, 500),
        (7, 9, 2000),
        (16, 1, 16),
        (256, 1, 9000),
    ):
        batch = make_batch("meta", [16] * requests, width, [(3, 16)] * (requests % 3), tree=trees.get(width))
        step(kernels, model, cache, replace(batch, max_kv_length=context), options=width > 1)


def declared_kernels():
    modules = [
        importlib.import_module(each.name) for each in pkgutil.walk_packages(shoal_kernels.__path__, "shoal_kernels.")
    ]
    functions = [value for module in modules for value in vars(module).values() if isinstance(value, JITFunction)]
    return {f"{each.__module__}.{each.__name__}": each for each in functions}


def main(capability, names):
    target = GPUTarget("cuda", capability, 32)
    card = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0, "get_current_target": lambda: target}
    driver.set_active(SimpleNamespace(**card))
    compiled, launch = {}, JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        binary = launch(function, *arguments, grid=grid, warmup=True, **options)
        compiled[binary.hash] = function, binary

    JITFunction.run = compile_only
    late = []
    for name in names:
        kernels = GpuKernels()
        shape, dtype = HEADS[name] if name in HEADS else (MODELS[name].shape, MODELS[name].dtype)
        cache = empty_cache(shape, dtype)
        kernels.warm_up(shape, cache, 8192)
        if name in MODELS:
            step(kernels, MODELS[name], cache, make_batch("meta", [1]))
            warm = set(compiled)
            later_steps(kernels, MODELS[name], cache)
            late += [binary.name for key, (_, binary) in compiled.items() if key not in warm]

    # A device function is covered if a compiled kernel calls it, which leaves its name in that kernel's IR.
    launched = {function for function, _ in compiled.values()}
    sources = "".join(binary.asm["source"] for _, binary in compiled.values())
    missed = [name for name, each in declared_kernels().items() if each not in launched and name not in sources]
    binaries = [
        {"name": binary.name, "shared_bytes": binary.metadata.shared, "cubin_bytes": len(binary.asm["cubin"])}
        for _, binary in compiled.values()
    ]
    print(json.dumps({"binaries": binaries, "late": late, "missed": missed}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
