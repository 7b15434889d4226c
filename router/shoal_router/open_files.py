"""Notices that the process is running out of file descriptors, of which each connection takes one."""

import asyncio
import logging
import resource
import socket
import time

logger = logging.getLogger(__name__)

# HTTP clients leave these for links to shards, for pipes, and for telling further clients to come back later.
SPARE_FILES = 64
CHECK_INTERVAL_S = 1.0
WARNING_INTERVAL_S = 10.0


class OpenFiles:
    def __init__(self) -> None:
        self._next_warning_s = 0.0

    @property
    def limit(self) -> int:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def is_spare(self, opened: socket.socket) -> bool:
        """A new descriptor is the lowest that is free, so its number tells how many are taken."""
        limit = self.limit
        return limit != resource.RLIM_INFINITY and opened.fileno() >= limit - min(SPARE_FILES, limit // 4)

    def warn(self) -> None:
        if time.monotonic() >= self._next_warning_s:
            self._next_warning_s = time.monotonic() + WARNING_INTERVAL_S
            logger.warning(
                "This process is at its limit of %d open files, so new clients get 503 or wait. Raise the hard limit "
                "(ulimit -n, LimitNOFILE in systemd, --ulimit nofile in Docker), or add --workers",
                self.limit,
            )

    async def watch(self) -> None:
        """For gRPC, which accepts its connections out of Python's sight."""
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            try:
                with socket.socket(socket.AF_UNIX) as probe:
                    if self.is_spare(probe):
                        self.warn()
            except OSError:
                self.warn()
