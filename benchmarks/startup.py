"""Launch to SERVING, by phase: `python -m benchmarks.startup [--launches N] FLAGS`, with the flags of `shoal serve`.

The phases between the first and the last are those that rank 0 reports, as docs/startup.md describes them. Before them,
`supervisor` lasts until that rank first reports. After them, `router` lasts until clients can send requests.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from benchmarks.servers import PartFailed, serving
from benchmarks.table import print_header, print_row
from shoal.client import Client

Phases = dict[str, float]  # seconds, in order


def measure(flags: Sequence[str]) -> Phases:
    """The phases of one launch, which add up to the whole of it."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "serve.log")
        with serving([*flags, "--log-level", "info", "--log-format", "json"], log) as (address, _, total_s):
            ready_s = time.time()
            logged = next((line for line in log.read_text().splitlines() if "Phase: serving" in line), None)
            router_s = ready_s - datetime.fromisoformat(json.loads(logged)["time"]).timestamp() if logged else 0
            return _phases(address, total_s - router_s, total_s)


def _phases(address: str, shard_s: float, total_s: float) -> Phases:
    with Client(address) as client:
        *reported, _serving = client.status().shards[0].ranks[0].phases
    phases = defaultdict(float, supervisor=shard_s - sum(phase.duration_s for phase in reported))
    for phase in reported:
        phases[phase.name] += phase.duration_s  # A draft model is a second download.
    return {**phases, "router": total_s - shard_s}


def print_medians(launches: Sequence[Phases]) -> None:
    rows = {name: [phases.get(name, 0) for phases in launches] for name in launches[0]}
    rows["total"] = [sum(phases.values()) for phases in launches]
    print_header("Phase", "Time")
    for name, times_s in rows.items():
        print_row(name, f"{statistics.median(times_s):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--launches", type=int, choices=range(1, 10), default=3)
    arguments, serve_flags = parser.parse_known_args()
    try:
        print_medians([measure(serve_flags) for _ in range(arguments.launches)])
    except PartFailed as failure:
        sys.exit(str(failure))
