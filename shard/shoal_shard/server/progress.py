"""Shows how start-up is going."""

import logging

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

from shoal.v1.launch_pb2 import RankReport

log = logging.getLogger(__name__)


class StartupProgress:
    """A line for each phase, and a bar while the weights load. The slowest rank sets the pace."""

    def __init__(self) -> None:
        self._phase = ""
        self._logged_tenths = 0
        self._bar = Progress(
            "Loading weights", BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), console=Console(stderr=True)
        )
        self._task = self._bar.add_task("", total=1, start=False)

    def show(self, reports: list[RankReport]) -> None:
        slowest = min(reports, key=lambda report: len(report.status.phases))
        share = min(report.loaded_share for report in reports)
        self._bar.update(self._task, completed=share)
        if (phase := slowest.status.phases[-1].name) != self._phase:
            self.close()
            self._phase = phase
            log.info("Phase: %s", phase)
        if phase != "loading":
            return
        if self._bar.console.is_terminal:
            self._bar.start_task(self._task)
            self._bar.start()
        elif self._logged_tenths < int(share * 10) < 10:
            self._logged_tenths = int(share * 10)
            log.info("Loaded %d%% of the weights", share * 100)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
