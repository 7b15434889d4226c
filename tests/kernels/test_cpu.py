"""The C kernels face the same float64 references as the others."""

import logging
from pathlib import Path

import pytest
import torch

from shoal_kernels.cpu import processor
from shoal_kernels.cpu.kernels import CpuKernels
from shoal_kernels.interface import Draws
from tests.kernels.inputs import assert_near, ints, make_table
from tests.kernels.test_attention import (  # noqa: F401
    test_a_plan_serves_every_layer,
    test_attention_matches_float64,
    test_padding_comes_out_as_zeros,
)
from tests.kernels.test_layer_ops import (  # noqa: F401
    test_norms_match_float64,
    test_rope_is_a_complex_rotation_and_writes_only_its_slots,
    test_swiglu_matches_float64,
)


@pytest.fixture(scope="module")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def kernels(dtype, cache_folder):
    kernels = CpuKernels(dtype, cache_folder)
    assert kernels.library, "these tests need a C compiler"
    return kernels


@pytest.mark.parametrize("tokens", [0, 1, 5, 6, 17, 48, 64, 65])
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(1, 3, True), (67, 100, True), (256, 576, False)])
def test_a_product_matches_float64(kernels, dtype, tokens, outputs, inputs, biased):
    x, matrix = torch.randn(tokens, inputs, dtype=dtype), (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    bias = torch.randn(outputs, dtype=dtype) if biased else None
    assert_near(kernels.linear(x, matrix, bias), x.double() @ matrix.double().T + (bias.double() if biased else 0))


def test_the_exponential_holds_float32s_precision_over_its_whole_range(cache_folder):
    gate = torch.cat([torch.linspace(-86, 120, 20001), torch.tensor([-88, -1e4, -3e38, 3e38, torch.nan])])
    out = CpuKernels(torch.float32, cache_folder).swiglu(torch.cat([gate, torch.ones_like(gate)])[None])[0]
    expected = gate.double() * gate.double().sigmoid()
    torch.testing.assert_close(out.double(), expected, rtol=5e-7, atol=1e-33, equal_nan=True)


@pytest.mark.parametrize("vocab_size", [1, 127, 129, 5000])
def test_draws_are_those_of_the_plain_kernels(cache_folder, twin, vocab_size):
    noisy = torch.randn(100, vocab_size)
    sparse = noisy.masked_fill(torch.rand_like(noisy) < 0.99, -torch.inf)
    rising, huge = noisy.sort().values, noisy.sign() * torch.inf
    logits = torch.cat([noisy, 30 * noisy, noisy - 1e4, torch.zeros_like(noisy), sparse, rising, huge])
    table, draws = make_table("cpu", {"temperature": 0.7}), Draws(ints([0] * len(logits)), ints(range(len(logits))))
    drawn = CpuKernels(torch.float32, cache_folder).sample(logits.clone(), table, draws)
    assert drawn.dtype == torch.int32
    assert drawn.tolist() == twin.sample(logits, table, draws).tolist()


def test_values_that_are_not_finite_come_through(kernels, dtype):
    x = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]], dtype=dtype)
    torch.testing.assert_close(kernels.linear(x, torch.ones(1, 1, dtype=dtype), None), x, equal_nan=True)


def test_a_tensor_that_c_would_misread_is_refused(kernels, dtype):
    x = torch.ones(2, 2, dtype=dtype)
    for matrix in (x.double(), x.T):
        with pytest.raises(TypeError, match="Expected a contiguous tensor"):
            kernels.linear(x, matrix, None)


def test_a_later_start_needs_no_compiler(kernels, dtype, cache_folder, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert CpuKernels(dtype, cache_folder).library


@pytest.mark.parametrize("kept_bytes", [0, 5000])  # With its headers whole, it is mapped, and raises SIGBUS.
def test_a_damaged_library_is_compiled_again(cache_folder, tmp_path, kept_bytes):
    assert CpuKernels(torch.float32, cache_folder).library
    for kept in cache_folder.iterdir():
        (tmp_path / kept.name).write_bytes(kept.read_bytes()[:kept_bytes])
    assert CpuKernels(torch.float32, tmp_path).library


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-cc", "no-such-cc"), ("false", "false exited with 1")])
def test_without_a_compiler_it_says_so_once_and_still_computes(tmp_path, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    kernels, x = CpuKernels(torch.float32, tmp_path), torch.randn(2, 8)
    with caplog.at_level(logging.WARNING):
        assert_near(kernels.linear(x, x, None), x.double() @ x.double().T)
        kernels.swiglu(x)
    (message,) = caplog.messages
    assert "Install gcc" in message and cause in message


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("processor\t: 0\nflags\t\t: avx2 amx_bf16\nvmx flags\t: ept\n", {"avx2", "amx_bf16"}),
        ("processor\t: 0\nFeatures\t: asimd bf16\n", {"asimd", "bf16"}),
        ("processor\t: 0\n", set()),
    ],
)
def test_features_are_read_on_x86_and_on_arm(tmp_path, cpuinfo, expected):
    Path(tmp_path, "cpuinfo").write_text(cpuinfo)
    assert processor.features(tmp_path / "cpuinfo") == expected
