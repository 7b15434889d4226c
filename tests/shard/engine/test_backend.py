import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from shoal_kernels.interface import AttentionShape, WorkLimits
from shoal_shard.config.settings import EngineSettings
from shoal_shard.engine.backend import backend_for
from shoal_shard.errors import LaunchError
from tests.kernels.weights import random_matrix

TWO_NODES = {"nnodes": 2, "tp": 2, "dist_init_addr": "127.0.0.1:1"}


@pytest.mark.parametrize(
    ("features", "checkpoint", "flags", "expected"),
    [
        ("avx2 avx512f", "bfloat16", {}, "float32"),
        ("avx512f avx512_bf16", "bfloat16", {}, "bfloat16"),
        ("amx_bf16", "bfloat16", {}, "bfloat16"),
        ("asimd bf16", "bfloat16", {}, "bfloat16"),
        ("amx_bf16", "float32", {}, "float32"),
        ("amx_bf16", "float16", {}, "float32"),
        ("amx_bf16", "bfloat16", {"dtype": "float32"}, "float32"),
        ("amx_bf16", "bfloat16", TWO_NODES, "float32"),
    ],
)
def test_the_cpus_dtype_is_the_one_that_it_runs_fast(monkeypatch, features, checkpoint, flags, expected):
    monkeypatch.setattr("shoal_kernels.cpu.processor.features", features.split)
    assert backend_for("cpu").dtype(EngineSettings("any", **flags), SimpleNamespace(dtype=checkpoint)) == expected


@pytest.mark.parametrize(
    ("dtype", "flags", "expected"),
    [
        ("float32", {}, "CpuKernels"),
        ("bfloat16", {}, "CpuKernels"),
        ("float16", {}, "PlainKernels"),
        ("float32", {"plain_kernels": True}, "PlainKernels"),
        ("float32", {"record_cpu_graphs": True}, "PlainKernels"),
    ],
)
def test_the_cpu_gets_the_c_kernels_where_they_apply(dtype, flags, expected):
    kernels = backend_for("cpu").kernels(EngineSettings("any", dtype=dtype, **flags), SimpleNamespace())
    assert type(kernels).__name__ == expected


@pytest.mark.parametrize(("dtype", "rounds"), [("auto", True), ("bfloat16", True), ("float32", False)])
def test_only_an_explicit_float32_keeps_activations_exact_beside_quantized_weights(dtype, rounds):
    kernels = backend_for("cpu").kernels(EngineSettings("any", dtype=dtype), SimpleNamespace(dtype="float32"))
    assert kernels.hold(random_matrix("int4-32", (32, 64), None, "cpu")).rounds == rounds
    assert not kernels.hold(torch.ones(32, 64)).rounds


def test_int8_on_a_gpu_is_refused_with_what_to_use():
    with pytest.raises(LaunchError, match=r"int8 is for the CPU.*--quantization fp8"):
        backend_for("cuda").kernels(EngineSettings("any", quantization="int8"), SimpleNamespace())


def test_the_cpu_needs_no_triton():
    code = (
        "import sys; sys.modules['triton'] = None; from shoal_shard.engine.backend import *; "
        "print(type(backend_for('cpu').kernels(EngineSettings('any', dtype='float32'), None)).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "CpuKernels"


@pytest.mark.parametrize("plain", [False, True])
def test_a_gpu_can_be_planned_for_without_one(plain):
    pytest.importorskip("triton")
    kernels = backend_for("cuda").kernels(EngineSettings("any", plain_kernels=plain), SimpleNamespace())
    limits = WorkLimits(torch.bfloat16, 32768, tokens=8192, decode_tokens=256, draws=256, vocab_size=151936)
    assert 256 * 151936 * 4 < kernels.workspace_bytes(AttentionShape(32, 8, 128, 0.1, None), limits) < 4 << 30
