"""The tensors behind the layers' cache specs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shoal_kernels.interface import AttentionBatch, AttentionShape, Kernels
from shoal_shard.config.capacity import Capacity
from shoal_shard.device.groups import assign_groups
from shoal_shard.layers.cache import CacheSpec, Paged, Shared, State, paged
from shoal_shard.layers.step import Attend, LayerCache


@dataclass
class KVCache:
    """One model's part of the pool."""

    kernels: Kernels
    layers: list[LayerCache] = field(default_factory=list)
    # For each of a step's plans: its shape and its group, and the cache of any one of its layers.
    planned: dict[tuple[AttentionShape, int], Tensor] = field(default_factory=dict)
    stacks: list[tuple[int, Tensor]] = field(default_factory=list)  # a group, and layers of it that stand together

    def plan(self, batch: AttentionBatch, page_tables: Sequence[Tensor]) -> list[Attend]:
        """`batch` has the first group's page table."""
        return [
            (self.kernels.plan_latent_attention if shape.latent else self.kernels.plan_attention)(
                replace(batch, page_table=page_tables[group]) if group else batch, shape, cache
            )
            for (shape, group), cache in self.planned.items()
        ]

    def move(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """Copies tokens from slot to slot in every layer. Each argument has the slots of each group."""
        for group, stack in self.stacks:
            slots = stack.flatten(2, 3).view(torch.uint8 if stack.itemsize == 1 else stack.dtype)
            slots[:, :, targets[group]] = slots[:, :, sources[group]]


def allocate(
    models: Sequence[Sequence[CacheSpec]], capacity: Capacity, pages: int, kernels: Kernels, device: torch.device
) -> list[KVCache]:
    """Room for `pages` pages in every group, and for the padding's. A draft model lives in its target's pages."""
    layers = [layer for specs in models for layer in paged(specs)]
    places = assign_groups(layers, capacity.windows)
    depths: dict[tuple[tuple[int, int, int], torch.dtype], int] = defaultdict(int)
    for layer, (_, place) in zip(layers, places, strict=True):
        depths[layer.token_shape, layer.dtype] = max(depths[layer.token_shape, layer.dtype], place + 1)
    slots = pages * len(capacity.windows) + 1, capacity.page_size
    # Zeros, because attention may read past a request's last key and must find finite values there.
    pools = {
        (shape, dtype): torch.zeros(depth, shape[0], *slots, *shape[1:], dtype=dtype, device=device)
        for (shape, dtype), depth in depths.items()
    }
    caches, unused_places = [KVCache(kernels) for _ in models], iter(places)
    for cache, specs in zip(caches, models, strict=True):
        runs = defaultdict(list)
        for spec in specs:
            match spec:
                case Paged(shape, dtype):
                    group, place = next(unused_places)
                    tensor = pools[spec.token_shape, dtype][place]
                    cache.planned.setdefault((shape, group), tensor)
                    cache.layers.append(LayerCache(tensor, group, [*cache.planned].index((shape, group))))
                    runs[group, (spec.token_shape, dtype)].append(place)
                case Shared(owner):
                    cache.layers.append(cache.layers[owner])
                case State(size, dtype):
                    rows = capacity.running_requests + 1
                    cache.layers.append(LayerCache(torch.zeros(rows, *size, dtype=dtype, device=device)))
        cache.stacks = [(group, pools[kind][run[0] : run[-1] + 1]) for (group, kind), run in runs.items()]
    return caches
