"""The one value that a forward pass reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal_kernels.interface import AttentionBatch, AttentionShape

# For each shape of layer, a `PlannedAttention` or a `PlannedLatentAttention`.
Plans = Mapping[AttentionShape, Callable[..., Tensor]]


@dataclass(frozen=True)
class KVShape:
    """What one token takes in one rank's pool."""

    layers: int
    parts: int
    heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def token_bytes(self) -> int:
        return self.layers * self.parts * self.heads * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True)
class Step:
    token_ids: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32: where each token's keys and values go
    attention: AttentionBatch  # holds the positions too
    kv: Tensor  # [layers, parts, pages, page_size, heads, head_dim]
    counts: tuple[int, ...]  # the tokens, padding included, that each shard of the pod brings to this pass
    plans: Plans | None = None  # used in place of plans for `attention`, by a pass that is captured in pieces
