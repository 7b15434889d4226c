"""Opens the public HTTP port, for a router or for a node that answers only health."""

import asyncio
import logging
import socket
from contextlib import AsyncExitStack, closing
from typing import Any

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from shoal.transport import cannot_listen
from shoal_router.http.acceptor import Acceptor
from shoal_router.settings import RouterSettings

BACKLOG = 4096


class _ConnectionLog(logging.LoggerAdapter[logging.Logger]):
    """For aiohttp's server, which would log bytes that are not HTTP, keys among them, with a traceback."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        error = kwargs.get("exc_info")
        if isinstance(error, HttpProcessingError | web.RequestPayloadError):
            sender = args[0] if args else "a client"
            self.logger.warning("What %s sent to the HTTP port is not valid HTTP (%s)", sender, type(error).__name__)
        else:
            super().log(level, msg, *args, **kwargs)


async def listen_http(
    app: web.Application,
    settings: RouterSettings,
    stack: AsyncExitStack,
    close_timeout_s: float,
    *,
    shared: bool = False,
) -> int:
    """Serves until `stack` closes, and returns the port. `shared` is for one of several workers. Raises OSError."""
    # Without handler_cancellation, a client that hangs up on an unstreamed request would go unnoticed.
    runner = web.AppRunner(
        app,
        logger=_ConnectionLog(logging.getLogger(__name__)),
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=close_timeout_s,
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        listeners = [stack.enter_context(each) for each in await _bind(settings.host, settings.port, shared)]
    except OSError as error:
        raise cannot_listen(settings.host, settings.port, error) from None
    assert runner.server
    acceptor = Acceptor(listeners, runner.server, settings.tls.server_context() if settings.tls else None)
    stack.push_async_callback(acceptor.close)
    return int(listeners[0].getsockname()[1])


async def _bind(host: str, port: int, shared: bool) -> list[socket.socket]:
    """A listener for each of the host's addresses."""
    loop = asyncio.get_running_loop()
    server = await loop.create_server(asyncio.Protocol, host.strip("[]"), port, reuse_port=shared, start_serving=False)
    with closing(server):
        listeners = [each.dup() for each in server.sockets]
    for listener in listeners:
        listener.listen(BACKLOG)
        listener.setblocking(False)
    return listeners
