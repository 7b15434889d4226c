"""Keeps writing to clients from crowding out reading from shards.

A message to a client costs about as much as a hundred tokens in a shard's message do. If every step woke every stream,
a busy router would read one step per round of writes and fall ever further behind its shards. So each round is timed
and followed by a pause in proportion, during which tokens merge. With few streams the pause is too short to happen.
"""

import asyncio
import time

# A round only starts the writes. Completing them takes about as long again, and the rest is for reading.
PAUSE_PER_ROUND = 2.0
MIN_PAUSE_S = 0.001
MAX_PAUSE_S = 0.1


class Pacer:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: list[asyncio.Event] = []
        self._next_round_s = 0.0

    def wake(self, event: asyncio.Event) -> None:
        """Sets `event` in the next round."""
        if not self._due:
            pause_s = self._next_round_s - time.monotonic()
            if pause_s < MIN_PAUSE_S:
                self._loop.call_soon(self._round)
            else:
                self._loop.call_later(pause_s, self._round)
        self._due.append(event)

    def _round(self) -> None:
        due, self._due = self._due, []
        for event in due:
            event.set()
        # Callbacks run in order, so this one follows all the tasks that were just woken.
        self._loop.call_soon(self._end_round, time.monotonic())

    def _end_round(self, started_s: float) -> None:
        pause_s = PAUSE_PER_ROUND * (time.monotonic() - started_s)
        self._next_round_s = time.monotonic() + min(pause_s, MAX_PAUSE_S)
