"""The router process of `shoal serve`. Its settings come through a pipe: anyone can read argv."""

import contextlib
import dataclasses
import json
import logging
import os
import sys
from collections.abc import Iterator

from shoal.logs import LogSettings
from shoal.security import ClusterSecurity
from shoal_router.settings import RouterSettings

EXPLAINED = 3  # The exit status once the router has logged why it cannot run.


@contextlib.contextmanager
def settings_pipe(routing: RouterSettings, cluster: ClusterSecurity, logs: LogSettings) -> Iterator[int]:
    """The descriptor to give this module as its argument. The settings are written when the block has started it."""
    read_fd, write_fd = os.pipe()
    with os.fdopen(write_fd, "w") as writer, os.fdopen(read_fd):
        yield read_fd
        json.dump([dataclasses.asdict(each) for each in (routing, cluster, logs)], writer)
        writer.close()


def main(settings_fd: int) -> int:
    from shoal_cli import router  # The supervisor imports this module too, and has no use for the router's libraries.

    with os.fdopen(settings_fd) as file:
        routing, cluster, logs = json.load(file)
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in routing.items()}
    try:
        return router.run(RouterSettings(**values), ClusterSecurity(**cluster), LogSettings(**logs))  # type: ignore[arg-type]
    except OSError as error:
        logging.getLogger("shoal_cli").error("%s", (not error.filename and error.strerror) or error)
        return EXPLAINED


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
