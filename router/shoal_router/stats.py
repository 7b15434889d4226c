"""What a router counts. Each worker process writes its own row of a shared table, and any of them can add up the rows.

prometheus-client's own counters take a lock for every change, and need the environment and files to span processes.
"""

import mmap
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

LATENCY_BOUNDS_S = (0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 180)
OUTCOMES = ("stop", "length", "cancelled", "invalid_argument", "resource_exhausted", "unavailable", "aborted", "error")


@dataclass(frozen=True, eq=False)
class MetricSpec:
    name: str
    help: str
    kind: Literal["counter", "gauge", "histogram"] = "counter"
    outcomes: tuple[str, ...] = ()  # The values of its label, if it has one.

    @property
    def cells(self) -> int:
        """A histogram has one for each bound, one for what exceeds them all, and one for the sum."""
        return len(LATENCY_BOUNDS_S) + 2 if self.kind == "histogram" else len(self.outcomes) or 1


METRICS = (
    REQUESTS := MetricSpec("shoal_requests", "Generation requests that have ended", outcomes=OUTCOMES),
    OPEN_STREAMS := MetricSpec("shoal_open_streams", "Generations under way", "gauge"),
    PROMPT_TOKENS := MetricSpec("shoal_prompt_tokens", "Prompt tokens of ended requests that produced output"),
    CACHED_TOKENS := MetricSpec("shoal_cached_tokens", "Of those, the tokens that a prefix cache supplied"),
    OUTPUT_TOKENS := MetricSpec("shoal_output_tokens", "Tokens sent to clients"),
    FAILOVERS := MetricSpec("shoal_failovers", "Times that a request lost its shard and looked for another"),
    PAUSES := MetricSpec("shoal_pauses", "Times that a request was taken off its shard because its client was behind"),
    FIRST_TOKEN := MetricSpec("shoal_time_to_first_token_seconds", "From arrival to the first response", "histogram"),
    INTER_TOKEN := MetricSpec("shoal_inter_token_latency_seconds", "Between tokens, as clients get them", "histogram"),
)
*_STARTS, _ROW_CELLS = accumulate((spec.cells for spec in METRICS), initial=0)
_START_OF = dict(zip(METRICS, _STARTS, strict=True))
ROW_BYTES = 8 * _ROW_CELLS


class Stats:
    def __init__(self, table: mmap.mmap | None = None, row: int = 0) -> None:
        """`table` has ROW_BYTES for each worker. A router of one process needs none."""
        self._table = memoryview(bytearray(ROW_BYTES) if table is None else table).cast("d")
        self._row = self._table[row * _ROW_CELLS : (row + 1) * _ROW_CELLS]

    def add(self, spec: MetricSpec, amount: float = 1, outcome: str | None = None) -> None:
        self._row[_START_OF[spec] + (spec.outcomes.index(outcome) if outcome else 0)] += amount

    def observe(self, histogram: MetricSpec, seconds: float, times: int = 1) -> None:
        start = _START_OF[histogram]
        self._row[start + bisect_left(LATENCY_BOUNDS_S, seconds)] += times
        self._row[start + len(LATENCY_BOUNDS_S) + 1] += seconds * times

    def totals(self, spec: MetricSpec) -> list[float]:
        """Its cells, over all workers."""
        return [sum(self._table[_START_OF[spec] + cell :: _ROW_CELLS]) for cell in range(spec.cells)]
