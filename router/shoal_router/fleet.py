"""The shards behind a router: which model they serve, and which of them gets the next request."""

import asyncio
import itertools
import logging
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace

import grpc

from shoal.client import ShoalError
from shoal.limits import InvalidRequest
from shoal.security import ClusterSecurity
from shoal.v1.common_pb2 import ShardStatus
from shoal.v1.shard_pb2 import ShardModel, ShardRequest
from shoal_router.discovery import Discovery, Target
from shoal_router.link import ShardLink
from shoal_router.model import ServedModel, fingerprint
from shoal_router.policy import choose
from shoal_router.settings import RouterSettings
from shoal_router.text.loader import TokenizerLoader

logger = logging.getLogger(__name__)

RESOLVE_INTERVAL_S = 2.0


class Fleet:
    def __init__(self, settings: RouterSettings, security: ClusterSecurity) -> None:
        self.changed = asyncio.Event()  # Set when `serving` may have changed.
        self.links: dict[str, ShardLink] = {}  # By address.
        self.waiting: set[asyncio.Event] = set()  # Those of generations without a shard. Set like `changed`.
        self.is_awaited = True  # Whether a stream without a shard should wait for one to return.
        self._settings, self._security = settings, security
        self._discovery = Discovery(settings.shard)
        self._targets: dict[str, Target] = {}
        self._rediscover = asyncio.Event()
        self._model: ServedModel | None = None
        self._loader = TokenizerLoader()
        self._chat_template = settings.read_chat_template()
        self._admitting = asyncio.Lock()
        self._turns = itertools.count()

    @property
    def serving(self) -> bool:
        return any(link.problem is None for link in self.links.values())

    @property
    def model(self) -> ServedModel:
        """It stays known while the shards are away."""
        if self._model is None:
            raise self.unavailable()
        return self._model

    @property
    def left_out(self) -> dict[str, str]:
        """Why, for each address that takes no requests."""
        return {at: link.problem for at, link in self.links.items() if link.problem} | self._discovery.unresolved

    async def run(self) -> None:
        try:
            self._loader.warm_up()
            async with asyncio.TaskGroup() as group:
                tasks: dict[str, asyncio.Task[None]] = {}
                while True:
                    self._rediscover.clear()
                    self._targets = await self._discovery.targets()
                    self._follow_targets(group, tasks)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(RESOLVE_INTERVAL_S):
                            await self._rediscover.wait()
        finally:
            await self._loader.close()

    def pick(
        self, model: ServedModel, request: ShardRequest, blocks: Sequence[int], refused: Container[ShardLink]
    ) -> ShardLink | None:
        """A shard for a request that was prepared for `model`."""
        usable = [link for link in self.links.values() if link.can_take(model, request) and link not in refused]
        if len(usable) < 2:
            return usable[0] if usable else None
        if self._settings.routing_policy == "round-robin":
            return usable[next(self._turns) % len(usable)]
        return usable[choose([link.candidate() for link in usable], blocks)]

    def check_salts_are_kept_apart(self) -> None:
        if self.serving and not any(link.keeps_salts_apart for link in self.links.values() if link.problem is None):
            raise InvalidRequest("cache_salt", "cannot be used: every shard is of a version that would ignore it")

    def stop_waiting(self) -> None:
        self.is_awaited = False
        self._notify()

    async def statuses(self) -> list[ShardStatus]:
        # A link that is closed meanwhile cancels its call.
        answers = await asyncio.gather(*(link.status() for link in self.links.values()), return_exceptions=True)
        unresolved = [ShardStatus(address=name, failure=why) for name, why in self._discovery.unresolved.items()]
        return [answer for answer in answers if isinstance(answer, ShardStatus)] + unresolved

    def unavailable(self) -> ShoalError:
        problems = dict.fromkeys(self.links or self._settings.shard, "it cannot take this request") | self.left_out
        reasons = "; ".join(f"{address}: {problem}" for address, problem in problems.items())
        return ShoalError(grpc.StatusCode.UNAVAILABLE, f"No shard is serving. {reasons}")

    def _follow_targets(self, group: asyncio.TaskGroup, tasks: dict[str, asyncio.Task[None]]) -> None:
        for address, target in self._targets.items():
            if address not in self.links:
                link = self.links[address] = ShardLink(
                    address, target.host_name, self._security, self._settings.shard_timeout, self._admit, self._notify
                )
                tasks[address] = group.create_task(link.run())
        for address, link in list(self.links.items()):
            link.set_listed(address in self._targets)
            if address not in self._targets and not link.requests.count:
                del self.links[address]
                tasks.pop(address).cancel()

    def _notify(self) -> None:
        for event in self.changed, *self.waiting:
            event.set()

    async def _admit(self, link: ShardLink, offer: ShardModel) -> ServedModel:
        """The first shard to arrive decides the model, for as long as a shard serves it or a stream waits for it."""
        async with self._admitting:
            offered = await asyncio.to_thread(fingerprint, offer)
            admitted = [other for other in self.links.values() if other.model]
            if self._model and self._model.fingerprint == offered:
                # New requests must fit every shard, and one may have been restarted with other limits.
                shortest = min((each.info for each in (link, *admitted)), key=lambda info: info.context_length)
                self._model = replace(self._model, info=shortest)
            elif self._model and (admitted or self.waiting):
                problem = f"its model {offer.info.name} differs in name or files from {self._model.info.name}"
                raise ShoalError(grpc.StatusCode.FAILED_PRECONDITION, problem)
            else:
                self._model = await ServedModel.load(offer, self._loader, self._settings, self._chat_template)
            if self._is_given(link):
                self._discovery.note_pod(link.address, offer.pod_addresses, offer.pod_index)
                self._rediscover.set()
            for other in admitted:
                if other.name == link.name and self._is_given(other):
                    raise ShoalError(grpc.StatusCode.FAILED_PRECONDITION, f"it is the same shard as {other.address}")
            _warn_of_another_dtype(link, admitted)
            return self._model

    def _is_given(self, link: ShardLink) -> bool:
        return link.address in self._targets and self._targets[link.address].is_given


def _warn_of_another_dtype(link: ShardLink, admitted: Sequence[ShardLink]) -> None:
    """It is let in all the same: changing a fleet's dtype, one shard at a time, must not need an outage."""
    if other := next((other for other in admitted if other.info.dtype != link.info.dtype), None):
        logger.warning(
            "Shard %s computes in %s and shard %s in %s, so a request's tokens depend on which it gets. "
            "Give every shard the same --dtype",
            *(link.address, link.info.dtype, other.address, other.info.dtype),
        )
