"""One rank's engine in a process by itself, with random weights, for `shoal doctor --kernels` and `shoal tune`."""

import gc
from pathlib import Path

import torch
from torch import Tensor

from shoal_shard.config.settings import EngineSettings, Topology
from shoal_shard.parallel.group import Group, Layout
from shoal_shard.parallel.world import World
from shoal_shard.rank.reporter import Reporter
from shoal_shard.rank.startup import Engine, Tryout


class _Echo(Group):
    """Has the shapes of a real group. The other ranks add nothing to a sum, and answer a gather as this one does."""

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else torch.cat([x] * self.size)

    def broadcast(self, x: Tensor) -> None:
        pass


class _Unheard(Reporter):
    """There is no supervisor."""

    def __init__(self) -> None:
        self._progress = 0

    def enter(self, phase: str) -> None:
        pass

    def loaded(self, done_bytes: int, total_bytes: int) -> None:
        pass


def lone_world(topology: Topology, rank: int, device: torch.device) -> World:
    shard, pod = _Echo(rank % topology.shard_ranks, topology.shard_ranks), _Echo(rank, topology.tp)
    return World(rank, device, Layout(shard, pod), pod, shard)


def try_out(settings: EngineSettings, folder: Path, world: World, tryout: Tryout) -> Engine:
    """Raises ProofError as a start would. The engine before it must have been let go, since each takes the card."""
    gc.collect()
    torch.cuda.empty_cache()
    return Engine(settings.with_flags(load_format="dummy"), folder, world, _Unheard(), tryout)
