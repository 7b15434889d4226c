"""One request, from its first submission to its last response.

A generation outlives its stay on a shard. Whenever it is on none and its client wants more, it submits what remains,
output so far included. That is how it starts, and how it resumes after a pause for a client that fell behind.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable

import grpc

from shoal.client import ShoalError
from shoal.v1.common_pb2 import FinishReason
from shoal.v1.inference_pb2 import GenerateResponse
from shoal.v1.shard_pb2 import TokenScore
from shoal_router.link import ShardLink
from shoal_router.output import Output
from shoal_router.pacer import Pacer

FULL_QUEUE_RETRY_S = 0.25


class Generation:
    def __init__(self, output: Output, pick_shard: Callable[[], ShardLink], pacer: Pacer, max_lag_tokens: int) -> None:
        self._output = output
        self._pick_shard = pick_shard
        self._pacer = pacer
        self._max_lag_tokens = max_lag_tokens
        self._place: tuple[ShardLink, int] | None = None  # The shard, and this request's id on its stream.
        self._error: ShoalError | None = None
        self._news = asyncio.Event()

    async def responses(self) -> AsyncGenerator[GenerateResponse, None]:
        """Closing this, or cancelling the task that reads it, cancels the request on its shard."""
        output = self._output
        try:
            while not output.finish_reason:
                if output.unsent_tokens:
                    yield output.take()
                elif self._error:
                    await self._raise_or_wait(self._error)
                elif self._place is None:
                    link = self._pick_shard()
                    self._place = link, link.submit(output.remainder(), self)
                if self._place:
                    # Even with tokens at hand: the pacer decides when they go out.
                    await self._news.wait()
                    self._news.clear()
            yield output.take()
        finally:
            self._leave_shard()

    async def _raise_or_wait(self, error: ShoalError) -> None:
        # A full queue turns new requests away, but must not cut off one that was only paused.
        if error.code is not grpc.StatusCode.RESOURCE_EXHAUSTED or not self._output.token_ids:
            raise error
        self._error = None
        await asyncio.sleep(FULL_QUEUE_RETRY_S)

    def on_start(self, cached_tokens: int) -> None:
        if not self._output.token_ids:  # A resumed request finds its own prompt in the cache.
            self._output.cached_tokens = cached_tokens

    def on_prompt_score(self, score: TokenScore) -> None:
        self._output.add_prompt_score(score)

    def on_score(self, score: TokenScore) -> None:
        self._output.add_score(score)

    def on_token(self, token_id: int) -> None:
        output = self._output
        output.add_token(token_id)
        if output.finish_reason or output.unsent_tokens >= self._max_lag_tokens:
            self._leave_shard()
        elif len(output.token_ids) == 1:
            self._news.set()  # The first token waits for nothing.
        elif output.unsent_tokens == 1:
            self._pacer.wake(self._news)

    def on_finish(self, reason: FinishReason.ValueType) -> None:
        self._output.finish(reason)
        self._leave_shard()

    def on_error(self, error: ShoalError) -> None:
        self._error = error
        self._leave_shard()

    def _leave_shard(self) -> None:
        if self._place:
            link, stream_id = self._place
            link.cancel(stream_id)
        self._place = None
        self._news.set()
