"""Accepts HTTP connections. Left to do that itself, uvloop closes them without a word once descriptors run out."""

import asyncio
import errno
import json
import socket
import ssl
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress

from shoal_router.open_files import OpenFiles

RETRY_S = 0.1
REFUSALS_AT_ONCE = 16  # Further clients wait in the listener's backlog.
REFUSAL_TIMEOUT_S = 5.0


class Acceptor:
    def __init__(
        self, listeners: Sequence[socket.socket], protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        self._protocol, self._tls = protocol, tls
        self._loop, self._files = asyncio.get_running_loop(), OpenFiles()
        self._refusals = asyncio.Semaphore(REFUSALS_AT_ONCE)
        self._tasks: set[asyncio.Task[None]] = set()
        self._start(self._files.watch())
        for listener in listeners:
            self._start(self._accept(listener))

    async def close(self) -> None:
        """Connections that are being served stay open."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(listener)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._files.warn()
                await asyncio.sleep(RETRY_S)
                continue
            if self._files.is_spare(connection):
                self._files.warn()
                await self._refusals.acquire()
                self._start(self._refuse(connection))
            else:
                self._start(self._admit(connection))

    async def _admit(self, connection: socket.socket) -> None:
        with suppress(OSError):  # The client has left, or failed the TLS handshake.
            await self._loop.connect_accepted_socket(self._protocol, connection, ssl=self._tls)

    async def _refuse(self, connection: socket.socket) -> None:
        """Answers 503 and reads on until the client closes: closing with its body unread would lose the answer."""
        protocol = asyncio.StreamReaderProtocol(request := asyncio.StreamReader())
        with suppress(OSError), ExitStack() as ending:  # A timeout is an OSError too.
            ending.callback(self._refusals.release)
            async with asyncio.timeout(REFUSAL_TIMEOUT_S):
                transport, _ = await self._loop.connect_accepted_socket(lambda: protocol, connection, ssl=self._tls)
                ending.callback(transport.abort)
                if await request.read(1) and not transport.is_closing():
                    transport.write(_refusal(self._files.limit))
                    if transport.can_write_eof():
                        transport.write_eof()
                while await request.read(2**16):
                    pass


def _refusal(limit: int) -> bytes:
    message = f"The server is at its limit of {limit} open files. Try again later"
    error = {"message": message, "type": "server_error", "param": None, "code": "service_unavailable"}
    body = json.dumps({"error": error})
    head = "HTTP/1.1 503 Service Unavailable", "Connection: close", "Content-Type: application/json"
    return "\r\n".join([*head, f"Content-Length: {len(body)}", "", body]).encode()
