"""On a process's PYTHONPATH, this gives it simulated cards, and lets a test steer a server's ranks through files.

See `tests.support.card` and `tests.support.ranks`.
"""

import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path


def steer(switches, rank):
    from shoal_shard.rank.reporter import Reporter

    enter = Reporter.enter

    def enter_and_hold(reporter, phase):
        enter(reporter, phase)
        if (switches / f"raise-{rank}-{phase}").exists():
            raise RuntimeError("told to fail")
        while (switches / f"hold-{rank}-{phase}").exists():
            time.sleep(0.02)

    Reporter.enter = enter_and_hold
    if (switches / "stand-in").exists():
        import stand_in_rank

        sys.modules["shoal_shard.rank.startup"] = stand_in_rank


if "SHOAL_TEST_CARDS" in os.environ:
    sys.path.append(str(Path(__file__).parents[3]))
    from tests.support.card import Machine, plug_in

    plug_in(Machine.inherited(), setattr, for_good := ExitStack())
if "shoal_shard.rank.main" in sys.orig_argv and "RANK_SWITCHES" in os.environ:
    steer(Path(os.environ["RANK_SWITCHES"]), rank=int(sys.orig_argv[-1].removeprefix("rank ")))
