"""Where the leaders of a DP-attention pod agree on each step. Node 0's supervisor serves it."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc

from shoal._grpc_server import make_server
from shoal.transport import bind, join_address
from shoal.v1 import pod_pb2_grpc
from shoal.v1.common_pb2 import StepMetadata
from shoal.v1.pod_pb2 import PodStep
from shoal_shard.server.watchdog import OpenExchange


class PodHub(pod_pb2_grpc.PodServiceServicer):
    """It is on every step's path, so it sets no timers: the launch looks at `open` to keep the deadline."""

    def __init__(self, host: str, shards: int, wake: Callable[[int], None], secret: str | None = None) -> None:
        """`wake` gets the step id when an exchange opens while leaders may be asleep."""
        self._shards = shards
        self._wake = wake
        self._step_id = 0
        self._asleep = True
        self._arrived: dict[int, tuple[StepMetadata, asyncio.Future[PodStep]]] = {}
        self._server = make_server(secret, "cluster token")
        pod_pb2_grpc.add_PodServiceServicer_to_server(self, self._server)
        self.address = join_address(host, bind(self._server, host, 0))

    @property
    def open(self) -> OpenExchange | None:
        if not self._arrived:
            return None
        return OpenExchange(self._step_id, tuple(shard for shard in range(self._shards) if shard not in self._arrived))

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=None)

    async def Exchange(self, _: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:  # type: ignore[override]
        # `read` and `write` spare each step two asynchronous generators.
        while isinstance(metadata := await context.read(), StepMetadata):
            shard = metadata.shard
            if metadata.step_id != self._step_id or shard in self._arrived or not 0 <= shard < self._shards:
                await context.abort(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    f"Shard {shard} sent metadata for step {metadata.step_id}, but the pod takes one message from "
                    f"each of its {self._shards} shards for step {self._step_id}.",
                )
            await context.write(await self._collect(metadata))

    def _collect(self, metadata: StepMetadata) -> asyncio.Future[PodStep]:
        answer: asyncio.Future[PodStep] = asyncio.get_running_loop().create_future()
        self._arrived[metadata.shard] = metadata, answer
        if self._asleep:
            self._asleep = False
            self._wake(self._step_id)
        if len(self._arrived) == self._shards:
            step = PodStep(shards=[self._arrived[shard][0] for shard in range(self._shards)])
            for _, waiting in self._arrived.values():
                if not waiting.cancelled():
                    waiting.set_result(step)
            self._arrived.clear()
            self._step_id += 1
            self._asleep = not any(shard.decodes or shard.chunks for shard in step.shards)
        return answer
