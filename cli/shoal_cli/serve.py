"""`shoal serve`: a supervisor in this process, and on node 0 a router in a process of its own."""

import asyncio
import dataclasses
import logging

from shoal.transport import join_address
from shoal_cli.lifetime import run_until_signalled
from shoal_cli.shard import require_torch
from shoal_router.settings import RouterSettings
from shoal_shard.server.child import Child, describe_exit
from shoal_shard.server.network import internal_host
from shoal_shard.server.supervisor import Supervisor
from shoal_shard.settings import EngineSettings

log = logging.getLogger(__name__)

SETTINGS = (EngineSettings, RouterSettings)
FIXED = {"shard": ("127.0.0.1:1",)}  # Replaced once the shards have their ports.


def run(settings: EngineSettings, routing: RouterSettings) -> int:
    require_torch()
    return run_until_signalled("supervisor", lambda stop: _serve(settings, routing, stop))


async def _serve(settings: EngineSettings, routing: RouterSettings, stop: asyncio.Event) -> int:
    host = internal_host(settings)
    supervisor = Supervisor(settings, host, 0)
    shards = tuple(join_address(host, front.port) for front in supervisor.fronts.values())
    router = Child("shoal_cli", ["router", *_arguments(dataclasses.replace(routing, shard=shards))])
    stop_shards = asyncio.Event()
    supervising = asyncio.create_task(supervisor.run(lambda: None, stop_shards))
    try:
        while not (stop.is_set() or supervising.done() or router.process.poll() is not None):
            await asyncio.sleep(0.05)
        lost_router = router.process.returncode is not None
        if lost_router:
            log.error("The router %s.", describe_exit(router.process.returncode))
        # The router drains first, because it may yet have to send its open requests to a shard again.
        router.process.terminate()
        await asyncio.to_thread(router.wait, routing.drain_timeout + 5)
        stop_shards.set()
        return 1 if await supervising or lost_router else 0
    finally:
        router.reap(1)


def _arguments(settings: RouterSettings) -> list[str]:
    arguments = []
    for name, value in dataclasses.asdict(settings).items():
        values = value if isinstance(value, tuple) else () if value is None or value is False else (value,)
        arguments += [f"--{name}" if each is True else f"--{name}={each}" for each in values]
    return arguments
