"""Runs the same step from its graphs and then kernel by kernel. Every rank must, since a step holds collectives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from shoal.v1.shard_pb2 import ShardRequest, TokenSampling
from shoal_kernels.proof.trial import relative_error, worst_error
from shoal_shard.config.capacity import Capacity
from shoal_shard.engine.runner import Runner
from shoal_shard.scheduler.batch import Batch
from shoal_shard.scheduler.outbox import Outbox
from shoal_shard.scheduler.request import Request
from shoal_shard.scheduler.rows import RowLayout, RowWrites, as_ints

# Both runs launch the same kernels, so they are equal unless a library sums in another order under capture. That
# rounding grows from layer to layer, but a graph that reads the wrong memory is off by several times more.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.1}
_PROMPT_TOKENS = 3


@dataclass(frozen=True)
class Replay:
    """A decode step padded to `bucket` requests. Without one, a prompt in a piecewise graph."""

    prompt_tokens: int
    bucket: int | None
    matched: bool = True  # Otherwise NGRAM runs it without drafts.

    @property
    def op(self) -> str:
        return "graphs" if self.bucket else "piecewise"

    @property
    def shape(self) -> str:
        if not self.bucket:
            return f"a step of {self.prompt_tokens} tokens"
        return f"a decode step of {self.bucket} requests{'' if self.matched else ' without drafts'}"

    def error(self, runner: Runner) -> float:
        # The graphs go first, or one that wrote nothing would find the right answer in its buffers.
        (got, *got_state), (want, *want_state) = (self._run(runner, captured) for captured in (True, False))
        # The first draw is the one that no draft bears on. Once it has been rounded differently, so may any token be.
        if error := relative_error(got[:1], want[:1]):
            return error
        return worst_error([got, *got_state], [want, *want_state])

    def _run(self, runner: Runner, captured: bool) -> list[Tensor]:
        """The logits, the tokens drawn, and how far the request has come."""
        prefill, decode = request_steps(runner.capacity, [self.prompt_tokens])
        logits = runner.rehearse(prefill, None, captured=captured and not self.bucket)
        if self.bucket:
            decode = decode if self.matched else replace(decode, matched_rows=as_ints([]))
            logits = runner.rehearse(decode, self.bucket, captured=captured)
        stages = runner.stages
        return [logits.nan_to_num_(0, 0, 0), stages.drawn[: len(logits)].clone(), stages.table.computed[1:2].clone()]


def list_replays(capacity: Capacity) -> Iterator[Replay]:
    """The largest graph was captured first and the smallest last, in memory that they share."""
    longest = min(capacity.context_length - 1, capacity.prefill_tokens)
    for bucket in sorted({*capacity.buckets[:1], *capacity.buckets[-1:]}):
        for width in capacity.widths:
            yield Replay(min(_PROMPT_TOKENS, longest), bucket, matched=width == capacity.width)
    if capacity.token_buckets:
        yield Replay(min(capacity.token_buckets[0], longest), None)


def request_pages(capacity: Capacity, prompt_length: int, new_tokens: int) -> int:
    return min(capacity.pages_for(prompt_length + new_tokens + capacity.overhang), capacity.row_pages)


def request_steps(capacity: Capacity, prompt_lengths: Sequence[int], new_tokens: int = 1) -> tuple[Batch, Batch]:
    """A step that admits made-up requests to the first rows and pages, and the decode step after it."""
    writes, pages = RowWrites(RowLayout(capacity)), count(1)
    sampling = TokenSampling(max_new_tokens=2, temperature=1, top_p=1, repetition_penalty=1, seed=1)
    for row, length in enumerate(prompt_lengths, start=1):
        prompt = [(row + 3 * position) % 7 for position in range(length)]
        request = Request.from_message(ShardRequest(prompt_ids=prompt, sampling=sampling), Outbox())
        needed = request_pages(capacity, length, new_tokens)
        request.row = row
        request.lease.pages = [[*islice(pages, needed)] for _ in capacity.windows]
        writes.admit(request)
    rows, lengths = np.arange(1, len(prompt_lengths) + 1, dtype=np.int32), as_ints([*prompt_lengths])
    none = as_ints([])
    return (
        Batch(*writes.pairs(), rows, lengths, lengths, none, none, none),
        Batch(none, none, rows, lengths + capacity.reach, none, none, none, none, matched_rows=rows),
    )
