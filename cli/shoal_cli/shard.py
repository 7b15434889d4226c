"""`shoal shard`."""

import asyncio
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from shoal.transport import join_address
from shoal_cli.lifetime import run_until_signalled
from shoal_shard.server.supervisor import Supervisor
from shoal_shard.settings import EngineSettings


@dataclass(frozen=True)
class Listening:
    host: Annotated[str, "The address that the shards listen on; 0.0.0.0 opens them to the network."] = "127.0.0.1"
    grpc_port: Annotated[int, "This node's shard i listens on this port plus i; 0 picks free ones."] = 50061

    def __post_init__(self) -> None:
        if not 0 <= self.grpc_port <= 65535:
            raise ValueError(f"--grpc-port must be between 0 and 65535, got {self.grpc_port}")


SETTINGS = (EngineSettings, Listening)


def run(settings: EngineSettings, listening: Listening) -> int:
    require_torch()

    async def supervise(stop: asyncio.Event) -> int:
        supervisor = Supervisor(settings, listening.host, listening.grpc_port)
        addresses = " ".join(join_address(listening.host, front.port) for front in supervisor.fronts.values())
        print(f"Shard is listening on {addresses}", flush=True)
        failure = await supervisor.run(lambda: print(f"Shard is ready on {addresses}", flush=True), stop)
        return 1 if failure else 0

    return run_until_signalled("supervisor", supervise)


def require_torch() -> None:
    """Only the ranks import it, and they should not be the first to find out."""
    if find_spec("torch") is None:
        raise ModuleNotFoundError(name="torch")
