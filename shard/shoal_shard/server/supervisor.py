"""A node's supervisor: the endpoints of its shards, and the launch behind them."""

import asyncio
from collections.abc import Callable

from shoal_shard.server.front import Front
from shoal_shard.server.launch import Launch
from shoal_shard.settings import EngineSettings


class Supervisor:
    def __init__(self, settings: EngineSettings, host: str, first_port: int) -> None:
        """Binds the endpoints, so that a taken port is an OSError before anything starts. Port 0 picks free ones."""
        self._settings = settings
        self.fronts = {0: Front(host, first_port)}

    async def run(self, on_serving: Callable[[], None], stop: asyncio.Event) -> str | None:
        """Serves until `stop` is set and the shards have drained. If they fail instead, logs why and returns it."""
        for front in self.fronts.values():
            await front.start()
        try:
            return await Launch(self._settings, self.fronts).run(on_serving, stop)
        finally:
            await asyncio.gather(*(front.stop() for front in self.fronts.values()))
