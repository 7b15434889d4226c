import pytest
import torch

from shoal_kernels.interface import QKNorm
from tests.kernels.inputs import assert_near, ints


def exact_norm(x, weight, eps):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


@pytest.mark.parametrize("width", [64, 576])
def test_norms_match_float64(kernels, device, dtype, width):
    # Squares of values this large overflow float16.
    x, residual = 300 * torch.randn(2, 3, width, dtype=dtype, device=device)
    weight = torch.randn(width, dtype=dtype, device=device)
    x[1] = residual[1] = 0
    assert_near(kernels.rms_norm(x, weight, 1e-5), exact_norm(x, weight, 1e-5))
    normed, total = kernels.add_rms_norm(x.clone(), residual.clone(), weight, 1e-5)
    assert torch.equal(total, x + residual)
    assert_near(normed, exact_norm(x + residual, weight, 1e-5))


@pytest.mark.parametrize("width", [24, 1100])
def test_swiglu_matches_float64(kernels, device, dtype, width):
    gate_up = 3 * torch.randn(3, 2 * width, dtype=dtype, device=device)
    gate, up = gate_up.double().chunk(2, 1)
    assert_near(kernels.swiglu(gate_up), gate / (1 + (-gate).exp()) * up)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 16), (14, 7, 80)])
def test_rope_is_a_complex_rotation_and_writes_only_its_slots(kernels, device, dtype, heads, kv_heads, dim, normed):
    like = {"dtype": dtype, "device": device}
    qkv, cache = torch.randn(3, (heads + 2 * kv_heads) * dim, **like), torch.randn(2, 4, 4, kv_heads, dim, **like)
    angles, positions, slots = torch.randn(9, dim // 2, device=device), [8, 0, 3], [15, 4, 9]
    norm = QKNorm(torch.randn(dim, **like), torch.randn(dim, **like), 1e-6) if normed else None

    def rotate(x):
        rotated = torch.complex(*x.chunk(2, -1)) * (1j * angles[positions, None].double()).exp()
        return torch.cat([rotated.real, rotated.imag], -1)

    queries, keys, values = qkv.double().view(3, -1, dim).split([heads, kv_heads, kv_heads], 1)
    if norm:
        queries, keys = exact_norm(queries, norm.query_weight, 1e-6), exact_norm(keys, norm.key_weight, 1e-6)
    expected = cache.double().flatten(1, 2)
    expected[0, slots], expected[1, slots] = rotate(keys), values

    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    got = kernels.rope_and_store(qkv, norm, cos_sin, ints(positions, device), ints(slots, device), cache)
    assert_near(got, rotate(queries))
    assert_near(cache.flatten(1, 2), expected)


def test_no_tokens_give_no_rows(kernels, device):
    x = torch.empty(0, 32, device=device)
    assert kernels.add_rms_norm(x, x, torch.ones(32, device=device), 1e-5)[0].shape == (0, 32)
    assert kernels.swiglu(x).shape == (0, 16)
    cache, none = torch.zeros(2, 1, 4, 1, 8, device=device), ints([], device)
    assert kernels.rope_and_store(x, None, torch.ones(4, 8, device=device), none, none, cache).shape == (0, 2, 8)
