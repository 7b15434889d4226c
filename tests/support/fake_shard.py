"""A ShardService without a model, for tests and benchmarks of the router.

As a process, it prints its address and serves until it is ended:

    python -m tests.support.fake_shard --port 0 --model-folder FOLDER --step-s 0.005
"""

import argparse
import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from shoal.limits import InvalidRequest, check_request
from shoal.transport import SERVER_OPTIONS, bind
from shoal.v1 import common_pb2 as common
from shoal.v1 import shard_pb2 as pb
from shoal.v1.shard_pb2_grpc import ShardServiceServicer, add_ShardServiceServicer_to_server

FIRST_ORDINARY_TOKEN = 20


def token_at(prompt_sum, seed, position, vocab_size):
    """The unscripted output: a function of prompt, seed and position that gives no special token."""
    mixed = (prompt_sum * 31 + seed * 1_000_003 + position + 1) * 0x9E3779B97F4A7C15 >> 32
    return FIRST_ORDINARY_TOKEN + mixed % (vocab_size - FIRST_ORDINARY_TOKEN)


def model_files(folder):
    paths = Path(folder).iterdir()
    return {path.name: path.read_bytes() for path in paths if path.suffix in (".json", ".jinja", ".txt", ".model")}


class _Running:
    def __init__(self, request):
        self.request = request
        self.position = len(request.output_ids)
        self.prompt_sum = sum(request.prompt_ids)
        self.seed = request.sampling.seed
        self.logprobs = request.sampling.logprobs
        self.max_tokens = request.sampling.max_new_tokens
        self.stop_token_ids = set(request.sampling.stop_token_ids)


