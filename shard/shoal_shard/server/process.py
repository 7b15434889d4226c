"""One rank's process, as its supervisor holds it."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from shoal._child import Child, watch
from shoal.logs import LogSettings
from shoal.v1.common_pb2 import Phase, RankStatus
from shoal.v1.launch_pb2 import Death, RankCommand, RankEvent, RankReport
from shoal_shard.host.link import frame, read_event
from shoal_shard.preflight.nccl_log import NcclLog

log = logging.getLogger(__name__)

_NATIVE_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class RankProcess:
    def __init__(
        self, rank: int, inherited_fds: list[int], env: dict[str, str], logs: LogSettings | None = None
    ) -> None:
        self._crash_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self.nccl_log = NcclLog()
        self._oom_kills = _oom_kills()
        env = env | self.nccl_log.variables
        crash_fd = self._crash_file.fileno()
        fds = crash_fd, self.nccl_log.fd, *inherited_fds
        self.child = Child("shoal_shard.rank.main", rank, logs, crash_fd, title=f"rank {rank}", pass_fds=fds, env=env)
        status = RankStatus(rank=rank, host=socket.gethostname(), pid=self.child.process.pid)
        status.phases.append(Phase(name="starting"))
        self.report = RankReport(status=status)

    async def connect(self) -> None:
        """The event loop gets a descriptor of its own to close."""
        self._reader, self._writer = await asyncio.open_connection(sock=self.child.socket.dup())

    def send(self, command: RankCommand) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(command))

    async def listen(self, on_event: Callable[[RankEvent], None]) -> None:
        """Passes on what the rank says. The last report always says how it ended."""
        while event := await read_event(self._reader):
            if event.HasField("report"):
                self.report = event.report
            on_event(event)
        if not self.report.finished and not self.report.HasField("death"):
            await watch([self.child])
            self.report.death.CopyFrom(Death(what=self.child.describe_exit(), advice=self._advice()))
            self.report.stack, self.report.waiting = self._dumped_stack() or self.report.stack, False
            on_event(RankEvent(report=self.report))

    def look(self) -> bool:
        """Checks what a rank cannot say itself, and returns whether that has changed its report."""
        for warning in self.nccl_log.new_warnings():
            log.warning("NCCL warns on rank %d: %s", self.report.status.rank, warning)
        if self.child.process.poll() is not None:
            self.child.kill()  # A process that it forked would hold its link open.
        elif not self.report.stopped:
            with contextlib.suppress(psutil.Error):
                self.report.stopped = psutil.Process(self.child.process.pid).status() in _STOPPED
            return self.report.stopped
        return False

    async def current_stack(self) -> str:
        """Works even while native code holds the GIL, when the rank's own reports have stopped."""
        self.child.process.send_signal(signal.SIGUSR1)
        await asyncio.sleep(0.2)
        return self._dumped_stack()

    async def close(self) -> None:
        await self.child.stop()
        self._writer.close()
        self._crash_file.close()
        self.nccl_log.close()

    def _dumped_stack(self) -> str:
        dump = os.pread(self._crash_file.fileno(), 2**16, 0).decode(errors="replace")
        # A crash in a thread that Python did not start leaves a heading with no frames.
        return dump.partition("\nExtension modules:")[0].strip() if 'File "' in dump else ""

    def _advice(self) -> str:
        returncode = self.child.poll() or 0
        if -returncode in _NATIVE_CRASHES:
            return (
                "This is a crash in native code. --plain-kernels selects the plain PyTorch kernels in place of Triton "
                "and FlashInfer, and `shoal doctor` checks the interpreter and the driver."
            )
        if returncode == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            return (
                "The kernel's out-of-memory killer has been active. Give the machine or container more memory, or "
                "lower --max-total-tokens."
            )
        if returncode < 0:
            return "Something outside Shoal sent the signal. `dmesg` shows whether it was the out-of-memory killer."
        return "Its own output above may say why."


def _oom_kills() -> int:
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
