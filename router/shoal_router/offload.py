"""Reads large requests in other processes.

A thread would not do: one call of a JSON or protobuf parser holds the GIL, and so the loop, until it is done.
"""

import asyncio
import gc
import logging
import signal
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import LifoQueue
from typing import Any, Concatenate, ParamSpec, TypeVar

import grpc

from shoal._child import Child, Link
from shoal.client import ShoalError
from shoal.grammars import grammar_threads
from shoal.limits import InvalidRequest
from shoal_router.model import ServedModel

logger = logging.getLogger(__name__)

# Whatever a request of this size holds, parsing it takes a few tens of milliseconds at most.
INLINE_BYTES = 64 * 2**10
PROCESSES = 4

P = ParamSpec("P")
T = TypeVar("T")


class Offload:
    """A process has its own copy of the tokenizer, so it starts only when all the earlier ones are busy."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(PROCESSES, "offload")
        self._processes = [_Process() for _ in range(PROCESSES)]
        self._idle: LifoQueue[_Process] = LifoQueue()
        for process in self._processes:
            self._idle.put(process)

    async def run(
        self, job: Callable[Concatenate[ServedModel, P], T], model: ServedModel, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`job` is a function at the top of a module. Its InvalidRequest is raised here."""

        def on_thread() -> Any:
            process = self._idle.get()
            try:
                return process.run(model, (job, args, kwargs))
            finally:
                self._idle.put(process)

        outcome: T | Exception = await asyncio.wrap_future(self._threads.submit(on_thread))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        await asyncio.to_thread(self._threads.shutdown)
        for process in self._processes:
            process.end()


class _Process:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._model: ServedModel | None = None  # The one that the child has.

    def run(self, model: ServedModel, call: object) -> object:
        try:
            if self._child is None or self._child.poll() is not None:
                self.end()
                self._child = Child(__name__)
            self._child.send((None if model is self._model else model, call))
            self._model = model
            return self._child.receive()
        except OSError as error:
            cause = error if self._child else f"could not start: {error}"
            self.end()
            logger.error("The process that reads large requests %s", cause)
            return ShoalError(grpc.StatusCode.UNAVAILABLE, f"The router's process that reads large requests {cause}")

    def kill(self) -> None:
        if child := self._child:
            child.kill()

    def end(self) -> None:
        child, self._child, self._model = self._child, None, None
        if child:
            child.close()


def main(link: Link) -> None:
    # A service manager signals every process, and the router needs this one while it drains.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    threads, model = grammar_threads(), None
    gc.disable()  # It would go over a body's lists again and again while they are being made.
    while True:
        new_model, (job, args, kwargs) = link.receive()
        model = new_model or model
        link.send(threads.submit(_outcome, job, model, *args, **kwargs).result())
        del args, kwargs
        gc.collect(0)  # All that the job made is in the youngest generation.


def _outcome(job: Callable[..., object], *args: object, **kwargs: object) -> object:
    try:
        return job(*args, **kwargs)
    except InvalidRequest as error:
        return error
    except Exception:  # Not every exception survives pickling.
        return RuntimeError(traceback.format_exc())
