"""What a layer keeps between steps. The pool, the prefix cache and the memory plan all work from these declarations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shoal_kernels.interface import AttentionShape


@dataclass(frozen=True)
class Paged:
    """Keys and values, or a latent, for each token. With a window, the pages behind it go back to the pool."""

    attention: AttentionShape  # this rank's share
    dtype: torch.dtype
    model_kv_heads: int  # of all ranks together, by which they agree on the layers that are alike
    window: int | None = None

    @property
    def token_shape(self) -> tuple[int, int, int]:
        """Parts, heads and their width."""
        return 1 if self.attention.latent else 2, self.attention.kv_heads, self.attention.head_dim

    @property
    def token_bytes(self) -> int:
        parts, heads, head_dim = self.token_shape
        return parts * heads * head_dim * self.dtype.itemsize


@dataclass(frozen=True)
class Shared:
    """Nothing of its own: the layer attends to the pages of an earlier one."""

    layer: int


@dataclass(frozen=True)
class State:
    """A tensor of fixed size in each request's row. The layer starts it afresh at position 0."""

    shape: tuple[int, ...]
    dtype: torch.dtype


CacheSpec = Paged | Shared | State


def paged(caches: Sequence[CacheSpec]) -> list[Paged]:
    return [cache for cache in caches if isinstance(cache, Paged)]


def attention_shapes(caches: Sequence[CacheSpec]) -> tuple[AttentionShape, ...]:
    """The distinct ones, in the order of the layers."""
    return tuple(dict.fromkeys(cache.attention for cache in paged(caches)))
