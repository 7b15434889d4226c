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
from contextlib import suppress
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
        self._models: dict[Child, ServedModel | None] = {}  # Every process, and the model that it has been sent.
        self._idle: list[Child] = []

    async def run(
        self, job: Callable[Concatenate[ServedModel, P], T], model: ServedModel, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`job` is a function at the top of a module. Its InvalidRequest is raised here."""
        outcome: T | Exception = await asyncio.wrap_future(self._threads.submit(self._call, model, (job, args, kwargs)))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in list(self._models):
            child.kill()
        await asyncio.to_thread(self._threads.shutdown)
        await asyncio.gather(*(child.stop() for child in self._models))

    def _call(self, model: ServedModel, call: object) -> Any:
        try:
            child = self._take()
        except OSError as error:
            return _unavailable(f"could not start: {error}")
        try:
            child.send((None if model is self._models[child] else model, call))
            self._models[child] = model
            return child.receive()
        except OSError as error:
            child.close()
            return _unavailable(str(error))
        finally:
            self._idle.append(child)

    def _take(self) -> Child:
        """The idle process that was used last and is still alive, or else a new one."""
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                del self._models[child]
                child.close()
            return child
        self._models[child := Child(__name__)] = None
        return child


def _unavailable(cause: str) -> ShoalError:
    logger.error("The process that reads large requests %s", cause)
    return ShoalError(grpc.StatusCode.UNAVAILABLE, f"The router's process that reads large requests {cause}")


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
