"""Whether a rank must run its largest steps again. On a CPU they are most of a start, and leave nothing behind."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from shoal_shard.config.settings import EngineSettings
from shoal_shard.engine.backend import backend_for
from shoal_shard.host.record import Record
from shoal_shard.layers.parts import Parts
from shoal_shard.parallel.world import World

log = logging.getLogger(__name__)


class WarmUpPass:
    """Every rank must make one."""

    def __init__(
        self, settings: EngineSettings, parts: Parts, planned: object, weight_folders: Sequence[Path], world: World
    ) -> None:
        """The repr of `planned` covers the models' shapes and the sizes that the memory plan has chosen."""
        weights = sorted(path for folder in weight_folders for path in folder.glob("*.safetensors"))
        conditions = {
            **backend_for(parts.device).conditions(parts.kernels),
            "threads": torch.get_num_threads(),
            "rank": world.rank,
            "settings": settings.to_json(),
            "planned": repr(planned),
            "weights": [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in weights],
        }
        self._record = Record("warm-ups", conditions)
        self._slowest_step_s: float | None = self._record.read()
        # Steps hold collectives, so the ranks run the same ones.
        self.due = world.on_any_rank(self._slowest_step_s is None)
        if not self.due and world.rank == settings.topology.local_ranks[0]:
            log.info("An earlier start has run the largest steps of this launch, so only short ones run now.")

    def passed(self, slowest_step_s: float) -> float:
        """Returns the seconds of the slowest step, which the watchdog allows for, whichever start has run it."""
        if not self.due:
            return max(slowest_step_s, self._slowest_step_s or 0)
        self._record.write(slowest_step_s)
        return slowest_step_s
