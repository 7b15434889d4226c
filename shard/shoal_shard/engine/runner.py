"""Enqueues a batch's stages on the device, from a graph where one fits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shoal_shard.capacity import Capacity
from shoal_shard.engine.builder import StepInputs, decode_inputs
from shoal_shard.engine.graphs import Capture, Work
from shoal_shard.engine.scores import score_rows
from shoal_shard.engine.stages import Stages
from shoal_shard.engine.transfer import Download, PendingOutcome, upload
from shoal_shard.scheduler.batch import Batch, Counts, Trees
from shoal_shard.scheduler.rows import PADDING_ROW, Ints
from shoal_shard.scheduler.shape import StepShape, shape_step

# Gives the bit masks of a batch's `masked_draws`. It is called once the forward pass is enqueued, and may wait.
Masks = Callable[[Callable[[], Trees]], Ints]


@dataclass(frozen=True)
class _Work:
    inputs: StepInputs  # A CUDA graph holds addresses, so the tensors are kept alive here.
    draft: Work
    forward: Work
    sample: Work
    settle: Work


class Runner:
    def __init__(self, stages: Stages, capacity: Capacity, shard: int, pod_shards: int) -> None:
        self.stages = stages
        self.pod_shards = pod_shards
        self.capacity = capacity
        self.shard = shard
        self._device = stages.logits.device
        self._graphs: dict[int, _Work] = {}
        self._padding_row = torch.full((1,), PADDING_ROW, dtype=torch.int32, device=self._device)

    def capture(self, bucket: int, capture: Capture) -> None:
        """Captures the decode step for one batch size, on a batch that is all padding."""
        capacity = self.capacity
        shape = shape_step((Counts(bucket, 0, 0),) * self.pod_shards, (bucket,), capacity.width)
        inputs = decode_inputs(self._padding_row.repeat(bucket), capacity.width, capacity.row_length, shape.drafting)
        eager = self._eager(inputs, shape)
        draft = capture(eager.draft) if capacity.drafts else eager.draft
        self._graphs[bucket] = _Work(inputs, draft, *map(capture, (eager.forward, eager.sample, eager.settle)))

    def launch(self, batch: Batch, pod: tuple[Counts, ...], masks: Masks) -> PendingOutcome:
        stages = self.stages
        shape = shape_step(pod, self.capacity.buckets, self.capacity.width)
        inputs, scored_draws, scored_tokens, masked_draws = self._upload(batch, shape)
        if shape.bucket is None:
            work = self._eager(inputs, shape)
        else:
            work = self._graphs[shape.bucket]
            work.inputs.rows.copy_(inputs.rows)
        if any(counts.decodes for counts in pod):
            work.draft()
        trees = self._read_trees(inputs) if len(masked_draws) else None
        hidden = work.forward()
        scores = []
        if isinstance(hidden, Tensor) and len(scored_tokens):
            scores = stages.score_prompts(inputs, hidden, scored_tokens + inputs.decode_tokens)
        del hidden
        # Sampling overwrites the logits, and scores are of the model's own distribution.
        logprobs = stages.logits[scored_draws].log_softmax(1) if len(scored_draws) else None
        if trees is None:
            work.sample()
        else:
            stages.sample(inputs, self._allowed(inputs, masked_draws, masks(trees)))
        work.settle()
        if logprobs is not None:
            scores.insert(0, score_rows(logprobs, stages.drawn[scored_draws]))
        kept = stages.kept[: len(batch.rows)] if self.capacity.drafts else None
        return PendingOutcome(stages.drawn[: batch.counts.draws(inputs.width)], kept, scores, shape.bucket is not None)

    def _eager(self, inputs: StepInputs, shape: StepShape) -> _Work:
        stages = self.stages
        # A shard that only prefills still takes part in its pod's draft passes.
        drafting = inputs.rows[: inputs.decodes] if inputs.decodes else self._padding_row
        draft = partial(stages.draft, drafting, shape.drafting, inputs.max_kv_length)
        return _Work(
            inputs, draft, *(partial(stage, inputs) for stage in (stages.forward, stages.sample, stages.settle))
        )

    def _upload(self, batch: Batch, shape: StepShape) -> tuple[StepInputs, Tensor, Tensor, Tensor]:
        own, decodes, width = batch.counts, shape.padded[self.shard].decodes, self.capacity.width
        padded_rows = np.concatenate([batch.rows, np.full(decodes - own.decodes, PADDING_ROW, np.int32)])
        starts = np.concatenate(
            [np.zeros(1, np.int32), np.full(decodes, width, np.int32), batch.chunk_lengths]
        ).cumsum()
        writes = batch.write_indices, batch.write_values
        indices, values, rows, query_starts, scored_draws, scored_tokens, masked_draws = upload(
            (*writes, padded_rows, starts, batch.scored_draws, batch.scored_tokens, batch.masked_draws), self._device
        )
        if len(indices):
            self.stages.table.write(indices, values)
        exact = shape.bucket is None and decodes == own.decodes and not self.capacity.drafts
        inputs = StepInputs(
            rows=rows,
            query_starts=query_starts,
            decodes=decodes,
            width=width,
            chunk_lengths=tuple(batch.chunk_lengths.tolist()),
            chunk_ends=tuple(batch.kv_lengths[own.decodes :].tolist()),
            max_kv_length=int(batch.kv_lengths.max(initial=self.capacity.reach)),
            counts=shape.tokens,
            decode_ends=tuple(batch.kv_lengths[:decodes].tolist()) if exact else None,
        )
        return inputs, scored_draws, scored_tokens, masked_draws

    def _read_trees(self, inputs: StepInputs) -> Callable[[], Trees]:
        """Starts the drafts on their way to the host ahead of the forward pass, which runs while masks are made."""
        if not self.capacity.drafts:
            return lambda: Trees([], [])
        download = Download(self.stages.trees(inputs))
        return lambda: Trees(*(array.tolist() for array in download.wait()))

    def _allowed(self, inputs: StepInputs, masked_draws: Tensor, masks: Ints) -> Tensor:
        (words,) = upload([masks.reshape(-1)], self._device)
        words = words.view(len(masked_draws), -1)
        everything = words.new_full((inputs.decode_tokens + len(inputs.chunk_lengths), words.shape[1]), -1)
        return everything.index_put_((masked_draws,), words)
