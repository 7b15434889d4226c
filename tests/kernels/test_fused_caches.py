"""The GPU's latent attention and float8 caches against their plain twins."""

import pytest
import torch

from shoal_kernels.interface import AttentionShape, LatentShape
from tests.kernels.inputs import assert_near, exact_attention, ints, make_attention_inputs, make_batch

FLOAT8 = torch.float8_e4m3fn
DEEPSEEK, SMALL = LatentShape(512, 64, 128, 128), LatentShape(48, 8, 24, 20)
# A card before sm_89 has no float8, and converts by its bits.
EITHER_CARD = [pytest.param(f"sm_{each}", marks=pytest.mark.gpu(capability=each)) for each in (80, 90)]
# name: (heads, widths, the batch)
CASES = {
    "R1 at TP 16": (8, DEEPSEEK, {"decode": [1, 70], "prefill": [(3, 3), (2, 40)]}),
    "a whole R1": (128, DEEPSEEK, {"decode": [9]}),
    "a graph's grid, with padding": (3, SMALL, {"decode": [0, 150], "context": 512}),
    "tree": (6, SMALL, {"decode": [4, 67], "width": 4, "tree": [-1, 0, 0, 2], "prefill": [(2, 30)]}),
    "runs of both forms": (3, SMALL, {"prefill": [(1, 90), (7, 70), (135, 170), (17, 17), (2, 33)], "page_size": 4}),
}


def latent_inputs(name, device, dtype, cache_dtype):
    heads, latent, options = CASES[name]
    batch, width = make_batch(device, **options), latent.key_dim + latent.rotary_dim
    shape = AttentionShape(heads, 1, latent.latent_dim + latent.rotary_dim, width**-0.5, None, latent)
    cache = make_attention_inputs(batch, shape, dtype, options.get("page_size", 16))[1][:1].to(cache_dtype)
    wider = torch.randn(len(batch.positions) + 1, heads * width + 5, dtype=dtype, device=device)  # and a spare token
    up = torch.randn(heads, latent.key_dim + latent.value_dim, latent.latent_dim, device=device)
    return batch, shape, wider[:, 5:].unflatten(1, (heads, width)), (up / latent.latent_dim**0.5).to(dtype), cache


def assert_latent_attention_matches(fused, twin, batch, shape, queries, up, cache):
    want = twin.plan_latent_attention(batch, shape, cache.float())(queries.float(), up.float(), cache.float())
    assert_near(fused.plan_latent_attention(batch, shape, cache)(queries, up, cache), want)


@pytest.mark.parametrize("name", CASES)
def test_latent_attention_matches_its_twin(fused, twin, device, dtype, name):
    assert_latent_attention_matches(fused, twin, *latent_inputs(name, device, dtype, dtype))


@pytest.mark.parametrize("name", ["R1 at TP 16", "a whole R1"])
def test_latent_attention_reads_a_float8_cache(fused, twin, device, dtype, name):
    assert_latent_attention_matches(fused, twin, *latent_inputs(name, device, dtype, FLOAT8))


def test_latent_attention_in_a_small_workspace_gives_the_same(fused, twin, device, monkeypatch):
    monkeypatch.setattr("shoal_kernels.latent.expanded.EXPANDED_KEYS", 350)
    monkeypatch.setattr("shoal_kernels.latent.expanded.GATHERED_KEYS", 100)
    monkeypatch.setattr("shoal_kernels.latent.gpu.ABSORBED_TOKENS", 2)
    assert_latent_attention_matches(fused, twin, *latent_inputs("runs of both forms", device, *[torch.float16] * 2))


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(("heads", "latent"), [(8, DEEPSEEK), (19, SMALL)])
def test_the_latent_store_matches_its_twin(fused, twin, device, dtype, heads, latent, rounded):
    like, row = {"dtype": dtype, "device": device}, latent.latent_dim + latent.rotary_dim
    projected = torch.randn(3, heads * (latent.key_dim + latent.rotary_dim) + row, **like)
    cache = torch.randn(1, 4, 4, 1, row, **like).to(FLOAT8 if rounded else dtype)
    weight, angles = torch.randn(latent.latent_dim, **like), torch.randn(9, latent.rotary_dim // 2, device=device)
    rest = weight, 1e-6, torch.cat([angles.cos(), angles.sin()], 1), ints([8, 0, 3], device), ints([15, 4, 9], device)

    def run(kernels, projected, cache):
        queries = projected[:, :-row].unflatten(1, (heads, -1))
        assert kernels.latent_rope_and_store(queries, projected[:, -row:], *rest, cache) is queries
        return projected, cache

    (got, got_cache), (want, want_cache) = (run(each, projected.clone(), cache.clone()) for each in (fused, twin))
    assert_near(got, want)
    if rounded:  # A value at the edge between two float8s may fall on either side.
        assert (got_cache.float() != want_cache.float()).sum() < 0.01 * 3 * row
    else:
        assert_near(got_cache, want_cache)


@pytest.mark.parametrize("_", EITHER_CARD)
def test_every_16_bit_value_is_stored_as_torch_rounds_it(fused, device, dtype, _):
    values = torch.arange(-(2**15), 2**15, device=device).short().view(torch.float16).nan_to_num().to(dtype)
    qkv = torch.cat([torch.zeros(8, 9 * 1024, dtype=dtype, device=device), values.view(8, -1)], 1)
    cache, slots = torch.zeros(2, 1, 8, 8, 1024, device=device).to(FLOAT8), ints(range(8), device)
    fused.rope_and_store(qkv, None, torch.ones(8, 1024, device=device), slots, slots, cache)
    assert torch.equal(cache[1].flatten().view(torch.uint8), values.clamp(-448, 448).to(FLOAT8).view(torch.uint8))


@pytest.mark.parametrize("_", EITHER_CARD)
def test_every_float8_value_is_widened_exactly(fused, device, dtype, _):
    shape, batch = AttentionShape(1, 1, 256, 1.0, None), make_batch(device, decode=[1])
    values = torch.arange(256, device=device).byte().view(FLOAT8).float().nan_to_num()
    queries, cache = make_attention_inputs(batch, shape, dtype)
    cache = values.expand(cache.shape).contiguous().to(FLOAT8)
    assert torch.equal(fused.plan_attention(batch, shape, cache)(queries * 0, cache).flatten().float(), values)


def test_attention_reads_a_float8_cache(fused, device, dtype):
    shape = AttentionShape(4, 2, 80, 0.1, None)
    batch = make_batch(device, decode=[5, 140], prefill=[(20, 90)])
    queries, cache = make_attention_inputs(batch, shape, dtype)
    cache = cache.to(FLOAT8)
    assert_near(
        fused.plan_attention(batch, shape, cache)(queries, cache), exact_attention(batch, shape, queries, cache)
    )
