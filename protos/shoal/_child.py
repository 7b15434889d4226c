"""The one way in which Shoal starts, talks to, watches and ends a Python process.

`Child("a.module", 1, 2)` calls `a.module.main(link, 1, 2)` in a new interpreter, and what that returns is its exit
status. The child cannot outlive its parent, and neither can anything that it starts. Arguments and messages are
pickled, over a pipe and a socket pair that only the two of them hold, so no secret shows in `ps`.
"""

import asyncio
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

# The guard leads the child's process group and reads a pipe that only the parent holds. However the parent ends, the
# pipe closes and the guard kills the group: a stopped child and its compilers too.
# Being a group of its own also keeps the terminal's Ctrl-C from the child.
_GUARD = "/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"
_POLL_S = 0.05
_EXIT_TIMEOUT_S = 10  # A process stuck in a driver may outlast it.


class Link:
    """One end of the socket pair. Pickle streams through it, and so frees the GIL often within a large message."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._reader = connection.makefile("rb")

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # The next `receive` reports it.
            pickle.dump(message, SimpleNamespace(write=self.socket.sendall), pickle.HIGHEST_PROTOCOL)

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            self._lost()

    def _lost(self) -> NoReturn:
        os._exit(1)  # The parent has gone, so there is nobody left to tell.


class Child(Link):
    """The parent's end. Once the child has gone, `receive` raises a ChildProcessError that says how."""

    def __init__(
        self,
        module: str,
        *arguments: object,
        title: str = "",
        pass_fds: Sequence[int] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`title` tells it from its siblings in `ps`. `env` is added to this process's environment."""
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as unless_started:
            unless_started.enter_context(ours)
            self._guard = unless_started.enter_context(subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, module, title],  # -P keeps the working directory off the path.
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno(), *pass_fds],
                env={**os.environ, **(env or {})},
                process_group=self._guard.pid,
            )
            assert self.process.stdin
            with suppress(BrokenPipeError), self.process.stdin:
                pickle.dump((theirs.fileno(), arguments), self.process.stdin)
            unless_started.pop_all()
        super().__init__(ours)

    def poll(self) -> int | None:
        """Its exit status, once it has begun to exit. Giving back its memory and its GPU can take seconds more."""
        if self.process.poll() is None:
            with suppress(OSError, ValueError):
                # The last field is the wait status, which Linux sets before it tears the process down.
                fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
                if fields[0] not in "Tt" and (status := int(fields[-1])):  # A stopped process keeps its signal there.
                    return os.waitstatus_to_exitcode(status)
        return self.process.returncode

    def describe_exit(self) -> str:
        """Completes a sentence such as "Rank 1 ..."."""
        if (status := self.poll()) is None:
            return "stopped answering"
        if status >= 0:
            return f"exited with status {status}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"

    def kill(self) -> None:
        """Kills it and all that it started, which also frees a thread that is in `send` or `receive`."""
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)

    def close(self) -> None:
        """Kills it, and waits until it has gone."""
        self.kill()
        with self._guard, self.socket, closing(self._reader):
            self._wait()

    async def stop(self, grace_s: float = 0) -> None:
        """`close` for an event loop. With `grace_s`, the child first gets SIGTERM and that long to end by itself."""
        deadline = time.monotonic() + grace_s
        if grace_s:
            self.process.terminate()
            await watch([self], until=lambda: time.monotonic() > deadline)
        self.kill()  # At once, however long a thread takes to come free.
        await asyncio.to_thread(self.close)

    def _wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_TIMEOUT_S)

    def _lost(self) -> NoReturn:
        self._wait()
        raise ChildProcessError(self.describe_exit()) from None


async def watch(children: Collection[Child], until: Callable[[], bool] = lambda: False) -> None:
    """Returns when one of them has begun to exit, or sooner if `until` comes true."""
    while not until() and all(child.poll() is None for child in children):
        await asyncio.sleep(_POLL_S)


def _run(module: str) -> None:
    status = 1
    try:
        link_fd, arguments = pickle.loads(sys.stdin.buffer.read())
        os.set_inheritable(link_fd, False)
        link = Link(socket.socket(fileno=link_fd))
        status = importlib.import_module(module).main(link, *arguments) or 0
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(status)  # The interpreter's own shutdown can hang, as on a torch process group whose peer has gone.


if __name__ == "__main__":
    _run(sys.argv[1])
