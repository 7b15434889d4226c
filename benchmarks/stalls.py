"""Measures how long one request can hold a router's event loop, and so every other stream.

    python -m benchmarks.stalls [--only WORD] [--runs 3] [--model-folder FOLDER]

A router has a process of its own, in front of a shard without a model. A task on its loop asks to wake every
millisecond. While a request is served, the longest gap between two wakings is taken by three clocks:

    loop  the CPU time of the loop's thread
    held  the CPU time of the whole process, or the wall time if that is less. It adds the threads that may have held
          the GIL, and leaves out most of what other programs took
    wall  the wall time

Each figure is the median of the runs. The exit status is 1 if `held` is over 50 ms for any request.
"""

import argparse
import asyncio
import gc
import http.client
import json
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import grpc
import uvloop

from benchmarks.router import spawn
from benchmarks.table import print_header, print_row
from shoal.logs import LogSettings, configure_logging
from shoal.security import ClusterSecurity
from shoal.transport import open_channel
from shoal.v1 import inference_pb2 as pb
from shoal.v1.shard_pb2 import ShardMessage
from shoal_router.server import serve
from shoal_router.settings import RouterSettings
from shoal_router.stats import Stats
from tests.router import checkpoints, dialects
from tests.support.fake_shard import FakeShard, model_files

TARGET_MS = 50
CONTEXT_TOKENS = 2**17
PREFILL_TOKENS = 8192
KIB, MIB = 2**10, 2**20
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@dataclass(frozen=True)
class Case:
    name: str
    target: str  # An HTTP path, or a gRPC method.
    make: Callable[[], Any]  # Its body or message.


