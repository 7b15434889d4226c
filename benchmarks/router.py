"""Measures one router process in front of the model-free test shard.

    python -m benchmarks.router

The router, the shard and the load each have a process, so give it three idle cores. The figures per CPU-second hold on
a busy machine too.
"""

import argparse
import asyncio
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from shoal import AsyncClient
from shoal.transport import open_async_channel
from shoal.v1.shard_pb2 import RouterMessage, ShardRequest, TokenSampling
from shoal.v1.shard_pb2_grpc import ShardServiceStub
from tests.router import checkpoints

ROOT = Path(__file__).resolve().parents[1]
PROMPT = list(range(20, 148))
CONTEXT_LENGTH = 1_000_000
MEMORY_SAMPLES = 5


@dataclass(frozen=True)
class Servers:
    router: psutil.Process
    router_address: str
    shard_address: str
    step_s: float

    def cpu_s(self) -> float:
        times = self.router.cpu_times()
        return times.user + times.system


@contextmanager
def start(step_s: float) -> Iterator[Servers]:
    with ExitStack() as stack:

        def spawn(*arguments: object) -> tuple[int, str]:
            command = [sys.executable, "-m", *map(str, arguments)]
            log = stack.enter_context(tempfile.TemporaryFile("w+"))  # Requests are logged, as they are in service.
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, cwd=ROOT)
            )
            stack.callback(process.kill)
            assert process.stdout
            if not (line := process.stdout.readline().strip()):
                log.seek(0)
                sys.exit(f"{arguments[0]} did not start:\n{log.read()}")
            return process.pid, line

        folder, tokenizer = Path(stack.enter_context(tempfile.TemporaryDirectory())), checkpoints.byte_level()
        for name, content in checkpoints.files_of(tokenizer).items():
            (folder / name).write_bytes(content)
        model = "--model-folder", folder, "--vocab-size", tokenizer.get_vocab_size(), "--context-length", CONTEXT_LENGTH
        _, shard = spawn("tests.support.fake_shard", *model, "--step-s", step_s)
        pid, ready = spawn("shoal_cli", "router", "--shard", shard, "--port", 0, "--grpc-port", 0)
        yield Servers(psutil.Process(pid), re.findall(r"gRPC (\S+)", ready)[0], shard, step_s)


@dataclass
class Received:
    tokens: int = 0
    messages: int = 0
    streams: int = 0


@asynccontextmanager
async def streaming(client: AsyncClient, streams: int) -> AsyncIterator[Received]:
    """Holds this many streams open, from the time that all have had a token."""
    received = Received()

    async def read(seed: int) -> None:
        is_first = True
        async for response in client.generate(token_ids=PROMPT, seed=seed):
            received.tokens += len(response.token_ids)
            received.messages += 1
            received.streams += is_first
            is_first = False

    async with asyncio.TaskGroup() as group:
        readers = [group.create_task(read(seed)) for seed in range(streams)]
        while received.streams < streams:
            await asyncio.sleep(0.05)
        yield received
        for reader in readers:
            reader.cancel()


async def any_moment(servers: Servers) -> float:
    """A probe that followed straight on the last would always meet the shard at the same point of its step."""
    if servers.step_s:
        await asyncio.sleep(random.uniform(1, 3) * servers.step_s)
    return time.perf_counter()


async def added_ttft_ms(client: AsyncClient, servers: Servers, seconds: float) -> float:
    """The median time to a first token through the router, less that on a stream straight to the shard."""
    routed: list[float] = []
    direct: list[float] = []
    end_s = time.monotonic() + seconds
    async with open_async_channel(servers.shard_address) as channel:
        call = ShardServiceStub(channel).Generate()
        await call.read()
        sampling = TokenSampling(max_new_tokens=1, repetition_penalty=1)
        while not routed or time.monotonic() < end_s:
            request = ShardRequest(id=len(direct), prompt_ids=PROMPT, sampling=sampling)
            started_s = await any_moment(servers)
            await call.write(RouterMessage(submit=[request]))
            await call.read()
            direct.append(time.perf_counter() - started_s)
            started_s = await any_moment(servers)
            async for _ in client.generate(token_ids=PROMPT, max_new_tokens=1):
                routed.append(time.perf_counter() - started_s)
    return 1000 * (statistics.median(routed) - statistics.median(direct))


async def throughput(servers: Servers, streams: int, seconds: float) -> None:
    async with AsyncClient(servers.router_address) as client, streaming(client, streams) as received:
        await asyncio.sleep(seconds / 5)
        received.tokens = received.messages = 0
        started_s, cpu_s = time.monotonic(), servers.cpu_s()
        await asyncio.sleep(seconds)
        elapsed_s, cpu_s = time.monotonic() - started_s, servers.cpu_s() - cpu_s
        print(
            f"{streams} streams: {received.tokens / elapsed_s:,.0f} tokens/s, {received.tokens / cpu_s:,.0f} per "
            f"router CPU-second, {received.tokens / received.messages:.1f} in a message"
        )
        # The probes have a connection of their own, as another client would.
        async with AsyncClient(servers.router_address) as prober:
            added_ms = await added_ttft_ms(prober, servers, seconds)
        print(f"{streams} streams: {added_ms:.2f} ms added to the median TTFT")


async def latency(servers: Servers, seconds: float) -> None:
    async with AsyncClient(servers.router_address) as client:
        print(f"otherwise idle: {await added_ttft_ms(client, servers, seconds):.2f} ms added to the median TTFT")


async def memory(servers: Servers, streams: int, requests: int) -> None:
    async def send(client: AsyncClient, turns: Iterator[int]) -> None:
        for _ in turns:
            async for _response in client.generate(token_ids=PROMPT, max_new_tokens=4):
                pass

    sizes, cpu_s = [], servers.cpu_s()
    async with AsyncClient(servers.router_address) as client:
        for _ in range(MEMORY_SAMPLES):
            turns = iter(range(requests // MEMORY_SAMPLES))
            await asyncio.gather(*(send(client, turns) for _ in range(streams)))
            sizes.append(f"{servers.router.memory_info().rss / 2**20:.1f}")
    print(
        f"{streams} streams: {', '.join(sizes)} MiB resident after each {requests // MEMORY_SAMPLES:,} requests; "
        f"{requests / (servers.cpu_s() - cpu_s):,.0f} requests per router CPU-second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, nargs="+", default=[256, 2560])
    parser.add_argument("--offered", type=float, default=75_000, help="the most tokens/s that the shard produces")
    parser.add_argument("--seconds", type=float, default=10, help="the length of each timed measurement")
    parser.add_argument("--requests", type=int, default=100_000, help="for each memory measurement")
    options = parser.parse_args()
    with start(step_s=0) as servers:
        uvloop.run(latency(servers, options.seconds))
        for streams in options.streams:
            uvloop.run(memory(servers, streams, options.requests))
    for streams in options.streams:
        with start(step_s=streams / options.offered) as servers:
            uvloop.run(throughput(servers, streams, options.seconds))


if __name__ == "__main__":
    main()
