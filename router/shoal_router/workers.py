"""`--workers N`: a parent that holds the ports, and N whole routers that share them.

A worker is this module run as a program. It reads its orders from standard input, where secrets are out of sight of
`ps`, and says on standard output when it is ready. The end of its input means that its parent has died.
"""

import asyncio
import gc
import json
import logging
import mmap
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace

import uvloop

from shoal.logs import LogSettings, configure_logging
from shoal.security import ClusterSecurity
from shoal.transport import cannot_listen
from shoal_router.server import Ready, serve
from shoal_router.settings import RouterSettings
from shoal_router.tally import ROW_BYTES, Tally

logger = logging.getLogger(__name__)

EXIT_TIMEOUT_S = 4.0  # After the drain.


async def supervise(
    settings: RouterSettings,
    on_ready: Callable[[Ready], None],
    stop: asyncio.Event,
    others: tuple[ClusterSecurity, LogSettings],
) -> int:
    """Like `serve`, and returns an exit status. If a worker dies, the rest drain."""
    with ExitStack() as held:
        port, grpc_port = (_reserve(settings.host, port, held) for port in (settings.port, settings.grpc_port))
        table = held.enter_context(tempfile.TemporaryFile())
        table.truncate(settings.workers * ROW_BYTES)
        orders = [asdict(each) for each in (replace(settings, port=port, grpc_port=grpc_port), *others)]
        workers = [await _start(index, table.fileno(), orders) for index in range(settings.workers)]
        exits = [asyncio.create_task(worker.wait()) for worker in workers]
        announcing, stopping = asyncio.create_task(_announce(workers, on_ready)), asyncio.create_task(stop.wait())
        await asyncio.wait([*exits, stopping], return_when=asyncio.FIRST_COMPLETED)
        announcing.cancel()
        stopping.cancel()
        for index, worker in enumerate(workers):
            if worker.returncode is not None and not stop.is_set():
                logger.error("Worker %d ended with status %d, so the router is stopping", index, worker.returncode)
        for number, timeout_s in (signal.SIGTERM, settings.drain_timeout + EXIT_TIMEOUT_S), (signal.SIGKILL, None):
            for worker in workers:
                with suppress(ProcessLookupError):
                    worker.send_signal(number)
            await asyncio.wait(exits, timeout=timeout_s)
        return 0 if stop.is_set() else 1


def _reserve(host: str, port: int, held: ExitStack) -> int:
    """Workers share a port by SO_REUSEPORT, which would let them join another server's just as well."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.create_server(address, family=family) as alone:
            address = alone.getsockname()
        # Bound but not listening, it takes no connections, and keeps the port until the workers are up.
        holder = held.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        raise cannot_listen(host, port, error) from None
    return int(address[1])


async def _start(index: int, table_fd: int, orders: object) -> asyncio.subprocess.Process:
    pipe = asyncio.subprocess.PIPE
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, pass_fds=[table_fd]
    )
    assert worker.stdin
    worker.stdin.write(json.dumps([index, table_fd, orders]).encode() + b"\n")
    return worker


async def _announce(workers: list[asyncio.subprocess.Process], on_ready: Callable[[Ready], None]) -> None:
    lines = [await worker.stdout.readline() for worker in workers if worker.stdout]
    if all(lines):
        on_ready(Ready(**json.loads(lines[0])))


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(1)


async def _work() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and decides what it means.
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    index, table_fd, (routing, cluster, logs) = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # Or each full collection would hold the loop while it goes over all that was imported.
    configure_logging(f"router {index}", LogSettings(**logs))
    await serve(
        RouterSettings(**routing | {"shard": tuple(routing["shard"])}),
        lambda ready: print(json.dumps(asdict(ready)), flush=True),
        stop,
        ClusterSecurity(**cluster),
        Tally(mmap.mmap(table_fd, 0), index),
    )


if __name__ == "__main__":
    uvloop.run(_work())
