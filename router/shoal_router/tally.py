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
class Measure:
    name: str
    help: str
    kind: Literal["counter", "gauge", "histogram"] = "counter"
    outcomes: tuple[str, ...] = ()  # The values of its label, if it has one.

    @property
    def cells(self) -> int:
        """A histogram has one for each bound, one for what exceeds them all, and one for the sum."""
        return len(LATENCY_BOUNDS_S) + 2 if self.kind == "histogram" else len(self.outcomes) or 1


MEASURES = (
    REQUESTS := Measure("shoal_requests", "Generation requests that have ended", outcomes=OUTCOMES),
    OPEN_STREAMS := Measure("shoal_open_streams", "Generations under way", "gauge"),
    PROMPT_TOKENS := Measure("shoal_prompt_tokens", "Prompt tokens of ended requests that produced output"),
    CACHED_TOKENS := Measure("shoal_cached_tokens", "Of those, the tokens that a prefix cache supplied"),
    OUTPUT_TOKENS := Measure("shoal_output_tokens", "Tokens sent to clients"),
    FAILOVERS := Measure("shoal_failovers", "Times that a request lost its shard and looked for another"),
    PAUSES := Measure("shoal_pauses", "Times that a request was taken off its shard because its client was behind"),
    FIRST_TOKEN := Measure("shoal_time_to_first_token_seconds", "From arrival to the first response", "histogram"),
    INTER_TOKEN := Measure("shoal_inter_token_latency_seconds", "Between tokens, as clients get them", "histogram"),
)
*_STARTS, _ROW_CELLS = accumulate((measure.cells for measure in MEASURES), initial=0)
_START_OF = dict(zip(MEASURES, _STARTS, strict=True))
ROW_BYTES = 8 * _ROW_CELLS


class Tally:
    def __init__(self, table: mmap.mmap | None = None, row: int = 0) -> None:
        """`table` has ROW_BYTES for each worker. A router of one process needs none."""
        self._table = memoryview(bytearray(ROW_BYTES) if table is None else table).cast("d")
        self._row = self._table[row * _ROW_CELLS : (row + 1) * _ROW_CELLS]

    def add(self, measure: Measure, amount: float = 1, outcome: str | None = None) -> None:
        self._row[_START_OF[measure] + (measure.outcomes.index(outcome) if outcome else 0)] += amount

    def observe(self, histogram: Measure, seconds: float, times: int = 1) -> None:
        start = _START_OF[histogram]
        self._row[start + bisect_left(LATENCY_BOUNDS_S, seconds)] += times
        self._row[start + len(LATENCY_BOUNDS_S) + 1] += seconds * times

    def totals(self, measure: Measure) -> list[float]:
        """Its cells, over all workers."""
        return [sum(self._table[_START_OF[measure] + cell :: _ROW_CELLS]) for cell in range(measure.cells)]
