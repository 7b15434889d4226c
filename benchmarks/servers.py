"""Starts scripts, and servers on loopback, and loads those with `shoal bench`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.servers import free_port

SHOAL = (sys.executable, "-m", "shoal_cli")
LAUNCH_TIMEOUT_S = 900


class PartFailed(Exception):
    """One part of a run went wrong; the others still run."""


class Served(NamedTuple):
    address: str  # for gRPC
    url: str
    launch_s: float


@contextmanager
def running(name: str, command: Sequence[str], http_port: int, log: Path) -> Iterator[float]:
    """Yields the seconds from the command's launch until it is healthy."""
    started_s = time.monotonic()
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as server:
        try:
            while not _is_healthy(http_port):
                if server.poll() is not None:
                    raise PartFailed(f"`{name}` exited with status {server.returncode}")
                if time.monotonic() - started_s > LAUNCH_TIMEOUT_S:
                    raise PartFailed(f"`{name}` was not serving after {LAUNCH_TIMEOUT_S} s")
                time.sleep(0.05)
            yield time.monotonic() - started_s
        except PartFailed:
            print(f"The end of {log}:", *log.read_text(errors="replace").splitlines()[-60:], sep="\n")
            raise
        else:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
        finally:
            server.kill()  # Its ranks follow.


@contextmanager
def serving(flags: Sequence[str], log: Path) -> Iterator[Served]:
    http_port, grpc_port = free_port(), free_port()
    command = [*SHOAL, "serve", *flags, "--port", str(http_port), "--grpc-port", str(grpc_port)]
    with running("shoal serve", command, http_port, log) as launch_s:
        yield Served(f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{http_port}", launch_s)


def run_script(command: Sequence[str], without: str = "") -> tuple[int, list[str]]:
    """The exit status and the lines of `python -m COMMAND`, which are shown too. The variable `without` is unset."""
    environment, lines = {name: value for name, value in os.environ.items() if name != without}, []
    with subprocess.Popen(
        [sys.executable, "-m", *command], stdout=subprocess.PIPE, text=True, env=environment, process_group=0
    ) as script:
        # What a crashed script has started would otherwise keep both the card and this pipe.
        threading.Thread(target=_end_group, args=(script,), daemon=True).start()
        try:
            for line in script.stdout or ():
                print(line, end="", flush=True)
                lines.append(line)
            return script.wait(), lines
        finally:
            script.kill()
            _end_group(script)


def _end_group(leader: subprocess.Popen[str]) -> None:
    leader.wait()
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)


def bench(target: str, **options: object) -> dict[str, Any]:
    """The result of one workload, as `shoal bench --output` writes it."""
    flags = [target, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    with tempfile.NamedTemporaryFile() as output:
        if status := subprocess.call([*SHOAL, "bench", *flags, f"--output={output.name}"]):
            raise PartFailed(f"`shoal bench {' '.join(flags)}` exited with status {status}")
        (result,) = json.loads(Path(output.name).read_text())["results"]
    return result


def _is_healthy(http_port: int) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(f"http://127.0.0.1:{http_port}/health", timeout=1):
            return True
    except OSError:
        return False
