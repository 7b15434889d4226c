"""A Python process that cannot outlive this one, and neither can anything that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence


class Child:
    def __init__(self, module: str, arguments: Sequence[str], pass_fds: Sequence[int] = ()) -> None:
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


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"
