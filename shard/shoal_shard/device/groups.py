"""Sorts layers into KV cache groups, each of which has its own page table.

All groups draw on one pool, so that what a window gives back can hold a full layer's tokens. A page must therefore
suit any group, and so the groups are made equally large: three window layers to each full one make four groups.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shoal_shard.config.capacity import Windows
from shoal_shard.layers.cache import Paged

_MOST_GROUPS = 16  # Each costs a step two small kernels and a plan for its attention.
_MOST_PADDING = 0.05  # Requests that are shorter than the window gain nothing, and pay for this.


def choose_groups(layers: Sequence[Paged], context_length: int) -> Windows:
    """The fewest groups that waste little room. Failing that, one group keeps all that any layer needs."""
    # Ranks must agree, and they may hold different numbers of heads.
    whole = [replace(layer, attention=replace(layer.attention, kv_heads=layer.model_kv_heads)) for layer in layers]
    counts = Counter(layer.window if (layer.window or 0) < context_length else None for layer in whole)
    most_bytes = (1 + _MOST_PADDING) * sum(layer.token_bytes for layer in whole)
    for size in range(max(counts.values()), 0, -1):
        windows = tuple(window for window, count in counts.items() for _ in range(0, count, size))
        if len(windows) <= _MOST_GROUPS and token_bytes(whole, windows) <= most_bytes:
            return windows
    return (None if None in counts else max(window for window in counts if window),)


def assign_groups(layers: Sequence[Paged], windows: Windows) -> list[tuple[int, int]]:
    """Each layer's group, and its place there among the layers that store the same shape of token.

    Neighbours stay together, so that a pass uses one group's planned attention after the other.
    """
    kinds = [(_kept(layer, windows), layer.token_shape, layer.dtype) for layer in layers]
    totals = Counter(kinds)
    assigned: Counter[object] = Counter()
    places = []
    for layer, kind in zip(layers, kinds, strict=True):
        groups = [group for group, window in enumerate(windows) if window == kind[0]]
        group = groups[assigned[kind] * len(groups) // totals[kind]]
        places.append((group, assigned[group, layer.token_shape, layer.dtype]))
        assigned.update([kind, (group, layer.token_shape, layer.dtype)])
    return places


def token_bytes(layers: Sequence[Paged], windows: Windows) -> int:
    """What a token takes while every group keeps it."""
    places = assign_groups(layers, windows)
    stored = {
        (layer.token_shape, layer.dtype, place): layer.token_bytes
        for layer, (_, place) in zip(layers, places, strict=True)
    }
    return len(windows) * sum(stored.values())


def _kept(layer: Paged, windows: Windows) -> int | None:
    """The window of the groups that the layer may join."""
    return layer.window if layer.window in windows else None if None in windows else windows[0]
