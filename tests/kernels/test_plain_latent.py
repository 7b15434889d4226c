"""The plain kernels for latent attention and FP8 caches, against ordinary attention in float64."""

from dataclasses import replace

import pytest
import torch

from shoal_kernels.interface import AttentionShape, LatentShape
from shoal_kernels.latent import plain as latent
from shoal_kernels.latent.forms import prefers_expanded
from shoal_kernels.plain import PlainKernels
from tests.kernels.inputs import assert_near, exact_attention, ints, make_attention_inputs, make_batch

KERNELS, FP8 = PlainKernels(), torch.float8_e4m3fn
SHAPE = AttentionShape(3, 1, 72, 0.2, None, LatentShape(latent_dim=64, rotary_dim=8, key_dim=16, value_dim=24))
BATCHES = {
    "decode": {"decode": (1, 40, 300)},
    "trees": {"decode": (4, 37), "width": 4, "tree": (-1, 0, 0, 1)},
    "decode and chunks of both forms": {"decode": (20,), "prefill": ((33, 33), (2, 90), (50, 70))},
}


@pytest.mark.parametrize("cache_dtype", [torch.float32, FP8])
@pytest.mark.parametrize("name", BATCHES)
def test_latent_attention_is_attention_over_the_expanded_keys_and_values(monkeypatch, name, cache_dtype):
    monkeypatch.setattr(latent, "EXPANDED_KEYS", 150)  # so that the heads take turns
    batch = make_batch("cpu", **BATCHES[name])
    cache = make_attention_inputs(batch, SHAPE, torch.float32)[1][:1].to(cache_dtype)
    tokens = len(batch.positions)
    queries, up = torch.randn(tokens + 2, 3, 24), torch.randn(3, 40, 64) / 8
    out = KERNELS.plan_latent_attention(batch, SHAPE, cache)(queries, up, cache)

    rows = cache[0].double()
    both = torch.einsum("psl,hdl->pshd", rows[:, :, 0, :64], up.double())
    keys = torch.cat([both[..., :16], rows[..., 64:].expand(-1, -1, 3, -1)], dim=3)
    expected = exact_attention(batch, replace(SHAPE, kv_heads=3), queries, torch.stack([keys, both[..., 16:]]))
    assert_near(out, expected)


def test_a_chunk_is_expanded_unless_it_is_short_beside_its_prefix():
    deepseek = LatentShape(512, 64, 128, 128)
    assert prefers_expanded(deepseek, 16, 16) and prefers_expanded(deepseek, 512, 100_000)
    assert not prefers_expanded(deepseek, 128, 100_000)
    assert [prefers_expanded(SHAPE.latent, *chunk) for chunk in ((33, 33), (2, 90), (50, 70))] == [True, False, True]


def test_latents_are_normalized_and_adjacent_pairs_rotate():
    fused, angles, weight = torch.randn(5, 3 * 24 + 72), torch.randn(9, 4), torch.randn(64)
    queries, kv, before = fused[:, :72].unflatten(1, (3, 24)), fused[:, 72:], fused.double()
    positions, slots, cache = ints([8, 0, 3, 3, 5]), ints([17, 4, 31, 16, 2]), torch.zeros(1, 2, 16, 1, 72)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    out = KERNELS.latent_rope_and_store(queries, kv, weight, 1e-2, cos_sin, positions, slots, cache)

    def rotated(x):
        pairs = torch.view_as_complex(x.unflatten(2, (4, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles[positions, None])).flatten(2)

    heads, latents = before[:, :72].unflatten(1, (3, 24)), before[:, 72:136]
    assert_near(out, torch.cat([heads[..., :16], rotated(heads[..., 16:])], dim=2))
    normalized = weight * latents / (latents.square().mean(1, keepdim=True) + 1e-2).sqrt()
    assert_near(cache.view(32, 72)[slots], torch.cat([normalized, rotated(before[:, None, 136:])[:, 0]], dim=1))


@pytest.mark.parametrize("name", BATCHES)
def test_ordinary_attention_reads_an_fp8_cache(name):
    batch, shape = make_batch("cpu", **BATCHES[name]), AttentionShape(4, 2, 16, 0.25, None)
    queries, cache = make_attention_inputs(batch, shape, torch.float32)
    cache = cache.to(FP8)
    out = KERNELS.plan_attention(batch, shape, cache)(queries, cache)
    assert_near(out, exact_attention(batch, shape, queries, cache))


def test_an_fp8_cache_saturates():
    qkv, cache = torch.tensor([[0, 0, 1e4, -500, 0.3, -1e9]]), torch.zeros(2, 1, 1, 1, 2, dtype=FP8)
    KERNELS.rope_and_store(qkv, None, torch.tensor([[1.0, 0.0]]), ints([0]), ints([0]), cache)
    assert cache.float().flatten().tolist() == [448, -448, 0.3125, -448]
