"""The model's pass over a step that holds prefill, replayed from one graph for each stretch between two attentions.

Only attention knows whose the tokens are and how long their requests have grown. So it runs outside the graphs, as in
any other step, and the rest of the model depends on nothing but the number of tokens, which is padded to a bucket.
"""

import math
from functools import partial

import torch
from torch import Tensor

from shoal_kernels.interface import AttentionShape
from shoal_shard.config.capacity import Capacity
from shoal_shard.device.cache import KVCache
from shoal_shard.engine.graphs import Capture, Gap, Gapped
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.step import Step
from shoal_shard.models.model import Model


class PiecewiseGraphs:
    def __init__(self, model: Model, kv: KVCache, capacity: Capacity, hidden_size: int, parts: Parts) -> None:
        self._model = model
        self._kv = kv
        self._replays: dict[int, Gapped] = {}
        tokens, zeros = max(capacity.token_buckets, default=0), partial(torch.zeros, device=parts.device)
        # Token ids, positions, rows, and each group's slots. Each starts on 16 bytes.
        self._placed = zeros(3 + len(capacity.windows), tokens + -tokens % 4, dtype=torch.int32)
        self._hidden = zeros(tokens, hidden_size, dtype=parts.dtype)
        # What goes into attention and what comes out, by plan. One attention runs at a time, so they share memory.
        sizes = [_sizes(shape, tokens) for shape, _ in kv.planned]
        memory = [zeros(max(map(math.prod, each)), dtype=parts.dtype) for each in zip(*sizes, strict=True)]
        self._around = [
            [flat[: math.prod(size)].view(size) for flat, size in zip(memory, both, strict=True)] for both in sizes
        ]

    @property
    def buckets(self) -> tuple[int, ...]:
        """Those that have been captured, ascending."""
        return tuple(sorted(self._replays))

    def capture(self, bucket: int, pod_shards: int, capture: Capture) -> None:
        token_ids, positions, rows, *slots = self._placed[:, :bucket].zero_()

        def attend(gap: Gap, plan: int, queries: Tensor, *static: Tensor) -> Tensor:
            going_in, coming_out = self._around[plan]
            going_in[:bucket].copy_(queries)
            gap(plan, *static)
            return coming_out[:bucket]

        def forward(gap: Gap) -> None:
            plans = [partial(attend, gap, plan) for plan in range(len(self._around))]
            step = Step(token_ids, positions, rows, slots, self._kv.layers, plans, (bucket,) * pod_shards)
            self._hidden[:bucket].copy_(self._model(step))

        self._replays[bucket] = capture.piecewise(forward)

    def forward(self, step: Step, bucket: int) -> Tensor:
        """Gives what the model would. The result lasts until the next call."""
        tokens = len(step.token_ids)
        self._placed[:, :tokens].copy_(torch.stack([step.token_ids, step.positions, step.rows, *step.slots]))
        self._placed[:, tokens:bucket].zero_()  # Slot 0 is in the padding's page.
        for _, coming_out in self._around:
            coming_out[tokens:bucket].zero_()
        around = [[buffer[:tokens] for buffer in both] for both in self._around]

        def attend(plan: int, *static: Tensor) -> None:
            queries, attended = around[plan]
            attended.copy_(step.plans[plan](queries, *static))

        self._replays[bucket](attend)
        return self._hidden[:tokens]


def _sizes(shape: AttentionShape, tokens: int) -> list[tuple[int, int, int]]:
    """Of the queries, and of attention's result."""
    latent = shape.latent
    widths = (latent.key_dim + latent.rotary_dim, latent.value_dim) if latent else (shape.head_dim, shape.head_dim)
    return [(tokens, shape.heads, width) for width in widths]
