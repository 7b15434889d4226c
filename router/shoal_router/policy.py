"""Which shard gets a request. It depends only on what shards report, so routers agree without talking."""

import hashlib
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean

# How much busier than the mean a shard may be and still get a request: for a prefix that it has, and for a new one.
WARM_LOAD_RATIO = 1.25
COLD_LOAD_RATIO = 1.1
SPARE_REQUESTS = 2
# New prefixes avoid a shard whose cache is this much fuller than the mean.
FULLNESS_RATIO = 1.2
# A cached part of the prompt that is smaller than this, such as a common system prompt, attracts nothing.
WORTHWHILE_SHARE = 1 / 8


@dataclass(frozen=True)
class Candidate:
    name: str  # The same on every router.
    requests: int  # Running and queued, from all routers.
    cached: Set[int]  # Block hashes.
    capacity_blocks: int


def choose(shards: Sequence[Candidate], blocks: Sequence[int]) -> int:
    """The index of the best shard for a prompt with these block hashes."""
    indices = range(len(shards))
    requests = [shard.requests for shard in shards]
    if not blocks:
        return min(indices, key=requests.__getitem__)
    mean_requests = fmean(requests)
    hits = [len(list(takewhile(shard.cached.__contains__, blocks))) for shard in shards]
    margin = WORTHWHILE_SHARE * len(blocks)

    able = [index for index in indices if requests[index] <= WARM_LOAD_RATIO * mean_requests + SPARE_REQUESTS]
    best = max(hits[index] for index in able)
    if best - min(hits) > margin or best > len(blocks) / 2:
        return min((index for index in able if hits[index] >= best - margin), key=lambda at: (requests[at], -hits[at]))

    # What matters of this prompt is new to all of them, so it is given a home by its first new block.
    able = [index for index in able if requests[index] <= COLD_LOAD_RATIO * mean_requests + SPARE_REQUESTS]
    fullness = {index: len(shards[index].cached) / max(shards[index].capacity_blocks, 1) for index in able}
    fullest = FULLNESS_RATIO * fmean(fullness.values())
    roomy = (index for index in able if fullness[index] <= fullest)
    return max(roomy, key=lambda index: _affinity(shards[index].name, blocks[best]))


def _affinity(name: str, block: int) -> bytes:
    """Rendezvous hashing: a shard that comes or goes moves only its own share of the prefixes."""
    return hashlib.blake2b(f"{name} {block}".encode(), digest_size=8).digest()
