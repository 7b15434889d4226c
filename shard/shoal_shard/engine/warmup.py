"""Runs the largest step of every kind, so that whatever would fail on a user's request fails now."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from shoal.limits import MAX_TOP_LOGPROBS
from shoal.v1.shard_pb2 import ShardRequest, TokenSampling
from shoal_shard.capacity import Capacity
from shoal_shard.engine.graphs import Capture
from shoal_shard.engine.runner import Runner
from shoal_shard.engine.scores import SCORED_AT_ONCE
from shoal_shard.errors import LaunchError
from shoal_shard.scheduler.batch import Batch
from shoal_shard.scheduler.outbox import Outbox
from shoal_shard.scheduler.request import Request
from shoal_shard.scheduler.rows import RowLayout, RowWrites


def warm_up(runner: Runner, capacity: Capacity, capture: Capture, tick: Callable[[], None]) -> float:
    """Captures the graphs too. Returns the seconds that the slowest step took."""
    # Largest first, so that the smaller graphs fit in the memory that it leaves in their pool.
    for bucket in reversed(capacity.buckets):
        runner.capture(bucket, capture)
        tick()
    slowest_s = 0.0
    for batch in _worst_batches(capacity):
        start = time.monotonic()
        outcome = runner.launch(batch, (batch.counts,)).wait()
        slowest_s = max(slowest_s, time.monotonic() - start)
        if not np.isfinite(outcome.scores[:, :1]).all():
            raise LaunchError(
                "The model's logits were not finite in warm-up. The weights may be damaged, or may overflow this "
                "dtype: try --dtype bfloat16, or --plain-kernels to rule out a kernel."
            )
        tick()
    return slowest_s


def _worst_batches(capacity: Capacity) -> Iterator[Batch]:
    """Requests are given as (tokens computed, tokens in this step)."""
    longest, rows = capacity.context_length, capacity.running_requests
    chunks: list[tuple[int, int]] = []
    for spent in range(0, capacity.prefill_tokens, longest)[:rows]:
        length = min(longest, capacity.prefill_tokens - spent)
        chunks.append((longest - length, length))
    decodes = [(longest - 1, 1), *[(1, 1)] * (rows - 1)]
    yield _batch(capacity, decodes[: rows - len(chunks)], chunks)
    yield _batch(capacity, [], [(0, 1)])
    yield _batch(capacity, decodes, [])


def _batch(capacity: Capacity, decodes: list[tuple[int, int]], chunks: list[tuple[int, int]]) -> Batch:
    """A step with every sampling option on. No row has been given pages, so all of them use the padding's."""
    sampling = TokenSampling(
        max_new_tokens=2, min_new_tokens=1, stop_token_ids=[0], logit_bias={0: 1}, top_logprobs=MAX_TOP_LOGPROBS,
        temperature=1, top_k=50, top_p=0.9, min_p=0.01, repetition_penalty=1.1, presence_penalty=1, frequency_penalty=1,
    )  # fmt: skip
    writes = RowWrites(RowLayout(capacity))
    requests = decodes + chunks
    for row, (computed, length) in enumerate(requests, start=1):
        prompt = [position % 7 for position in range(computed + length)]
        request = Request.from_message(ShardRequest(prompt_ids=prompt, sampling=sampling), Outbox())
        request.row, request.computed = row, computed
        writes.admit(request)
    chunk_lengths = np.array([length for _, length in chunks], np.int32)
    return Batch(
        *writes.pairs(),
        rows=np.arange(1, len(requests) + 1, dtype=np.int32),
        kv_lengths=np.array([computed + length for computed, length in requests], np.int32),
        chunk_lengths=chunk_lengths,
        scored_requests=np.arange(len(requests), dtype=np.int32),
        scored_tokens=np.arange(min(int(chunk_lengths.sum()), SCORED_AT_ONCE), dtype=np.int32),
    )
