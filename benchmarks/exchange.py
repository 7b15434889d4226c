"""What a pod's StepMetadata exchange costs under a load of 256 requests: `python -m benchmarks.exchange`.

A real pod of two shards serves a tiny model while each leader times its exchanges. The leader that arrives first also
waits for the other's step to be scheduled, so the exchange itself is the shorter of the two times.
"""

import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.host import CONFIG
from tests.support.servers import Server

REQUESTS, NEW_TOKENS, ROUNDS = 256, 240, 3
TIMER = """
import pathlib, sys, time
if "shoal_shard.rank.main" in sys.orig_argv:
    from shoal_shard.rank.pod import PodExchange
    exchange, times = PodExchange.__call__, []

    def timed(self, own):
        start = time.perf_counter()
        pod = exchange(self, own)
        times.append(f"{time.perf_counter() - start} {sum(shard.decodes for shard in pod)}")
        if all(shard.drained for shard in pod):
            pathlib.Path(__file__).with_name(f"times{own.shard}").write_text("\\n".join(times))
        return pod

    PodExchange.__call__ = timed
"""


def main(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "sitecustomize.py").write_text(TIMER)
    pod = "--tp", 2, "--dp", 2, "--enable-dp-attention", "--max-running-requests", 2 * REQUESTS
    env = {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    with Server(folder, "--load-format", "dummy", *pod, env=env) as server, ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(lambda n: server.tokens([n % 64, n // 64], NEW_TOKENS), range(ROUNDS * REQUESTS)))
        server.process.terminate()
        server.exit_status()
    leaders = [[line.split() for line in (folder / f"times{shard}").read_text().splitlines()] for shard in (0, 1)]
    loaded = [
        min(float(a), float(b)) for (a, decodes), (b, _) in zip(*leaders, strict=True) if int(decodes) > 0.9 * REQUESTS
    ]
    cuts = statistics.quantiles(loaded, n=100)
    print(
        f"{len(loaded)} exchanges under load: median {cuts[49] * 1e3:.2f} ms, 99th percentile {cuts[98] * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
