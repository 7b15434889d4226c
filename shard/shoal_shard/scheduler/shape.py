"""The shape of a step, as a pure function of what every shard of the pod brings to it."""

from bisect import bisect_left
from dataclasses import dataclass

from shoal_shard.scheduler.batch import Counts


@dataclass(frozen=True)
class StepShape:
    padded: tuple[Counts, ...]  # for each shard
    bucket: int | None  # the graph that runs it, if any

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(counts.decodes + counts.chunk_tokens for counts in self.padded)


def shape_step(pod: tuple[Counts, ...], buckets: tuple[int, ...]) -> StepShape:
    index = bisect_left(buckets, max(counts.decodes for counts in pod))
    if index < len(buckets) and not any(counts.chunks for counts in pod):
        return StepShape((Counts(buckets[index], 0, 0),) * len(pod), buckets[index])
    return StepShape(pod, None)
