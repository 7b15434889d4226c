"""Spreads one piece of work over several turns of the loop, so that other streams do not wait for all of it."""

import asyncio
import time

SLICE_S = 0.004


class Slices:
    """Any number of tasks may share one. They pass in the order in which they came."""

    def __init__(self) -> None:
        self._end_s: float | None = None  # Of the slice in this turn of the loop.

    @property
    def is_spent(self) -> bool:
        """The first look in a turn of the loop begins a slice."""
        if self._end_s is None:
            self._end_s = time.monotonic() + SLICE_S
            asyncio.get_running_loop().call_soon(self._renew)
            return False
        return time.monotonic() > self._end_s

    async def wait(self) -> None:
        """Returns at once, unless this turn's slice is spent."""
        while self.is_spent:
            await asyncio.sleep(0)

    def _renew(self) -> None:
        self._end_s = None
