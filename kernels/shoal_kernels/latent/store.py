# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Normalizes, rotates and stores a token's latent and rotary key, and rotates its queries, in one kernel."""

import triton.language as tl
from torch import Tensor

from shoal_kernels.float8 import as_stored, narrow
from shoal_kernels.jit import ceil_div, device_function, kernel, next_power_of_two
from shoal_kernels.pdl import pdl_wait

BLOCK_HEADS = 16


def latent_rope_and_store(
    queries: Tensor,
    kv: Tensor,
    norm_weight: Tensor,
    eps: float,
    cos_sin: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
    *,
    pdl: bool,
) -> Tensor:
    (tokens, heads, width), latent_dim, rotary_dim = queries.shape, len(norm_weight), cos_sin.shape[1]
    _latent_rope_and_store[(tokens, ceil_div(heads, BLOCK_HEADS) + 1)](
        queries, queries.stride(0), kv, kv.stride(0), norm_weight, eps, cos_sin, positions, slots, as_stored(cache),
        heads, width, latent_dim, rotary_dim, BLOCK_HEADS, next_power_of_two(latent_dim),
        next_power_of_two(rotary_dim // 2), launch_pdl=pdl,
    )  # fmt: skip
    return queries


@kernel("norm_weight", "cos_sin", "cache")
def _latent_rope_and_store(
    queries, queries_stride, kv, kv_stride, norm_weight, eps, cos_sin, positions, slots, cache,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, LATENT: tl.constexpr, ROTARY: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_LATENT: tl.constexpr, BLOCK_PAIRS: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """A token's first program fills its row of the cache, and each of the others rotates a block of its queries."""
    pdl_wait(launch_pdl)
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_PAIRS)[None, :]
    paired = pair < ROTARY // 2
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTARY + pair
    cos, sin = tl.load(angles, mask=paired, other=0.0), tl.load(angles + ROTARY // 2, mask=paired, other=0.0)
    if tl.program_id(1) == 0:
        source, row = kv + token * kv_stride, cache + tl.load(slots + token).to(tl.int64) * (LATENT + ROTARY)
        dims = tl.arange(0, BLOCK_LATENT)
        latent = tl.load(source + dims, mask=dims < LATENT, other=0.0).to(tl.float32)
        latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps)
        latent *= tl.load(norm_weight + dims, mask=dims < LATENT, other=0.0).to(tl.float32)
        tl.store(row + dims, narrow(latent.to(kv.dtype.element_ty), cache.dtype.element_ty), mask=dims < LATENT)
        _rotate(source + LATENT + 2 * pair, row + LATENT + 2 * pair, cos, sin, paired)
    else:
        head = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        evens = queries + token * queries_stride + head * WIDTH + (WIDTH - ROTARY) + 2 * pair
        _rotate(evens, evens, cos, sin, paired & (head < HEADS))


@device_function
def _rotate(source, target, cos, sin, mask):
    even, odd = tl.load(source, mask=mask, other=0.0), tl.load(source + 1, mask=mask, other=0.0)
    new_even, new_odd = (even * cos - odd * sin).to(even.dtype), (odd * cos + even * sin).to(even.dtype)
    tl.debug_barrier()  # Several threads may read the element that one of them overwrites.
    tl.store(target, narrow(new_even, target.dtype.element_ty), mask=mask)
    tl.store(target + 1, narrow(new_odd, target.dtype.element_ty), mask=mask)
