"""`--workers N`: a parent that holds the ports, and N whole routers that share them."""

import asyncio
import logging
import mmap
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from shoal._child import Child, Link, watch
from shoal._lifetime import run_until_signalled
from shoal.logs import LogSettings
from shoal.security import ClusterSecurity
from shoal.transport import cannot_listen
from shoal_router.server import Ready, serve
from shoal_router.settings import RouterSettings
from shoal_router.stats import ROW_BYTES, Stats

logger = logging.getLogger(__name__)

EXIT_TIMEOUT_S = 4.0  # After the drain.


async def supervise(
    settings: RouterSettings,
    on_ready: Callable[[Ready], None],
    stop: asyncio.Event,
    cluster: ClusterSecurity,
    logs: LogSettings,
) -> int:
    """Like `serve`, and returns an exit status. If a worker dies, the rest drain."""
    with ExitStack() as held:
        port, grpc_port = (_reserve(settings.host, port, held) for port in (settings.port, settings.grpc_port))
        table = held.enter_context(tempfile.TemporaryFile())
        table.truncate(settings.workers * ROW_BYTES)
        common = replace(settings, port=port, grpc_port=grpc_port), cluster, logs, table.fileno()
        workers = [
            held.enter_context(closing(Child(__name__, index, *common, pass_fds=[table.fileno()])))
            for index in range(settings.workers)
        ]
        announcing = asyncio.create_task(_announce(workers, on_ready))
        await watch(workers, until=stop.is_set)
        announcing.cancel()
        for index, worker in enumerate(workers):
            if worker.poll() is not None and not stop.is_set():
                logger.error("Worker %d %s, so the router is stopping", index, worker.describe_exit())
        await asyncio.gather(*(worker.stop(grace_s=settings.drain_timeout + EXIT_TIMEOUT_S) for worker in workers))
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


async def _announce(workers: list[Child], on_ready: Callable[[Ready], None]) -> None:
    with suppress(ChildProcessError):  # `supervise` sees that too.
        answers = [await asyncio.to_thread(worker.receive) for worker in workers]
        on_ready(answers[0])


def main(
    link: Link, index: int, settings: RouterSettings, cluster: ClusterSecurity, logs: LogSettings, table_fd: int
) -> None:
    """One worker. It tells its parent when it is ready, and drains on SIGTERM."""
    stats = Stats(mmap.mmap(table_fd, 0), index)
    run_until_signalled(f"router {index}", logs, lambda stop: serve(settings, link.send, stop, cluster, stats))
