"""A Python process that cannot outlive this one, and neither can anything that it starts."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_POLL_S = 0.02


class Child:
    def __init__(
        self, module: str, arguments: Sequence[str], pass_fds: Sequence[int] = (), env: Mapping[str, str] | None = None
    ) -> None:
        """`env` is added to this process's environment."""
        # The guard leads the child's process group and reads a pipe that only this process holds. However this
        # process ends, the pipe closes and the guard kills the group: a stopped child and its compilers too.
        # Being a group of its own also keeps the terminal's Ctrl-C from the child.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        # -P keeps the working directory off the import path.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=pass_fds,
            env={**os.environ, **(env or {})},
            process_group=self._guard.pid,
        )

    def kill(self) -> None:
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)

    def reap(self, timeout_s: float) -> None:
        """Kills what is left, and waits for it. A process stuck in a driver may outlast the wait."""
        self.kill()
        self._guard.communicate()
        self.wait(timeout_s)

    def wait(self, timeout_s: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)

    async def returncode(self) -> int:
        """Waits until the process has begun to exit. Giving back its memory and its GPU can take seconds more."""
        while (returncode := self.process.poll()) is None:
            with contextlib.suppress(OSError, ValueError):
                # The last field is the wait status, which Linux sets before it tears the process down.
                fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
                if fields[0] not in "Tt" and (status := int(fields[-1])):  # A stopped process keeps its signal there.
                    return os.waitstatus_to_exitcode(status)
            await asyncio.sleep(_POLL_S)
        return returncode


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"
