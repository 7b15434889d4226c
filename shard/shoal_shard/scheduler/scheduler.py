"""Continuous batching.

Each request has tokens that are known and tokens that are computed, and a step closes the difference: by one token for
a request that is decoding, and by a chunk of the prefill budget for one that is not. A prefix hit starts `computed`
above zero, a preemption sets it back, and accepted drafts move it on by more than one.

Requests are admitted in the order that they came, and when pages run out the youngest gives its pages back and
returns to the front of the queue. So the oldest request always advances, and nobody starves.

`schedule` may be called for the next step before `commit` is called for this one.
"""

from collections import OrderedDict

import grpc
import numpy as np
from numpy.typing import NDArray

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from shoal.v1.shard_pb2 import TokenScore
from shoal_shard.capacity import Capacity
from shoal_shard.memory.pages import Lease, PagePool
from shoal_shard.scheduler.batch import Outcome
from shoal_shard.scheduler.request import Request
from shoal_shard.scheduler.rows import RowLayout
from shoal_shard.scheduler.scheduled import Filling, Scheduled


class Scheduler:
    def __init__(self, capacity: Capacity, pool: PagePool, rows: int) -> None:
        self.pool = pool
        self.preemptions = 0
        self.accepted_drafts = 0
        self.rejected_drafts = 0
        # Both are oldest first, and every running request is older than every queued one.
        self.running: dict[Request, None] = {}
        self.queue: OrderedDict[Request, None] = OrderedDict()
        self._capacity = capacity
        self._layout = RowLayout(capacity)
        self._free_rows = list(range(rows, 0, -1))

    def add(self, request: Request) -> None:
        self.queue[request] = None

    def remove(self, request: Request) -> None:
        """Ends a request wherever it is. What steps in flight produce for it is dropped."""
        request.ended = True
        self.queue.pop(request, None)
        if request.row:
            self._release(request)

    def schedule(self) -> Scheduled:
        """The batch is empty if there is nothing to run."""
        capacity, preemptions = self._capacity, self.preemptions
        step = Filling(capacity, self._layout)
        page_size, reach, unsure = capacity.page_size, capacity.reach, capacity.most_new_tokens - 1
        for request in list(self.running):
            if not request.row:  # Preempted just now, as were all after it.
                break
            if not request.decoding:  # Only the youngest can be, so chunks come after decodes.
                self._add_chunk(step, request)
            elif len(request.tokens) + request.in_flight < request.max_length:
                # Only the device knows how many drafts a step in flight has accepted, so allow for all of them.
                kv_length = request.computed + request.in_flight * unsure + reach
                if kv_length <= len(request.lease.pages) * page_size or self._grow(step, request, kv_length):
                    request.computed += 1
                    request.in_flight += 1
                    step.requests.append(request)
                    step.kv_lengths.append(kv_length)
        while step.budget and self.preemptions == preemptions and (admitted := self._admit(step)):
            self._add_chunk(step, admitted)
        return step.seal()

    def commit(self, scheduled: Scheduled, outcome: Outcome) -> list[Request]:
        """Hands a step's results to the outboxes, and returns the requests that it finished."""
        scored_draws = scheduled.batch.scored_draws.tolist()
        scores = dict(zip(scored_draws, outcome.scores, strict=False))
        for request, score in zip(scheduled.scored, outcome.scores[len(scored_draws) :], strict=True):
            if not request.ended:
                request.outbox.message.prompt_scores.append(_token_score(request, score))
        finished = []
        for index, request in enumerate(scheduled.drawing):
            request.in_flight -= 1
            if request.ended:
                continue
            if outcome.kept is None:
                ended = _deliver(request, outcome.drawn[index], scores.get(index))
            else:
                ended = self._deliver_run(
                    request, scheduled.draws_of(index), outcome.kept[index], outcome.drawn, scores
                )
            if ended:
                self.remove(request)
                finished.append(request)
        return finished

    def _deliver_run(
        self, request: Request, draws: range, kept: list[int], drawn: list[int], scores: dict[int, NDArray[np.float32]]
    ) -> bool:
        """Delivers a step's accepted drafts and the target's own token after them, as far as the request goes."""
        run = [draws[node] for node in kept if node >= 0]
        request.computed += len(run) - 1
        before = len(request.tokens)
        ended = any(_deliver(request, drawn[draw], scores.get(draw)) for draw in run)
        if delivered := len(request.tokens) - before:
            accepted = min(delivered, len(run) - 1)
            rejected = len(draws) - 1 - accepted
            request.outbox.accepted_drafts += [place < accepted for place in range(delivered)]
            request.outbox.rejected_drafts += [0] * (delivered - 1) + [rejected]
            self.accepted_drafts += accepted
            self.rejected_drafts += rejected
        return ended

    def _admit(self, step: Filling) -> Request | None:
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

    def _add_chunk(self, step: Filling, request: Request) -> None:
        end = min(len(request.tokens), request.computed + step.budget)
        step.add_chunk(request, end)
        request.computed = end
        if end == len(request.tokens):
            request.decoding = True
            request.in_flight += 1
        self.pool.publish(request.lease, request.tokens, end)

    def _grow(self, step: Filling, request: Request, kv_length: int) -> bool:
        """Gives a decoding request room for its next step, unless it has to be preempted itself."""
        lease, had = request.lease, len(request.lease.pages)
        self.pool.publish(lease, request.tokens, request.computed)
        while not self.pool.grow(lease, self._capacity.pages_for(kv_length)):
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


def _deliver(request: Request, token: int, score: NDArray[np.float32] | None) -> bool:
    """Gives a request its next token, and says whether that ends it."""
    tokens, outbox = request.tokens, request.outbox
    if len(tokens) < request.max_length:  # A request for no tokens has one drawn all the same.
        # A stop token is checked too, because a grammar that has failed allows nothing else.
        if request.constraint and (problem := request.constraint.advance(token)):
            outbox.refuse(request.id, grpc.StatusCode.INVALID_ARGUMENT, f"grammar cannot be continued: {problem}")
            return True
        tokens.append(token)
        outbox.ids.append(request.id)
        outbox.token_ids.append(token)
        if score is not None:
            outbox.message.scores.append(_token_score(request, score))
        if token in request.stop_ids:
            outbox.message.finishes.add(id=request.id, reason=FINISH_REASON_STOP)
            return True
        if len(tokens) < request.max_length:
            return False
    outbox.message.finishes.add(id=request.id, reason=FINISH_REASON_LENGTH)
    return True


def _token_score(request: Request, row: NDArray[np.float32]) -> TokenScore:
    top_ids, top_logprobs = row[1:].reshape(2, -1)[:, : request.sampling.top_logprobs]
    return TokenScore(
        id=request.id,
        logprob=row[0],
        top_token_ids=top_ids.astype(np.int32).tolist(),
        top_logprobs=top_logprobs.tolist(),
    )
