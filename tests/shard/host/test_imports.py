import subprocess
import sys

PROGRAM = """
import os
from shoal_shard.host.imports import uncollected

with uncollected():
    cycle = type("Cycle", (), {"__del__": lambda self, write=os.write: write(1, b"freed")})()
    cycle.itself = cycle
"""


def test_what_was_kept_from_the_collector_is_freed_at_exit():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM]) == b"freed"
