"""The shape of a step, as a pure function of what every shard of the pod brings to it."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

from shoal_shard.config.capacity import Capacity
from shoal_shard.scheduler.batch import Counts

_ONE_PADDING_ROW = Counts(1, 0, 0)
# A wide step costs every request its drafts' tokens, and pays only those with a match.
_DECODES_PER_MATCH = 2


@dataclass(frozen=True)
class StepShape:
    padded: tuple[Counts, ...]  # for each shard
    width: int  # tokens for each decode
    bucket: int | None  # the graph that runs it, if any

    @property
    def tokens(self) -> tuple[int, ...]:
        """In the target's pass, on each shard."""
        return tuple(counts.decodes * self.width + counts.chunk_tokens for counts in self.padded)

    @property
    def drafting(self) -> tuple[int, ...]:
        """Rows in the draft passes, on each shard."""
        return tuple(max(counts.decodes, 1) for counts in self.padded)

    def token_bucket(self, token_buckets: tuple[int, ...]) -> int | None:
        """For a step without a graph of its own, the size to which every shard pads the target's pass, if one fits."""
        return next((bucket for bucket in token_buckets if bucket >= max(self.tokens)), None)


def fits_a_graph(counts: Counts, buckets: tuple[int, ...]) -> bool:
    return bool(buckets) and not counts.chunks and counts.decodes <= buckets[-1]


def step_width(pod: tuple[Counts, ...], capacity: Capacity) -> int:
    """The tokens that each decode brings. The whole pod has one width, so that its shards replay the same graph."""
    if len(capacity.widths) == 1:
        return capacity.width
    decodes, matches = sum(counts.decodes for counts in pod), sum(counts.matches for counts in pod)
    return capacity.width if matches and decodes <= matches * _DECODES_PER_MATCH else 1


@lru_cache(maxsize=1)  # Most steps are like the one before.
def shape_step(pod: tuple[Counts, ...], buckets: tuple[int, ...], width: int) -> StepShape:
    if all(fits_a_graph(counts, buckets) for counts in pod):
        bucket = buckets[bisect_left(buckets, max(counts.decodes for counts in pod))]
        return StepShape((Counts(bucket, 0, 0),) * len(pod), width, bucket)
    return StepShape(tuple(counts if counts.requests else _ONE_PADDING_ROW for counts in pod), width, None)
