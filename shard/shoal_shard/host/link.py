"""What a supervisor and one of its ranks say on their `Child`'s socket: protobuf messages, each after its length.

Every step passes here, so `Link.send` will not do: its pickles have no length, by which an event loop could read them
without a thread, and take 2.9 us to write where these take 0.4.
"""

import asyncio
import select
import socket
import struct
import threading

from shoal.v1.launch_pb2 import RankCommand, RankEvent

PROFILING = "profiling"  # The phase of a rank that is starting or writing a trace, and so holds up the others.
SECRET_VARIABLE = "SHOAL_LAUNCH_SECRET"  # The supervisor sets it for its ranks. Anyone can read a command line.
_LENGTH = struct.Struct("<I")


def frame(message: RankCommand | RankEvent) -> bytes:
    payload = message.SerializeToString()
    return _LENGTH.pack(len(payload)) + payload


async def read_event(reader: asyncio.StreamReader) -> RankEvent | None:
    """None once the rank has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return RankEvent.FromString(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class RankLink:
    """The rank's end. Any thread may send; the main thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, event: RankEvent) -> None:
        with self._sending:
            self._connection.sendall(frame(event))

    def receive(self, timeout_s: float | None) -> RankCommand | None:
        if not self._poll.poll(None if timeout_s is None else timeout_s * 1000):
            return None
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return RankCommand.FromString(self._read(length))

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            part = self._connection.recv(size - len(data))
            if not part:
                raise ConnectionError("the supervisor has gone")
            data += part
        return bytes(data)
