"""One step as plain data: what the scheduler decided, and what the device answered."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from shoal_shard.scheduler.rows import Ints


@dataclass(frozen=True)
class Counts:
    """How much work one shard brings to a step."""

    decodes: int
    chunks: int
    chunk_tokens: int


@dataclass(frozen=True)
class Batch:
    write_indices: Ints  # changes to the row table, made before the step runs
    write_values: Ints
    rows: Ints  # the decoding requests, then one for each prefill chunk
    kv_lengths: Ints  # for each of `rows`, once the step has run
    chunk_lengths: Ints
    scored_requests: Ints  # indices into `rows` of the requests that want their new token's logprobs
    scored_tokens: Ints  # indices, among the chunks' tokens, of those whose next prompt token is to be scored

    @property
    def counts(self) -> Counts:
        chunks = len(self.chunk_lengths)
        return Counts(len(self.rows) - chunks, chunks, int(self.chunk_lengths.sum()))

    def pack(self) -> Ints:
        arrays = [getattr(self, field.name) for field in fields(self)]
        return np.concatenate([np.array([len(array) for array in arrays], np.int32), *arrays])

    @classmethod
    def unpack(cls, packed: Ints) -> Self:
        count = len(fields(cls))
        return cls(*np.split(packed[count:], np.cumsum(packed[: count - 1])))


@dataclass(frozen=True)
class Outcome:
    """A row of scores is [logprob | top token ids | top logprobs], all as float32."""

    tokens: list[int]  # for each of the batch's rows
    scores: NDArray[np.float32]  # for each of its `scored_requests`, then each of its `scored_tokens`
