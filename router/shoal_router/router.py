"""The request path that gRPC and HTTP share. Bad input raises InvalidRequest, and every other failure ShoalError."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import grpc

from shoal import __version__
from shoal.client import ShoalError
from shoal.limits import InvalidRequest, check_token_ids
from shoal.v1 import inference_pb2 as pb
from shoal_router.fleet import Fleet
from shoal_router.generation import Generation
from shoal_router.output import Output
from shoal_router.pacer import Pacer
from shoal_router.request import prepare, tokenize
from shoal_router.text.detokenizer import detokenize

MAX_DETOKENIZE_TOKENS = 2**22


class Router:
    def __init__(self, fleet: Fleet, max_lag_tokens: int) -> None:
        self.fleet = fleet
        self._max_lag_tokens = max_lag_tokens
        self._pacer = Pacer()
        self._generations: set[Generation] = set()
        self._generation_ended = asyncio.Event()
        self._draining = False

    def check_serving(self) -> None:
        if self._draining:
            raise ShoalError(grpc.StatusCode.UNAVAILABLE, "The router is shutting down")
        if not self.fleet.serving:
            raise self.fleet.unavailable()

    @asynccontextmanager
    async def generate(self, request: pb.GenerateRequest) -> AsyncIterator[AsyncGenerator[pb.GenerateResponse, None]]:
        """Gives the stream of responses. Leaving the block, in whatever way, ends the work on the shard."""
        model = self.fleet.model
        output = Output(await prepare(request, model), model.tokenizer)
        self.check_serving()
        generation = Generation(output, lambda: self.fleet.pick(model), self._pacer, self._max_lag_tokens)
        self._generations.add(generation)
        try:
            async with aclosing(generation.responses()) as responses:
                yield responses
        finally:
            self._generations.remove(generation)
            self._generation_ended.set()

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        return pb.TokenizeResponse(token_ids=await tokenize(request, self.fleet.model))

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        model, token_ids = self.fleet.model, request.token_ids
        tokenizer = model.tokenizer_for("Detokenize")
        if len(token_ids) > MAX_DETOKENIZE_TOKENS:
            raise InvalidRequest("token_ids", f"has {len(token_ids)} entries, and the limit is {MAX_DETOKENIZE_TOKENS}")
        await asyncio.to_thread(check_token_ids, "token_ids", token_ids, model.info.vocab_size)
        text = await asyncio.to_thread(detokenize, tokenizer, token_ids, not request.skip_special_tokens)
        return pb.DetokenizeResponse(text=text)

    def model_info(self) -> pb.GetModelInfoResponse:
        model = self.fleet.model
        return pb.GetModelInfoResponse(
            model=model.info,
            has_tokenizer=model.tokenizer is not None,
            has_chat_template=bool(model.tokenizer and model.tokenizer.chat_template),
            default_sampling=model.default_sampling,
        )

    async def status(self) -> pb.GetStatusResponse:
        shards = await asyncio.gather(*(link.status() for link in self.fleet.links))
        return pb.GetStatusResponse(version=__version__, open_streams=len(self._generations), shards=shards)

    async def drain(self, timeout_s: float) -> None:
        """Refuses new generations, waits for the open ones, and fails those that outlast the wait."""
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._generations:
                    self._generation_ended.clear()
                    await self._generation_ended.wait()
        for generation in self._generations:
            generation.on_error(ShoalError(grpc.StatusCode.UNAVAILABLE, "The router shut down before the output ended"))