def cases() -> Iterator[Case]:
    def lists(size_bytes: int) -> list[Any]:
        return [[[[[[[[[]]]]]]]]] * (size_bytes // 17)

    def ids(count: int) -> list[int]:
        return [20 + at % 100 for at in range(count)]

    def chat(**fields: Any) -> dict[str, Any]:
        return {"messages": dialects.HELLO, "max_tokens": 1} | fields

    def with_tool(size_bytes: int) -> dict[str, Any]:
        return chat(tools=[{"function": {"name": "f", "parameters": {"default": lists(size_bytes)}}}])

    def generate(sampling: dict[str, Any] | None = None, **fields: Any) -> pb.GenerateRequest:
        return pb.GenerateRequest(sampling={"max_new_tokens": 1} | (sampling or {}), **fields)

    full, turns = CONTEXT_TOKENS - 1, [{"role": "user", "content": "Hello world"}] * 8192
    scored, once = {"echo": True, "logprobs": 20, "max_tokens": 1}, {"max_tokens": 1}
    top = {"prompt_logprobs": True, "top_logprobs": 20}
    long_output = {"max_tokens": 8192, "logprobs": True, "top_logprobs": 20}
    stops = [f"{at} " + "a" * 1000 for at in range(64)]
    yield from (
        Case("a short chat", CHAT, chat),
        Case("8 MiB of nested lists in an unknown field", CHAT, lambda: chat(unknown=lists(8 * MIB))),
        Case("31 MiB of them in a tool", CHAT, lambda: with_tool(31 * MIB)),
        Case("63 KiB of them in a tool", CHAT, lambda: with_tool(63 * KIB)),
        Case("a million biases", CHAT, lambda: chat(logit_bias=dict.fromkeys(range(10**6), 1))),
        Case("31 MiB of text", COMPLETIONS, lambda: {"prompt": "a" * 31 * MIB}),
        Case("33 MiB of text", COMPLETIONS, lambda: {"prompt": "a" * 33 * MIB}),
        Case("8,192 messages", CHAT, lambda: chat(messages=turns)),
        Case("1,500 messages", CHAT, lambda: chat(messages=turns[:1500])),
        Case("a regex that is slow to compile", CHAT, lambda: chat(regex="(a{1000}){1000}(\\w{99}){99}")),
        Case("a full context, n 128", COMPLETIONS, lambda: once | {"prompt": ids(full), "n": 128}),
        Case("1,024 prompts, 20 logprobs", COMPLETIONS, lambda: scored | {"prompt": ["a"] * 1024, "max_tokens": 8}),
        Case("n 128, 64 stop strings", CHAT, lambda: chat(n=128, stop=stops, max_tokens=256)),
        Case("echo of 2,000 tokens, 20 logprobs, n 4", COMPLETIONS, lambda: scored | {"prompt": ids(2000), "n": 4}),
        Case("echo of a full context, 20 logprobs", COMPLETIONS, lambda: scored | {"prompt": ids(full)}),
        Case("the same as text, streamed", COMPLETIONS, lambda: scored | {"prompt": "1" * full, "stream": True}),
        Case("8,192 new tokens, 20 logprobs", CHAT, lambda: chat(**long_output)),
        Case("the same, streamed", CHAT, lambda: chat(**long_output, stream=True)),
        Case(
            "scores of 32,768 tokens",
            "/generate",
            lambda: {"input_ids": ids(2**15), "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20},
        ),
        Case("31 MiB of token ids", "Generate", lambda: generate(token_ids=b"\5" * 31 * MIB)),
        Case("63 KiB of token ids", "Generate", lambda: generate(token_ids=ids(63 * KIB))),
        Case("31 MiB of prompts", "Generate", lambda: generate(batch=[{"token_ids": b"\5" * 31 * KIB}] * 1024)),
        Case("a million biases", "Generate", lambda: generate({"logit_bias": dict.fromkeys(range(10**6), 1)})),
        Case(
            "3 MiB of nested lists for the template",
            "Generate",
            lambda: generate(messages=dialects.HELLO, chat_template_kwargs=json.dumps({"a": lists(3 * MIB)})),
        ),
        Case("scores of 32,768 tokens", "Generate", lambda: generate(top, token_ids=ids(2**15))),
        Case("scores of a full context", "Generate", lambda: generate(top, token_ids=ids(full))),
        Case("4 million characters", "Tokenize", lambda: pb.TokenizeRequest(prompt="Hello world " * (MIB // 3))),
        Case("4 million tokens", "Detokenize", lambda: pb.DetokenizeRequest(token_ids=b"\x55" * 4 * MIB)),
    )


def send(ports: dict[str, int], target: str, data: bytes) -> tuple[str, int]:
    """The status, and the size of the reply."""
    if target.startswith("/"):
        with closing(http.client.HTTPConnection("127.0.0.1", ports["http_port"])) as connection:
            connection.request("POST", target, data)
            response = connection.getresponse()
            return str(response.status), len(response.read())
    with open_channel(f"127.0.0.1:{ports['grpc_port']}") as channel:
        try:
            return "OK", sum(map(len, channel.unary_stream(f"/shoal.v1.InferenceService/{target}")(data)))
        except grpc.RpcError as error:
            return error.code().name, 0


class PrefillingShard(FakeShard):
    """Sends a prompt's scores a chunk at a time, as a real shard does."""

    async def Generate(self, requests: Any, context: Any) -> None:
        async def write(message: ShardMessage) -> None:
            scores = message.prompt_scores
            for start in range(0, len(scores), PREFILL_TOKENS):
                await context.write(ShardMessage(prompt_scores=scores[start : start + PREFILL_TOKENS]))
            message.ClearField("prompt_scores")
            await context.write(message)

        await super().Generate(requests, SimpleNamespace(write=write, abort=context.abort))


async def be_shard(folder: str | None) -> None:
    library = checkpoints.byte_level()
    files = model_files(folder) if folder else checkpoints.files_of(library, chat_template=dialects.TEMPLATE)
    vocab_size = json.loads(files["config.json"]).get("vocab_size", library.get_vocab_size())
    shard = PrefillingShard(files, vocab_size=vocab_size, context_length=CONTEXT_TOKENS, eos_token_ids=())
    print((await shard.start()).address, flush=True)
    await asyncio.Event().wait()


async def be_router(shard: str) -> None:
    """Prints its ports, and at each SIGUSR1 the longest gaps since the last."""
    longest_s = [0.0, 0.0, 0.0]

    def clocks() -> tuple[float, float, float]:
        return time.thread_time(), time.process_time(), time.monotonic()

    async def watch() -> None:
        before = clocks()
        while True:
            await asyncio.sleep(0.001)
            now = clocks()
            loop_s, process_s, wall_s = (end - start for start, end in zip(before, now, strict=True))
            longest_s[:], before = map(max, longest_s, (loop_s, min(process_s, wall_s), wall_s)), now
            if asked.is_set():
                print(json.dumps(longest_s), flush=True)
                longest_s[:] = 0.0, 0.0, 0.0
                asked.clear()

    configure_logging("router", LogSettings())
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, asked.set)
    gc.freeze()  # As `shoal router` does.
    # The shard falls silent while it makes up a long prompt's scores.
    settings = RouterSettings((shard,), port=0, grpc_port=0, shard_timeout=600)
    stop, security = asyncio.Event(), ClusterSecurity()
    serving = serve(settings, lambda ready: print(json.dumps(vars(ready)), flush=True), stop, security, Stats())
    await asyncio.gather(serving, watch())


def measure(chosen: list[Case], runs: int, shard_flags: list[str]) -> float:
    """Prints the table, and returns the worst `held`."""
    worst_ms = 0.0
    with (
        spawn("benchmarks.stalls", "--be-shard", *shard_flags) as (_, shard_line),
        spawn("benchmarks.stalls", "--be-router", shard_line()) as (router, router_line),
    ):

        def gaps_ms() -> list[float]:
            router.send_signal(signal.SIGUSR1)
            return [1000 * gap_s for gap_s in json.loads(router_line())]

        ports = json.loads(router_line())
        print_header("Request", "To", "Status", "MiB in, out", "Seconds", "Loop ms", "Held ms", "Wall ms")
        for case in chosen:
            made, figures = case.make(), []
            data = json.dumps(made, separators=",:").encode() if isinstance(made, dict) else made.SerializeToString()
            for _ in range(runs):
                gaps_ms()
                started_s = time.monotonic()
                status, reply_bytes = send(ports, case.target, data)
                taken_s = time.monotonic() - started_s
                time.sleep(0.3)  # Freeing what the request held counts too.
                figures.append([taken_s, *gaps_ms()])
            taken_s, *gaps = map(statistics.median, zip(*figures, strict=True))
            sizes = f"{len(data) / MIB:.1f}, {reply_bytes / MIB:.1f}"
            print_row(case.name, case.target, status, sizes, f"{taken_s:.2f}", *(f"{gap:.0f}" for gap in gaps))
            worst_ms = max(worst_ms, gaps[1])
    return worst_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="words of the requests' names or targets")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model-folder", help="where to take a tokenizer from; by default a tiny one is made")
    parser.add_argument("--be-shard", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--be-router", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.be_shard:
        uvloop.run(be_shard(options.model_folder))
    elif options.be_router:
        uvloop.run(be_router(options.be_router))
    else:
        chosen = [case for case in cases() if any(word in f"{case.name} {case.target}" for word in options.only)]
        shard_flags = ["--model-folder", options.model_folder] if options.model_folder else []
        sys.exit(measure(chosen, options.runs, shard_flags) > TARGET_MS)


if __name__ == "__main__":
    main()
