"""Spreads a run over client processes.

A streamed message costs Python about 150 us of CPU, and a server on a GPU sends tens of thousands a second. So each
worker runs this module and takes a share of the requests. It talks to its parent in lines of JSON: an endpoint, then
for each run its requests (it answers when it is ready) and the time to start (it answers with the traces).
"""

import asyncio
import gc
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

import uvloop

from shoal.security import Tls
from shoal_cli.bench.targets import BenchError, Endpoint, Target, Trace, connect, send
from shoal_cli.bench.workloads import Request


@dataclass(frozen=True)
class Outcome:
    traces: list[Trace]
    client_cpu_s: float  # Of the busiest worker.


class Workers:
    def __init__(self, processes: list[subprocess.Popen[str]]) -> None:
        self._processes = processes

    def run(self, requests: list[Request]) -> Outcome:
        count = len(self._processes)
        self.exchange([requests[index::count] for index in range(count)])
        answers = self.exchange([time.monotonic()] * count)
        traces = [Trace(**fields) for answer in answers for fields in answer["traces"]]
        return Outcome(traces, max(answer["cpu_s"] for answer in answers))

    def exchange(self, messages: list[Any]) -> list[Any]:
        """Sends each worker its message, and waits for all of their answers."""
        for process, message in zip(self._processes, messages, strict=True):
            with suppress(BrokenPipeError):  # The read below reports it.
                print(json.dumps(message), file=process.stdin, flush=True)
        answers = []
        for process in self._processes:
            assert process.stdout
            if not (line := process.stdout.readline()).endswith("\n"):
                raise BenchError(f"Client process {process.pid} exited with status {process.wait()}.")
            answers.append(json.loads(line))
        return answers


@contextmanager
def start(endpoint: Endpoint, count: int) -> Iterator[Workers]:
    with ExitStack() as stack:
        processes = []
        for _ in range(count):
            # -P keeps the working directory off the import path; a group of its own keeps Ctrl-C for the parent.
            command = [sys.executable, "-P", "-m", __name__]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, process_group=0
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        workers = Workers(processes)
        workers.exchange([asdict(endpoint)] * count)
        yield workers


async def _send_when_due(target: Target, request: Request, start_s: float, timeout_s: float) -> Trace:
    await asyncio.sleep(start_s + request.due_s - time.monotonic())
    return await send(target, request, timeout_s)


async def _work() -> None:
    parent = asyncio.StreamReader(limit=sys.maxsize)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(parent), sys.stdin)
    given = json.loads(await parent.readline())
    endpoint = Endpoint(**given | {"tls": given["tls"] and Tls(**given["tls"])})
    async with connect(endpoint) as target:
        with suppress(BenchError, TimeoutError):  # This only opens the connection; requests report their own errors.
            await asyncio.wait_for(target.model(), endpoint.timeout_s)
        print("null", flush=True)
        next_run = asyncio.create_task(parent.readline())
        while line := await next_run:
            requests = [Request(*fields) for fields in json.loads(line)]
            gc.collect()  # Now, and not while the clock runs.
            print("null", flush=True)
            start_s, cpu_s = json.loads(await parent.readline()), time.process_time()
            sending = asyncio.gather(*(_send_when_due(target, each, start_s, endpoint.timeout_s) for each in requests))
            # The parent says nothing during a run, so a read that returns means that it is gone: stop the load.
            next_run = asyncio.create_task(parent.readline())
            next_run.add_done_callback(sending.cancel)
            traces = await sending
            cpu_s = time.process_time() - cpu_s
            print(json.dumps({"traces": [vars(trace) for trace in traces], "cpu_s": cpu_s}), flush=True)


if __name__ == "__main__":
    with suppress(asyncio.CancelledError):
        uvloop.run(_work())
