"""Spreads a run over client processes.

A streamed message costs Python about 150 us of CPU, and a server on a GPU sends tens of thousands a second. So each
worker takes a share of the requests. For each run it is sent those, and answers when it is ready; then it is sent the
time to start, and answers with its outcome.
"""

import asyncio
import gc
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import uvloop

from shoal._child import Child, Link
from shoal_cli.bench.targets import BenchError, Endpoint, Target, Trace, connect, send
from shoal_cli.bench.workloads import Request


class Workers:
    def __init__(self, endpoint: Endpoint, count: int, stack: ExitStack) -> None:
        """They end when `stack` closes."""
        self._children = [stack.enter_context(closing(Child(__name__, endpoint))) for _ in range(count)]

    def run(self, requests: list[Request]) -> tuple[list[Trace], float]:
        """Every request's trace, and the CPU seconds of the busiest worker."""
        count = len(self._children)
        self._exchange([requests[index::count] for index in range(count)])
        traces, cpu_s = zip(*self._exchange([time.monotonic()] * count), strict=True)
        return [trace for own in traces for trace in own], max(cpu_s)

    def _exchange(self, messages: Sequence[object]) -> list[Any]:
        """Sends each worker its message, and waits for all of their answers."""
        for child, message in zip(self._children, messages, strict=True):
            child.send(message)
        try:
            return [child.receive() for child in self._children]
        except ChildProcessError as error:
            raise BenchError(f"A client process {error}.") from None


async def _send_when_due(target: Target, request: Request, start_s: float, timeout_s: float) -> Trace:
    await asyncio.sleep(start_s + request.due_s - time.monotonic())
    return await send(target, request, timeout_s)


async def _work(link: Link, endpoint: Endpoint) -> None:
    async with connect(endpoint) as target:
        with suppress(BenchError, TimeoutError):  # This only opens the connection; requests report their own errors.
            await asyncio.wait_for(target.model(), endpoint.timeout_s)
        while True:
            requests = await asyncio.to_thread(link.receive)
            gc.collect()  # Now, and not while the clock runs.
            link.send(None)
            start_s, cpu_s = await asyncio.to_thread(link.receive), time.process_time()
            sending = (_send_when_due(target, each, start_s, endpoint.timeout_s) for each in requests)
            link.send((await asyncio.gather(*sending), time.process_time() - cpu_s))


def main(link: Link, endpoint: Endpoint) -> None:
    uvloop.run(_work(link, endpoint))
