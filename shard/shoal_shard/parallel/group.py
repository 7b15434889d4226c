"""Process groups, as the layers see them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

WAITS_FOR_PEERS = True  # A rank whose stack is in this module is not the one to blame for a hang.

# The functional collectives can be recorded on the CPU as well as captured on a GPU.
_collectives = torch.ops._c10d_functional
_wait: Callable[[Tensor], Tensor] = _collectives.wait_tensor


@dataclass(frozen=True)
class Group:
    """This rank's place among some ranks. One without a name can size a model but cannot communicate."""

    rank: int = 0
    size: int = 1
    name: str = ""

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks. `x` may be overwritten."""
        return x if self.size == 1 else _wait(_collectives.all_reduce_(x.contiguous(), "sum", self.name))

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, all of one shape, joined along the first dimension."""
        if self.size == 1:
            return x
        return _wait(_collectives.all_gather_into_tensor(x.contiguous(), self.size, self.name))

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with that of the group's first rank."""
        if self.size > 1:
            _wait(_collectives.broadcast_(x, 0, self.name))


@dataclass(frozen=True)
class Layout:
    """The groups that one rank's layers are split over."""

    shard: Group = Group()  # splits attention, the embedding and the head
    pod: Group = Group()  # splits the MLPs; the same ranks as `shard` unless several shards share them

    def gather(self, hidden: Tensor, counts: tuple[int, ...]) -> Tensor:
        """The tokens of every shard of the pod, as the input of an MLP."""
        if len(counts) == 1:
            return hidden
        if len(set(counts)) == 1 and hidden.numel() % self.shard.size == 0:
            # As in every graph, and when every shard fills its budget. A shard's ranks each send a part of its tokens.
            own = hidden.reshape(self.shard.size, -1)[self.shard.rank]
            return self.pod.all_gather(own).view(sum(counts), hidden.shape[1])
        # An all-reduce moves twice the bytes, but an all-gather would pad every shard to the busiest one's count.
        everyone = hidden.new_zeros(sum(counts), hidden.shape[1])
        if self.shard.rank == 0:
            everyone[self._own_tokens(counts)] = hidden
        return self.pod.all_reduce(everyone)

    def scatter(self, partial: Tensor, counts: tuple[int, ...]) -> Tensor:
        """Sums the ranks' shares of an MLP's output, and keeps this shard's tokens."""
        total = self.pod.all_reduce(partial)
        return total if len(counts) == 1 else total[self._own_tokens(counts)]

    def _own_tokens(self, counts: tuple[int, ...]) -> slice:
        shard = self.pod.rank // self.shard.size
        return slice(sum(counts[:shard]), sum(counts[: shard + 1]))
