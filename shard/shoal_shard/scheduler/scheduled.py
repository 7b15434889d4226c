"""A step as the scheduler keeps it: the batch for the device, and whose each part of it is."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from shoal_shard.capacity import Capacity
from shoal_shard.scheduler.batch import Batch, Trees
from shoal_shard.scheduler.request import Request
from shoal_shard.scheduler.rows import Ints, RowLayout, RowWrites


@dataclass(frozen=True)
class Scheduled:
    batch: Batch
    drawing: list[Request]  # one for each of the batch's rows; only a last, unfinished chunk is missing
    scored: list[Request]  # one for each of its `scored_tokens`
    decodes: int
    width: int

    def draws_of(self, index: int) -> range:
        return _draws_of(index, self.decodes, self.width)

    def grammar_states(self, trees: Trees) -> list[LLMatcher | None]:
        """One for each of the batch's `masked_draws`. Call it once the step before has been committed."""
        states: list[LLMatcher | None] = []
        for index, request in enumerate(self.drawing):
            if request.constraint is None:
                continue
            if request.ended:
                states += [None] * len(self.draws_of(index))
            elif self.width > 1 and index < self.decodes:
                states += request.constraint.after_drafts(trees.paths[index], trees.tokens[index])
            else:
                states.append(request.constraint.matcher)
        return states


class Filling:
    """A step while it is being filled: decodes first, then chunks."""

    def __init__(self, capacity: Capacity, layout: RowLayout) -> None:
        self.writes = RowWrites(layout)
        self.budget = capacity.prefill_tokens
        self.requests: list[Request] = []
        self.kv_lengths: list[int] = []
        self._capacity = capacity
        self._chunk_lengths: list[int] = []
        self._scored_tokens: list[int] = []
        self._scored: list[Request] = []

    def add_chunk(self, request: Request, end: int) -> None:
        if scored := range(request.unscored.start, min(request.unscored.stop, end)):
            offset = self._capacity.prefill_tokens - self.budget - request.computed
            self._scored_tokens += range(scored.start + offset, scored.stop + offset)
            self._scored += [request] * len(scored)
            request.unscored = range(scored.stop, request.unscored.stop)
        self.requests.append(request)
        self.kv_lengths.append(end)
        self._chunk_lengths.append(end - request.computed)
        self.budget -= end - request.computed

    def seal(self) -> Scheduled:
        requests, width = self.requests, self._capacity.width
        drawing = requests[:-1] if requests and not requests[-1].decoding else requests
        decodes = len(requests) - len(self._chunk_lengths)

        def draws(indices: Iterable[int]) -> Ints:
            return np.array([draw for index in indices for draw in _draws_of(index, decodes, width)], np.int32)

        batch = Batch(
            *self.writes.pairs(),
            rows=np.array([request.row for request in requests], np.int32),
            kv_lengths=np.array(self.kv_lengths, np.int32),
            chunk_lengths=np.array(self._chunk_lengths, np.int32),
            masked_draws=draws(index for index, request in enumerate(drawing) if request.constraint),
            scored_draws=draws(index for index, request in enumerate(drawing) if request.logprobs),
            scored_tokens=np.array(self._scored_tokens, np.int32),
        )
        return Scheduled(batch, drawing, self._scored, decodes, width)


def _draws_of(index: int, decodes: int, width: int) -> range:
    first = index + min(index, decodes) * (width - 1)
    return range(first, first + (width if index < decodes else 1))
