"""The process of one rank. A supervisor runs this module with `LOG_LEVEL LOG_FORMAT RANK LINK_FD CRASH_FD`."""

import faulthandler
import os
import signal
import socket
import sys

from shoal.logs import LogSettings, configure_logging
from shoal_shard.host.imports import uncollected
from shoal_shard.host.link import RankLink
from shoal_shard.rank.crashes import dump_stack_on_crash
from shoal_shard.rank.reporter import Reporter


def main(logs: LogSettings, rank: int, link_fd: int, crash_fd: int) -> None:
    dump_stack_on_crash(crash_fd)
    faulthandler.register(signal.SIGUSR1, crash_fd, all_threads=True)
    configure_logging(f"rank {rank}", logs)
    os.set_inheritable(link_fd, False)
    link = RankLink(socket.socket(fileno=link_fd))
    reporter = Reporter(link, rank, os.getpid())
    failure: Exception | None = None
    try:
        # Importing torch takes seconds and can itself fail, so it happens once the supervisor is listening.
        with uncollected():
            from shoal_shard.rank.startup import run_rank

        run_rank(rank, link, reporter)
    except Exception as error:
        failure = error
    reporter.end(failure)
    sys.stderr.flush()
    os._exit(failure is not None)  # Tearing down a process group can hang once a peer has gone.


if __name__ == "__main__":
    main(LogSettings(*sys.argv[1:3]), *map(int, sys.argv[3:]))  # type: ignore[arg-type]