@dataclass
class FakeShard(ShardServiceServicer):
    """Its fields may be changed while it runs. The token at output position p has the logprob -(p + 1) / 8."""

    files: Mapping[str, bytes] = field(default_factory=lambda: {"config.json": b"{}"})
    name: str = "fake"
    vocab_size: int = 1000
    context_length: int = 4096
    eos_token_ids: Sequence[int] = (2,)
    # The output of every request. One that outlasts it waits, as if the model were slow.
    script: Sequence[int] | None = None
    step_s: float = 0.0
    tokens_per_step: int = 1
    cached_tokens: int = 0
    max_requests: int = 100_000
    state: int = common.SHARD_STATE_SERVING
    # Told of each RouterMessage.
    observer: Callable[[pb.RouterMessage], None] = lambda message: None

    def __post_init__(self):
        self._streams = []
        self._failure = ""

    @property
    def info(self):
        return common.ModelInfo(
            name=self.name,
            vocab_size=self.vocab_size,
            context_length=self.context_length,
            eos_token_ids=self.eos_token_ids,
        )

    @property
    def running_requests(self):
        return sum(map(len, self._streams))

    async def start(self, port=0):
        self._server = grpc.aio.server(options=SERVER_OPTIONS)
        add_ShardServiceServicer_to_server(self, self._server)
        self.port = bind(self._server, "127.0.0.1", port)
        self.address = f"127.0.0.1:{self.port}"
        await self._server.start()
        return self

    async def stop(self):
        await self._server.stop(None)

    def fail(self, failure):
        """Ends every stream as a shard does whose rank has died."""
        self.state, self._failure = common.SHARD_STATE_FAILED, failure

    async def GetStatus(self, request, context):
        return common.ShardStatus(state=self.state, load=self._load(), failure=self._failure)

    async def GetModel(self, request, context):
        await self._require(context, common.SHARD_STATE_SERVING)
        return pb.ShardModel(info=self.info, files=self.files)

    async def Generate(self, request_iterator, context):
        await self._require(context, common.SHARD_STATE_SERVING)
        running, inbox, has_mail = {}, [], asyncio.Event()

        async def read():
            async for message in request_iterator:
                inbox.append(message)
                has_mail.set()

        self._streams.append(running)
        reader = asyncio.create_task(read())
        try:
            await context.write(pb.ShardMessage(load=self._load()))
            while not reader.done():
                await self._require(context, common.SHARD_STATE_SERVING, common.SHARD_STATE_DRAINING)
                has_mail.clear()
                message = pb.ShardMessage()
                while inbox:
                    self._receive(inbox.pop(0), running, message)
                self._step(running, message)
                if message.ByteSize():
                    message.load.CopyFrom(self._load())
                    await asyncio.gather(context.write(message), asyncio.sleep(self.step_s))
                else:
                    # The timer notices a changed state or script.
                    timer = asyncio.get_running_loop().call_later(0.02, has_mail.set)
                    await has_mail.wait()
                    timer.cancel()
        finally:
            reader.cancel()
            self._streams = [stream for stream in self._streams if stream is not running]

    async def _require(self, context, *states):
        if self.state not in states:
            await context.abort(grpc.StatusCode.UNAVAILABLE, self._failure or "the shard is not serving")

    def _load(self):
        return common.ShardLoad(running_requests=self.running_requests)

    def _receive(self, mail, running, message):
        self.observer(mail)
        for request in mail.submit:
            if refusal := self._refusal(request):
                message.finishes.add(id=request.id, error_code=refusal[0].value[0], error_message=refusal[1])
                continue
            running[request.id] = _Running(request)
            message.starts.add(id=request.id, cached_tokens=self.cached_tokens)
            if request.sampling.prompt_logprobs:
                for position, token_id in enumerate(request.prompt_ids[1:]):
                    message.prompt_scores.append(self._score(request, position, token_id))
        for stream_id in mail.cancel:
            running.pop(stream_id, None)

    def _refusal(self, request):
        try:
            check_request(request, self.info)
        except InvalidRequest as error:
            return grpc.StatusCode.INVALID_ARGUMENT, str(error)
        if self.state == common.SHARD_STATE_DRAINING:
            return grpc.StatusCode.UNAVAILABLE, "the shard is draining"
        if self.running_requests >= self.max_requests:
            return grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full"
        return None

    def _step(self, running, message):
        ids, token_ids = [], []
        for stream_id, row in list(running.items()):
            reason = None
            end = min(row.position + self.tokens_per_step, row.max_tokens)
            for position in range(row.position, end if self.script is None else min(end, len(self.script))):
                if self.script is None:
                    token_id = token_at(row.prompt_sum, row.seed, position, self.vocab_size)
                else:
                    token_id = self.script[position]
                row.position += 1
                ids.append(stream_id)
                token_ids.append(token_id)
                if row.logprobs:
                    message.scores.append(self._score(row.request, position, token_id))
                if token_id in row.stop_token_ids:
                    reason = common.FINISH_REASON_STOP
                    break
            if reason or row.position == row.max_tokens:
                message.finishes.add(id=stream_id, reason=reason or common.FINISH_REASON_LENGTH)
                del running[stream_id]
        message.ids.extend(ids)
        message.token_ids.extend(token_ids)

    def _score(self, request, position, token_id):
        logprob, ranks = -(position + 1) / 8, range(request.sampling.top_logprobs)
        return pb.TokenScore(
            id=request.id,
            logprob=logprob,
            top_token_ids=[(token_id + rank) % self.vocab_size for rank in ranks],
            top_logprobs=[logprob - rank for rank in ranks],
        )


async def main():
    parser = argparse.ArgumentParser(description="A shard without a model.")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--model-folder", help="where to take tokenizer files from")
    parser.add_argument("--vocab-size", type=int, default=1000)
    parser.add_argument("--context-length", type=int, default=4096)
    parser.add_argument("--step-s", type=float, default=0.0)
    options = vars(parser.parse_args())
    port, folder = options.pop("port"), options.pop("model_folder")
    shard = await FakeShard(**options, **({"files": model_files(folder)} if folder else {})).start(port)
    print(shard.address, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
