"""A router's connection to one shard: a single stream that carries all of its requests, reopened for ever."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import grpc

from shoal.client import ShoalError
from shoal.transport import CHANNEL_OPTIONS
from shoal.v1 import shard_pb2 as pb
from shoal.v1.common_pb2 import SHARD_STATE_DRAINING, FinishReason, ShardLoad, ShardStatus
from shoal.v1.shard_pb2_grpc import ShardServiceStub
from shoal_router.model import ServedModel

logger = logging.getLogger(__name__)

RETRY_S = 0.2
STATUS_INTERVAL_S = 0.5
STATUS_TIMEOUT_S = 2.0
HANDSHAKE_TIMEOUT_S = 60.0
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Receiver(Protocol):
    """Gets what a shard says about one request. Nothing follows `on_finish`, `on_error` or a cancel."""

    def on_start(self, cached_tokens: int) -> None: ...
    def on_prompt_score(self, score: pb.TokenScore) -> None: ...
    def on_score(self, score: pb.TokenScore) -> None: ...
    def on_token(self, token_id: int) -> None: ...
    def on_finish(self, reason: FinishReason.ValueType) -> None: ...
    def on_error(self, error: ShoalError) -> None: ...


class ShardLink:
    def __init__(
        self, address: str, admit: Callable[[pb.ShardModel], Awaitable[ServedModel]], on_change: Callable[[], None]
    ) -> None:
        """`admit` judges the shard's model, and raises ShoalError to turn it away. `on_change` follows `problem`."""
        self.address = address
        self.model: ServedModel | None = None  # Set while the shard is admitted.
        self.problem: str | None = "it has not answered yet"  # None while it takes requests.
        self._admit = admit
        self._on_change = on_change
        self._channel = grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)
        self._stub = ShardServiceStub(self._channel)
        self._ids = itertools.count(1)
        self._receivers: dict[int, Receiver] = {}
        self._requests_of_others = 0
        self._outbox = pb.RouterMessage()
        self._has_mail = asyncio.Event()
        self._cancelled: set[int] = set()

    @property
    def load(self) -> int:
        """Requests on the shard: this router's as of now, and other routers' as of the last report."""
        return len(self._receivers) + self._requests_of_others

    def submit(self, request: pb.ShardRequest, receiver: Receiver) -> int:
        """Returns the id to cancel it by."""
        request.id = next(self._ids)
        self._receivers[request.id] = receiver
        self._outbox.submit.append(request)
        self._has_mail.set()
        return request.id

    def cancel(self, stream_id: int) -> None:
        """Does nothing if the request has already ended."""
        if self._receivers.pop(stream_id, None):
            self._cancelled.add(stream_id)
            self._has_mail.set()

    async def status(self) -> ShardStatus:
        try:
            status = await self._stub.GetStatus(pb.GetShardStatusRequest(), timeout=STATUS_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            status = ShardStatus(failure=error.details() or error.code().name)
        status.address = self.address
        return status

    async def run(self) -> None:
        """Keeps the link up until it is cancelled."""
        try:
            while True:
                try:
                    await self._connect_and_read()
                    self._drop("it closed the stream")
                except grpc.aio.AioRpcError as error:
                    self._drop(error.details() or error.code().name)
                except ShoalError as error:
                    self._drop(error.message)
                except Exception as error:
                    # Whatever one shard sends, the router and its other shards carry on.
                    logger.exception("The link to shard %s failed", self.address)
                    self._drop(f"the router could not handle its answer: {error!r}")
                await asyncio.sleep(RETRY_S)
        finally:
            await self._channel.close()

    async def _connect_and_read(self) -> None:
        # The stream is opened first: if the shard is replaced while its model is being read, the stream says so.
        call = self._stub.Generate()
        chores: list[asyncio.Task[None]] = []
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                message = await call.read()
                offer = await self._stub.GetModel(pb.GetModelRequest())
            self.model = await self._admit(offer)
            chores = [asyncio.create_task(self._write(call)), asyncio.create_task(self._watch_status())]
            self._set_problem(None)
            while isinstance(message, pb.ShardMessage):
                self._deliver(message)
                message = await call.read()
        except TimeoutError:
            raise ShoalError(grpc.StatusCode.UNAVAILABLE, f"no answer in {HANDSHAKE_TIMEOUT_S:.0f} s") from None
        finally:
            call.cancel()
            for chore in chores:
                chore.cancel()

    async def _write(self, call: "grpc.aio.StreamStreamCall[pb.RouterMessage, pb.ShardMessage]") -> None:
        # The reader meets the same failure, with the shard's reason for it.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._has_mail.wait()
                self._has_mail.clear()
                message, self._outbox = self._outbox, pb.RouterMessage()
                message.cancel.extend(self._cancelled)
                self._cancelled.clear()
                if message.submit or message.cancel:
                    await call.write(message)

    async def _watch_status(self) -> None:
        # A stream that carries none of this router's requests says nothing of draining, or of other routers' load.
        while True:
            await asyncio.sleep(STATUS_INTERVAL_S)
            status = await self.status()
            self._note_load(status.load)
            if status.state == SHARD_STATE_DRAINING:
                self._set_problem("it is draining")

    def _deliver(self, message: pb.ShardMessage) -> None:
        # An id without a receiver was cancelled while this message was under way.
        find = self._receivers.get
        for start in message.starts:
            if receiver := find(start.id):
                receiver.on_start(start.cached_tokens)
        for score in message.prompt_scores:
            if receiver := find(score.id):
                receiver.on_prompt_score(score)
        for score in message.scores:
            if receiver := find(score.id):
                receiver.on_score(score)
        for stream_id, token_id in zip(message.ids, message.token_ids, strict=True):
            if receiver := find(stream_id):
                receiver.on_token(token_id)
        for finish in message.finishes:
            self._cancelled.discard(finish.id)
            if receiver := self._receivers.pop(finish.id, None):
                if finish.reason:
                    receiver.on_finish(finish.reason)
                else:
                    code = _CODES.get(finish.error_code) if finish.error_code else None
                    receiver.on_error(ShoalError(code or grpc.StatusCode.INTERNAL, finish.error_message))
        self._note_load(message.load)

    def _note_load(self, load: ShardLoad) -> None:
        self._requests_of_others = max(0, load.running_requests + load.queued_requests - len(self._receivers))

    def _drop(self, problem: str) -> None:
        receivers, self._receivers = self._receivers, {}
        self._outbox.Clear()
        self._cancelled.clear()
        self.model = None
        self._set_problem(problem)
        for receiver in receivers.values():
            receiver.on_error(ShoalError(grpc.StatusCode.UNAVAILABLE, f"Shard {self.address} was lost: {problem}"))

    def _set_problem(self, problem: str | None) -> None:
        before, self.problem = self.problem, problem
        if problem == before:
            return
        if problem is None:
            logger.info("Shard %s is serving", self.address)
        else:
            # Waiting for a shard to start is ordinary, and its reasons change from one attempt to the next.
            level = logging.WARNING if before is None else logging.DEBUG
            logger.log(level, "Shard %s is not serving: %s", self.address, problem)
        self._on_change()
