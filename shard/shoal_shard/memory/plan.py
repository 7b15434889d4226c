"""Decides, before any weight is read, how each rank's memory is spent. Pure arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shoal_shard.capacity import Capacity
from shoal_shard.errors import LaunchError
from shoal_shard.settings import EngineSettings

CPU_POOL_BYTES = 2 * 2**30  # A host's memory is shared with everything else, so by default the pool stays modest.


@dataclass(frozen=True)
class Footprint:
    """What one rank needs."""

    weight_bytes: int
    other_bytes: int
    kv_token_bytes: int


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    pages: int


def plan_memory(
    settings: EngineSettings, capacity: Capacity, ranks: Sequence[tuple[Footprint, int]], *, on_gpu: bool
) -> MemoryPlan:
    """`ranks` holds each rank's footprint and free bytes. The tightest rank sizes the pool."""
    tokens = min(
        int(free_bytes * settings.mem_fraction_static - need.weight_bytes - need.other_bytes) // need.kv_token_bytes
        for need, free_bytes in ranks
    )
    if settings.max_total_tokens:
        tokens = min(tokens, settings.max_total_tokens)
    elif not on_gpu:
        modest = CPU_POOL_BYTES // sum(need.kv_token_bytes for need, _ in ranks)
        tokens = min(tokens, max(modest, settings.context_length or 0) + capacity.page_size - 1)
    pages = min(tokens // capacity.page_size, capacity.running_requests * capacity.pages_for(capacity.context_length))
    if pages < capacity.pages_for(settings.context_length or 2):
        raise LaunchError(f"The KV pool would hold {max(tokens, 0)} tokens, which is too few.")
    return MemoryPlan(replace(capacity, context_length=min(capacity.context_length, pages * capacity.page_size)), pages)
