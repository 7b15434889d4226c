"""The trace that --profile-dir asks of each rank: its first steps, for Perfetto or chrome://tracing."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from torch import profiler

from shoal.v1.launch_pb2 import RankLaunch
from shoal_shard.config.settings import Profiling
from shoal_shard.engine.backend import Backend
from shoal_shard.host.imports import uncollected
from shoal_shard.rank.reporter import Reporter

log = logging.getLogger(__name__)

DEFAULT_STEPS = 8
_UNNAMED = nullcontext()
_KINETO_SILENT = "6"  # Below this, it prints lines of its own among the log's.


@dataclass(frozen=True)
class TraceConfig:
    path: Path
    steps: int
    activities: Sequence[profiler.ProfilerActivity]
    reporter: Reporter


def trace_config(
    profiling: Profiling, launch: RankLaunch, rank: int, backend: Backend, reporter: Reporter
) -> TraceConfig | None:
    if profiling.profile_dir is None:
        return None
    name = f"{launch.welcome.launch_id}-rank{rank}.json"  # Each replica and each restart has a launch id of its own.
    path = Path(profiling.profile_dir).absolute() / name
    return TraceConfig(path, profiling.profile_steps or DEFAULT_STEPS, backend.profiled, reporter)


class StepTrace:
    """Records once. Before that, after it and without a config, its methods do nothing."""

    def __init__(self, config: TraceConfig | None = None) -> None:
        self._config = config
        self._profile: profiler.profile | None = None
        self._steps = 0

    @property
    def full(self) -> bool:
        """The last step to record has been launched."""
        return self._config is not None and self._steps >= self._config.steps

    def start(self) -> None:
        if self._config and not self._profile:
            self._attempt(self._config, self._start)

    def phase(self, name: str) -> AbstractContextManager[object]:
        return profiler.record_function(name) if self._profile else _UNNAMED

    def launch(self) -> AbstractContextManager[object]:
        """The phase that counts a step. A rank that works for another shard's requests starts recording here."""
        self.start()
        self._steps += 1
        return self.phase("launch")

    def finish(self) -> None:
        if self._config and self._profile:
            self._attempt(self._config, self._write)
        self._config = self._profile = None

    def _attempt(self, config: TraceConfig, work: Callable[[TraceConfig], None]) -> None:
        with config.reporter.profiling():
            try:
                work(config)
            except Exception as error:  # The profiler's errors have no common base, and none is worth the shard.
                log.warning("No trace was written to %s: %s: %s", config.path, type(error).__name__, error)
                self._config = self._profile = None

    def _start(self, config: TraceConfig) -> None:
        os.environ.setdefault("KINETO_LOG_LEVEL", _KINETO_SILENT)
        self._profile = profiler.profile(activities=config.activities)
        with uncollected():  # It imports some 900 modules, and a full collection over them would stall a step.
            self._profile.start()

    def _write(self, config: TraceConfig) -> None:
        profile, self._profile = self._profile, None  # Freeing its events takes time too.
        assert profile
        profile.stop()
        # The export raises nothing when it cannot open the file or fill it, so both are checked here.
        config.path.parent.mkdir(parents=True, exist_ok=True)
        config.path.touch()
        profile.export_chrome_trace(str(config.path))
        if not config.path.read_bytes().rstrip().endswith(b"}"):
            config.path.unlink()
            raise OSError("the file was cut short; the disk may be full")
        log.info("Wrote a trace of %d steps to %s", self._steps, config.path)
