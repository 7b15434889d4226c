# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Latent attention for prefill chunks, by way of every head's own keys and values.

The chunks' pages are gathered end to end, cuBLAS expands them for as many heads as fit, and a flash kernel attends.
"""

import math

import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from shoal_kernels.attention.flash import empty_state, load_heads, online_softmax, padded, store_heads
from shoal_kernels.attention.pages import list_pages
from shoal_kernels.float8 import as_stored
from shoal_kernels.interface import AttentionBatch, AttentionShape, WorkLimits
from shoal_kernels.jit import ceil_div, device_function, kernel

EXPANDED_KEYS = 1 << 18  # keys times heads that are expanded at once, unless one head has more
GATHERED_KEYS = 1 << 15  # keys that are gathered at once, unless one request has more
LARGEST_PAGE = 256


class ExpandedChunks:
    def __init__(self, chunks: AttentionBatch, shape: AttentionShape, page_size: int) -> None:
        """`chunks` has no decode requests."""
        self._chunks, self._shape = chunks, shape
        lengths = chunks.prefill_query_lengths, chunks.prefill_kv_lengths
        lists = list_pages(chunks.page_table, chunks.rows, *lengths, page_size)
        self._pages = lists.pages
        self._key_starts = lists.page_starts.to(lists.pages.device, non_blocking=True) * page_size

    def attend(self, queries: Tensor, up: Tensor, cache: Tensor, out: Tensor) -> None:
        chunks, shape, latent = self._chunks, self._shape, self._shape.latent
        assert latent is not None
        rows = as_stored(cache)[0].index_select(0, self._pages).view(cache.dtype).flatten(0, 2).to(queries.dtype)
        height, keys, warps = (32, 16, 4) if queries.element_size() == 4 else (128, 32, 8)
        tiles, at_once = ceil_div(max(chunks.prefill_query_lengths), height), max(1, EXPANDED_KEYS // len(rows))
        for first_head in range(0, shape.heads, at_once):
            own = up[first_head : first_head + at_once]
            _attend_expanded[(tiles, len(own), len(chunks.rows))](
                queries, F.linear(rows[:, : latent.latent_dim], own.flatten(0, 1)), rows, out, chunks.query_starts,
                chunks.kv_lengths, self._key_starts, first_head, shape.scale * math.log2(math.e), shape.heads,
                latent.latent_dim, latent.key_dim, latent.rotary_dim, latent.value_dim, padded(latent.key_dim),
                padded(latent.rotary_dim), padded(latent.value_dim), height, keys, num_warps=warps, num_stages=3,
            )  # fmt: skip


def workspace_bytes(shape: AttentionShape, limits: WorkLimits) -> int:
    """The gathered rows, as stored and widened, and their expansion."""
    assert shape.latent is not None
    keys = max(GATHERED_KEYS, limits.context_length + LARGEST_PAGE)
    expanded = min(keys * shape.heads, max(EXPANDED_KEYS, keys)) * (shape.latent.key_dim + shape.latent.value_dim)
    return keys * shape.head_dim * (1 + limits.dtype.itemsize) + expanded * limits.dtype.itemsize


@kernel("queries", "expanded", "rows", "out")
def _attend_expanded(
    queries, expanded, rows, out, query_starts, kv_lengths, key_starts, first_head, scale,
    HEADS: tl.constexpr, LATENT: tl.constexpr, KEY: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_ROTARY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # A chunk's last tiles see the most keys, so they start first.
    first_row, request = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, tl.program_id(2)
    start = tl.load(query_starts + request)
    tokens = tl.load(query_starts + request + 1) - start
    if first_row >= tokens:
        return

    live = first_row + tl.arange(0, ROWS) < tokens
    row = tl.minimum(first_row + tl.arange(0, ROWS), tokens - 1)
    heads = (start - tl.load(query_starts) + row).to(tl.int64) * HEADS + first_head + tl.program_id(1)
    query = load_heads(queries, heads, KEY + ROTARY, KEY, BLOCK_KEY)
    rotary_query = load_heads(queries + KEY, heads, KEY + ROTARY, ROTARY, BLOCK_ROTARY)

    cached, origin = tl.load(kv_lengths + request) - tokens, tl.load(key_starts + request).to(tl.int64)
    unmasked, end = (cached + first_row) // KEYS * KEYS, cached + tl.minimum(first_row + ROWS, tokens)
    peak, mass, total = empty_state(ROWS, BLOCK_VALUE)
    peak, mass, total = _attend_keys(
        query, rotary_query, peak, mass, total, expanded, rows, origin, 0, unmasked, scale, None,
        LATENT, KEY, ROTARY, VALUE, KEYS,
    )  # fmt: skip
    peak, mass, total = _attend_keys(
        query, rotary_query, peak, mass, total, expanded, rows, origin, unmasked, end, scale, cached + row,
        LATENT, KEY, ROTARY, VALUE, KEYS,
    )  # fmt: skip
    store_heads(out, heads, total / mass[:, None], live, VALUE, BLOCK_VALUE)


@device_function
def _attend_keys(
    query, rotary_query, peak, mass, total, expanded, rows, origin, start, end, scale, positions,
    LATENT: tl.constexpr, KEY: tl.constexpr, ROTARY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    for first in range(start, end, KEYS):
        index = first + tl.arange(0, KEYS)
        slots = origin + tl.minimum(index, end - 1)  # Past the end this reads the last key again, which is then masked.
        heads = slots * tl.num_programs(1) + tl.program_id(1)
        keys = load_heads(expanded, heads, KEY + VALUE, KEY, query.shape[1])
        values = load_heads(expanded + KEY, heads, KEY + VALUE, VALUE, total.shape[1])
        rotary_keys = load_heads(rows + LATENT, slots, LATENT + ROTARY, ROTARY, rotary_query.shape[1])
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(rotary_query, tl.trans(rotary_keys), scores, input_precision="ieee") * scale
        if positions is not None:
            scores = tl.where(index[None, :] <= positions[:, None], scores, float("-inf"))
        peak, mass, total = online_softmax(scores, values, peak, mass, total)
    return peak, mass, total
