"""Plans every rank of a launch from one process, which needs neither the weights nor the devices."""

from collections.abc import Sequence
from typing import Any

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.checkpoint.packing import choose_packing
from shoal_shard.config.capacity import Capacity
from shoal_shard.config.settings import EngineSettings, Graphs, Limits
from shoal_shard.config.sizes import FreeMemory
from shoal_shard.engine.backend import Backend
from shoal_shard.engine.tuning_table import UNTUNED, Tuning
from shoal_shard.memory.footprint import RankSizer, size_ranks
from shoal_shard.memory.plan import Footprint, MemoryPlan, plan_launch
from shoal_shard.memory.remedies import Remedy, find_remedies
from shoal_shard.models.draft import DraftCheckpoint

# Remedies mostly turn these, and the model need not be built again for them.
_NOT_IN_THE_MODEL = (
    "chunked_prefill_size",
    "disable_cuda_graph",
    "free_memory",
    "max_running_requests",
    "max_total_tokens",
    "mem_fraction_static",
    "piecewise_cuda_graph_max_tokens",
)


class Planner:
    def __init__(
        self, config: ModelConfig, draft: DraftCheckpoint | None, backend: Backend, tuning: Tuning = UNTUNED
    ) -> None:
        self._config, self._draft, self._backend, self._tuning = config, draft, backend, tuning
        self._sizers: dict[EngineSettings, list[RankSizer]] = {}

    def plan(self, settings: EngineSettings, free: Sequence[FreeMemory]) -> MemoryPlan:
        same: dict[str, Any] = {name: (vars(Limits()) | vars(Graphs()))[name] for name in _NOT_IN_THE_MODEL}
        # Naming the type or the packing that the model has anyway changes nothing in it either.
        same["dtype"] = self._backend.dtype(settings, self._config)
        if packing := self._config.packing:
            choose_packing(packing, settings.precision.quantization)  # It refuses a contradiction.
            same["quantization"] = None if self._draft is None else settings.precision.quantization
        shaping = settings.with_flags(**same)
        if shaping not in self._sizers:
            self._sizers[shaping] = size_ranks(shaping, self._config, self._draft, self._backend, self._tuning)
        sizers = self._sizers[shaping]

        def measure(capacity: Capacity) -> list[Footprint]:
            distinct = {sizer: sizer.footprint(capacity) for sizer in set(sizers)}
            return [distinct[sizer] for sizer in sizers]

        return plan_launch(settings, self._config.max_context, measure, free, self._backend.traits, sizers[0].windows)

    def remedies(self, settings: EngineSettings, plan: MemoryPlan) -> list[Remedy]:
        return [] if plan.fits else find_remedies(settings, plan, self.plan, self._backend.traits)
