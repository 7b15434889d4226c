"""Reads the ranks' reports and decides whether the launch is healthy, and if not, who is to blame. Pure logic."""

from dataclasses import dataclass, replace

from shoal.v1.common_pb2 import RankStatus
from shoal.v1.launch_pb2 import Death, RankReport

DEFAULT_WATCHDOG_S = 30.0
# A death breaks its peers' collectives, and their errors can arrive first. They wait this long for a better cause.
FOLLOW_ON_GRACE_S = 1.0
_SILENT_AFTER_S = 1.0


@dataclass(frozen=True)
class Verdict:
    report: RankReport
    death: Death
    stuck: bool = False

    def describe(self, stack: str = "") -> str:
        status = self.report.status
        who = f"Rank {status.rank} ({status.device or 'no device yet'} on {status.host}, pid {status.pid})"
        phase = f"phase {status.phases[-1].name!r}" if status.phases else "its first moments"
        if self.death.refusal:
            return f"{self.death.what}\n{who} found this in {phase}."
        stack = (stack or self.report.stack).rstrip() or "  (none yet)"
        return f"{who} {self.death.what}, in {phase}.\nIts last known Python stack:\n{stack}\n{self.death.advice}"


@dataclass(frozen=True)
class _Entry:
    report: RankReport
    heard_at: float
    progressed_at: float


class Roster:
    def __init__(self, ranks: int, watchdog_s: float | None, startup_s: float) -> None:
        self._ranks = ranks
        self._watchdog_s = watchdog_s
        self._startup_s = startup_s
        self._entries: dict[int, _Entry] = {}

    @property
    def reports(self) -> list[RankReport]:
        return [entry.report for _, entry in sorted(self._entries.items())]

    @property
    def statuses(self) -> list[RankStatus]:
        return [report.status for report in self.reports]

    @property
    def ready(self) -> bool:
        return sum(report.ready for report in self.reports) == self._ranks

    @property
    def finished(self) -> bool:
        return sum(report.finished for report in self.reports) == self._ranks

    def update(self, report: RankReport, now: float) -> None:
        before = self._entries.get(report.status.rank)
        # The supervisor speaks for a stopped rank, which is no sign of life.
        heard_at = before.heard_at if before and report.stopped else now
        progressed_at = before.progressed_at if before and report.progress == before.report.progress else now
        self._entries[report.status.rank] = _Entry(report, heard_at, progressed_at)

    def excuse(self, seconds: float) -> None:
        """Does not hold against the ranks a time in which the supervisor itself was not running."""
        for rank, entry in self._entries.items():
            self._entries[rank] = replace(
                entry, heard_at=entry.heard_at + seconds, progressed_at=entry.progressed_at + seconds
            )

    def verdict(self, now: float) -> Verdict | None:
        entries = [entry for _, entry in sorted(self._entries.items()) if not entry.report.finished]
        if dead := [entry for entry in entries if entry.report.HasField("death")]:
            first = min(dead, key=lambda entry: (entry.report.waiting, entry.heard_at))
            if first.report.waiting and now - first.heard_at < FOLLOW_ON_GRACE_S:
                return None
            return Verdict(first.report, first.report.death)
        return self._stuck(entries, now) if entries else None

    def _stuck(self, entries: list[_Entry], now: float) -> Verdict | None:
        slowest_step_s = max(entry.report.slowest_step_s for entry in entries)
        watchdog_s = self._watchdog_s or max(DEFAULT_WATCHDOG_S, 3 * slowest_step_s)
        for entry in entries:
            if entry.report.stopped and now - entry.heard_at > watchdog_s:
                what = f"is stuck: its process has been stopped for {watchdog_s:g} s"
                return Verdict(entry.report, Death(what=what, advice="Look for a SIGSTOP, a debugger or a freezer."))
        if self.ready:
            limit_s, flag = watchdog_s, "--watchdog-timeout"
            idle_s = now - min(entry.progressed_at for entry in entries)
        else:
            # Ranks wait for the slowest at every stage of start-up, so it is alive while any of them advances.
            limit_s, flag = self._startup_s, "--startup-timeout"
            idle_s = now - max(entry.progressed_at for entry in entries)
        if idle_s <= limit_s:
            return None
        # One stuck rank stalls them all. It is the one that has gone quiet, or waits for nobody, or stalled first.
        culprit = min(
            entries, key=lambda each: (now - each.heard_at < _SILENT_AFTER_S, each.report.waiting, each.progressed_at)
        )
        advice = f"If it is only slow, raise {flag}. If it is in a kernel, --plain-kernels avoids it."
        return Verdict(
            culprit.report, Death(what=f"is stuck: no progress for {limit_s:g} s", advice=advice), stuck=True
        )
