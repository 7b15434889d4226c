"""The process of one rank."""

import faulthandler
import os
import signal

from shoal._child import Link
from shoal.logs import LogSettings, configure_logging
from shoal_shard.host.imports import uncollected
from shoal_shard.host.link import RankLink
from shoal_shard.rank.crashes import dump_stack_on_crash
from shoal_shard.rank.reporter import Reporter


def main(supervisor: Link, rank: int, logs: LogSettings | None, crash_fd: int) -> int:
    dump_stack_on_crash(crash_fd)
    faulthandler.register(signal.SIGUSR1, crash_fd, all_threads=True)
    configure_logging(f"rank {rank}", logs)
    link = RankLink(supervisor.socket)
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
    return int(failure is not None)
