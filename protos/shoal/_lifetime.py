"""Runs a server until it is told to stop."""

import asyncio
import gc
import signal
from collections.abc import Awaitable, Callable
from typing import TypeVar

import uvloop

from shoal.logs import LogSettings, configure_logging

EXPLAINED = 3  # The exit status of a child that has logged why it cannot run.

_T = TypeVar("_T")


def run_until_signalled(source: str, logs: LogSettings, server: Callable[[asyncio.Event], Awaitable[_T]]) -> _T:
    """SIGTERM or Ctrl-C sets the server's event, so that it drains. Ctrl-C again ends it at once."""

    async def run() -> _T:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def interrupt() -> None:
            stop.set()
            loop.remove_signal_handler(signal.SIGINT)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, interrupt)
        return await server(stop)

    gc.freeze()  # Or each full collection would hold the loop while it goes over all that was imported.
    configure_logging(source, logs)
    return uvloop.run(run())
