"""Compiles the products and latent decode for sm_90 at real sizes, and prints what their inner loops do as JSON.

Like `launches.py`, it runs in a process of its own.
"""

import json
import re
from dataclasses import replace
from functools import partial

import torch

from shoal_kernels.attention.decode import plan_decode
from shoal_kernels.gpu import GpuKernels
from tests.kernels.binaries import inner_loop, resources
from tests.kernels.inputs import make_batch
from tests.kernels.launches import FLOAT8, compile_only, deepseek_shape, empty
from tests.kernels.weights import random_matrix


def product(form, tokens):
    GpuKernels().linear(empty(tokens, 8192), random_matrix(form, (8192, 8192), None, "meta"), None)


def latent_decode(heads, cache_dtype=torch.bfloat16):
    batch, cache = (
        replace(make_batch("meta", [16] * 32), max_kv_length=9000),
        empty(1, 99, 16, 1, 576, dtype=cache_dtype),
    )
    plan_decode(batch, deepseek_shape(heads), cache)(empty(32, heads, 576), cache, empty(32, heads, 512))


CASES = {
    "int4 decode": partial(product, "int4-128", 16),
    "int4 prefill": partial(product, "int4-128", 4096),
    "fp8 prefill": partial(product, "fp8-128-128", 4096),
    "16 latent heads": partial(latent_decode, 16),
    "128 latent heads": partial(latent_decode, 128),
    "128 latent heads, fp8": partial(latent_decode, 128, FLOAT8),
}


def main():
    compiled, found = compile_only(90), {}
    for name, run in CASES.items():
        compiled.clear()
        run()
        (binary,) = (each for _, each in compiled.values() if each.name in ("_linear", "_decode"))
        ir = binary.asm["ttgir"]
        found[name] = resources(binary) | {
            "opcodes": inner_loop(binary),
            "buffers": re.findall(r"ttg\.local_alloc\s+: \(\) -> !ttg\.memdesc<(\w+)", ir),
            "sums": re.findall(r"(?:tt\.dot|ttng\.warp_group_dot) .* -> tensor<(\w+)", ir),
        }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
