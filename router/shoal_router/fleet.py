"""The shards behind a router: which model they serve, and which of them gets the next request."""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace

import grpc

from shoal.client import ShoalError
from shoal.v1.shard_pb2 import ShardModel
from shoal_router.link import ShardLink
from shoal_router.model import ServedModel, fingerprint
from shoal_router.text.loader import TokenizerLoader

logger = logging.getLogger(__name__)


class Fleet:
    def __init__(self, addresses: Iterable[str]) -> None:
        self.changed = asyncio.Event()  # Set when `serving` may have changed.
        self.links = [ShardLink(address, self._admit, self.changed.set) for address in dict.fromkeys(addresses)]
        self._model: ServedModel | None = None
        self._loader = TokenizerLoader()
        self._admitting = asyncio.Lock()
        self._turned_away: set[str] = set()

    @property
    def serving(self) -> bool:
        return any(link.problem is None for link in self.links)

    @property
    def model(self) -> ServedModel:
        """It stays known while the shards are away."""
        if self._model is None:
            raise self.unavailable()
        return self._model

    async def run(self) -> None:
        try:
            await self._loader.warm_up()
            async with asyncio.TaskGroup() as tasks:
                for link in self.links:
                    tasks.create_task(link.run())
        finally:
            await self._loader.close()

    def pick(self, model: ServedModel) -> ShardLink:
        """The least loaded shard that serves the model which a request was prepared for."""
        usable = [
            link
            for link in self.links
            if link.problem is None and link.model and link.model.fingerprint == model.fingerprint
        ]
        if not usable:
            raise self.unavailable()
        return min(usable, key=lambda link: link.load)

    def unavailable(self) -> ShoalError:
        reasons = "; ".join(f"{link.address}: {link.problem or 'its model has changed'}" for link in self.links)
        return ShoalError(grpc.StatusCode.UNAVAILABLE, f"No shard is serving. {reasons}")

    async def _admit(self, offer: ShardModel) -> ServedModel:
        """The first shard to arrive decides the model, for as long as any shard serves it."""
        async with self._admitting:
            offered = await asyncio.to_thread(fingerprint, offer)
            in_use = any(link.model for link in self.links)
            if self._model and self._model.fingerprint == offered:
                if not in_use:  # It may have been restarted with other limits.
                    self._model = replace(self._model, info=offer.info)
            elif self._model and in_use:
                problem = f"its model {offer.info.name} differs in name or files from {self._model.info.name}"
                if offered not in self._turned_away:
                    self._turned_away.add(offered)
                    logger.warning("A shard is left out: %s", problem)
                raise ShoalError(grpc.StatusCode.FAILED_PRECONDITION, problem)
            else:
                self._model = await ServedModel.load(offer, self._loader)
            return self._model
