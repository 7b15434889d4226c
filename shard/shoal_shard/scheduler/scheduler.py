"""Continuous batching.

Each request has tokens that are known and tokens that are computed, and a step closes the difference: by one token for
a request that is decoding, and by a chunk of the prefill budget for one that is not. A prefix hit starts `computed`
above zero, and a preemption sets it back.

Requests are admitted in the order that they came, and when pages run out the youngest gives its pages back and
returns to the front of the queue. So the oldest request always advances, and nobody starves.

`schedule` may be called for the next step before `commit` is called for this one.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FinishReason
from shoal.v1.shard_pb2 import TokenScore
from shoal_shard.capacity import Capacity
from shoal_shard.memory.pages import Lease, PagePool
from shoal_shard.scheduler.batch import Batch, Outcome
from shoal_shard.scheduler.request import Request
from shoal_shard.scheduler.rows import RowLayout, RowWrites


@dataclass(frozen=True)
class Scheduled:
    batch: Batch
    drawing: list[Request]  # whose the batch's tokens are; only a last, unfinished chunk is missing from it
    scored: list[Request]  # whose each of the batch's `scored_tokens` is


@dataclass
class _Filling:
    """A step while it is being filled."""

    writes: RowWrites
    budget: int
    requests: list[Request] = field(default_factory=list)
    chunk_lengths: list[int] = field(default_factory=list)
    scored_tokens: list[int] = field(default_factory=list)
    scored: list[Request] = field(default_factory=list)


class Scheduler:
    def __init__(self, capacity: Capacity, pool: PagePool) -> None:
        self.pool = pool
        self.preemptions = 0
        # Both are oldest first, and every running request is older than every queued one.
        self.running: dict[Request, None] = {}
        self.queue: OrderedDict[Request, None] = OrderedDict()
        self._capacity = capacity
        self._layout = RowLayout(capacity)
        self._free_rows = list(range(capacity.running_requests, 0, -1))

    def add(self, request: Request) -> None:
        self.queue[request] = None

    def remove(self, request: Request) -> None:
        """Ends a request wherever it is. What steps in flight produce for it is dropped."""
        request.ended = True
        self.queue.pop(request, None)
        if request.row:
            self._release(request)

    def schedule(self) -> Scheduled | None:
        step = _Filling(RowWrites(self._layout), self._capacity.prefill_tokens)
        preemptions = self.preemptions
        page_size = self._capacity.page_size
        for request in list(self.running):
            if not request.row:  # Preempted just now, as were all after it.
                break
            if not request.decoding:  # Only the youngest can be, so chunks come after decodes.
                self._add_chunk(step, request)
            elif len(request.tokens) + request.in_flight < request.max_length and (
                request.computed < len(request.lease.pages) * page_size or self._grow(step, request)
            ):
                request.computed += 1
                request.in_flight += 1
                step.requests.append(request)
        while step.budget and self.preemptions == preemptions and (admitted := self._admit(step)):
            self._add_chunk(step, admitted)
        return _seal(step) if step.requests else None

    def commit(self, scheduled: Scheduled, outcome: Outcome) -> list[Request]:
        """Hands a step's results to the outboxes, and returns the requests that it finished."""
        scores = iter(outcome.scores)
        for request, score in zip(
            scheduled.scored, outcome.scores[len(scheduled.batch.scored_requests) :], strict=True
        ):
            if not request.ended:
                request.outbox.message.prompt_scores.append(_token_score(request, score))
        finished = []
        for request, token in zip(scheduled.drawing, outcome.tokens, strict=False):
            request.in_flight -= 1
            score = next(scores) if request.logprobs else None
            if request.ended:
                continue
            tokens, outbox = request.tokens, request.outbox
            reason: FinishReason.ValueType = FINISH_REASON_LENGTH
            if len(tokens) < request.max_length:
                tokens.append(token)
                outbox.ids.append(request.id)
                outbox.token_ids.append(token)
                if score is not None:
                    outbox.message.scores.append(_token_score(request, score))
                if token in request.stop_ids:
                    reason = FINISH_REASON_STOP
                elif len(tokens) < request.max_length:
                    continue
            outbox.message.finishes.add(id=request.id, reason=reason)
            self.remove(request)
            finished.append(request)
        return finished

    def _admit(self, step: _Filling) -> Request | None:
        request = next(iter(self.queue), None)
        if request is None or not self._free_rows or request.in_flight:
            return None
        # The last token is always computed, for its logits; so is every token that has yet to be scored.
        reusable = request.unscored.start if request.unscored else len(request.tokens) - 1
        # A spare page for each running request keeps a newcomer from being preempted straight away.
        pages = self._capacity.pages_for(len(request.tokens))
        lease = self.pool.lease(request.tokens, reusable, pages, spare_pages=len(self.running))
        if lease is None:
            return None
        del self.queue[request]
        self.running[request] = None
        request.row, request.lease = self._free_rows.pop(), lease
        request.computed = len(lease.nodes) * self._capacity.page_size
        step.writes.admit(request)
        if not request.started:
            request.started = True
            cached_tokens = min(request.computed, request.prompt_length)
            request.outbox.message.starts.add(id=request.id, cached_tokens=cached_tokens)
        return request

    def _add_chunk(self, step: _Filling, request: Request) -> None:
        start = request.computed
        end = min(len(request.tokens), start + step.budget)
        if scored := range(request.unscored.start, min(request.unscored.stop, end)):
            offset = self._capacity.prefill_tokens - step.budget - start
            step.scored_tokens.extend(range(scored.start + offset, scored.stop + offset))
            step.scored.extend([request] * len(scored))
            request.unscored = range(scored.stop, request.unscored.stop)
        step.requests.append(request)
        step.chunk_lengths.append(end - start)
        step.budget -= end - start
        request.computed = end
        if end == len(request.tokens):
            request.decoding = True
            request.in_flight += 1
        self.pool.publish(request.lease, request.tokens, end)

    def _grow(self, step: _Filling, request: Request) -> bool:
        """Gives a decoding request room for its next step, unless it has to be preempted itself."""
        lease, had = request.lease, len(request.lease.pages)
        self.pool.publish(lease, request.tokens, request.computed)
        while not self.pool.grow(lease, self._capacity.pages_for(request.computed + 1)):
            youngest = next(reversed(self.running))
            self._release(youngest)
            self.queue[youngest] = None
            self.queue.move_to_end(youngest, last=False)
            self.preemptions += 1
            if youngest is request:
                return False
        for column in range(had, len(lease.pages)):
            step.writes.set("page_table", request.row, column, lease.pages[column])
        return True

    def _release(self, request: Request) -> None:
        self.pool.publish(request.lease, request.tokens, request.computed)
        self.pool.release(request.lease)
        self._free_rows.append(request.row)
        del self.running[request]
        request.row, request.lease, request.decoding = 0, Lease(), False


def _seal(step: _Filling) -> Scheduled:
    requests = step.requests
    drawing = requests if requests[-1].decoding else requests[:-1]
    batch = Batch(
        *step.writes.pairs(),
        rows=np.array([request.row for request in requests], np.int32),
        kv_lengths=np.array([request.computed for request in requests], np.int32),
        chunk_lengths=np.array(step.chunk_lengths, np.int32),
        scored_requests=np.array([index for index, request in enumerate(drawing) if request.logprobs], np.int32),
        scored_tokens=np.array(step.scored_tokens, np.int32),
    )
    return Scheduled(batch, drawing, step.scored)


def _token_score(request: Request, row: NDArray[np.float32]) -> TokenScore:
    top_ids, top_logprobs = row[1:].reshape(2, -1)[:, : request.sampling.top_logprobs]
    return TokenScore(
        id=request.id,
        logprob=row[0],
        top_token_ids=top_ids.astype(np.int32).tolist(),
        top_logprobs=top_logprobs.tolist(),
    )
