"""Enqueues a batch on the device: forward, then sample. Every rank does the same, and so draws the same tokens."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from shoal_kernels.interface import Draws, Kernels
from shoal_shard.capacity import Capacity
from shoal_shard.engine.builder import StepInputs, build_step, lengths_after, locate_tokens
from shoal_shard.engine.graphs import Capture, Work
from shoal_shard.engine.scores import SCORED_AT_ONCE, score_rows
from shoal_shard.engine.table import RowTable
from shoal_shard.engine.transfer import PendingOutcome, upload
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.scheduler.batch import Batch, Counts
from shoal_shard.scheduler.rows import PADDING_ROW, RowLayout
from shoal_shard.scheduler.shape import StepShape, shape_step


@dataclass(frozen=True)
class _Graph:
    inputs: StepInputs  # A CUDA graph holds addresses, so the tensors are kept alive here.
    forward: Work
    sample: Work


class Runner:
    def __init__(
        self, model: CausalLM, kernels: Kernels, capacity: Capacity, vocab_size: int, pages: int, device: torch.device
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._capacity = capacity
        self._device = device
        self._graphs: dict[int, _Graph] = {}
        shape = model.kv_shape
        # Zeros, because attention may read past a request's last key and must find finite values there.
        self.kv = torch.zeros(
            (shape.layers, shape.parts, pages + 1, capacity.page_size, shape.heads, shape.head_dim),
            dtype=shape.dtype,
            device=device,
        )
        self.table = RowTable(RowLayout(capacity), device)
        # The stages of a step hand their results on through these, whether or not they run in a graph.
        self.logits = torch.zeros(capacity.running_requests, vocab_size, dtype=torch.float32, device=device)
        self._drawn = torch.zeros(capacity.running_requests, dtype=torch.int32, device=device)
        self._graph_rows = torch.full_like(self._drawn, PADDING_ROW)

    def capture(self, bucket: int, capture: Capture) -> None:
        """Captures the decode step for one batch size, on a batch that is all padding."""
        self._graph_rows.fill_(PADDING_ROW)
        inputs = StepInputs(
            rows=self._graph_rows[:bucket],
            query_starts=torch.arange(bucket + 1, dtype=torch.int32, device=self._device),
            decodes=bucket,
            chunk_lengths=(),
            chunk_ends=(),
            max_kv_length=self._capacity.context_length,
            counts=shape_step((Counts(bucket, 0, 0),), (bucket,)).tokens,
        )
        forward, sample = partial(self._forward, inputs), partial(self._sample, inputs)
        self._graphs[bucket] = _Graph(inputs, capture(forward), capture(sample))

    def launch(self, batch: Batch, pod: tuple[Counts, ...]) -> PendingOutcome:
        shape = shape_step(pod, tuple(sorted(self._graphs)))
        inputs, scored_requests, scored_tokens = self._upload(batch, shape)
        prompt_scores: list[Tensor] = []
        if shape.bucket is None:
            hidden = self._forward(inputs)
            if len(scored_tokens):
                prompt_scores = self._score_prompts(inputs, hidden, scored_tokens + inputs.decodes)
            sample: Work = partial(self._sample, inputs)
        else:
            graph = self._graphs[shape.bucket]
            graph.inputs.rows.copy_(inputs.rows)
            graph.forward()
            sample = graph.sample
        # Sampling overwrites the logits, and scores are of the model's own distribution.
        logprobs = self.logits[scored_requests].log_softmax(1) if len(scored_requests) else None
        sample()
        scores = [] if logprobs is None else [score_rows(logprobs, self._drawn[scored_requests])]
        return PendingOutcome(self._drawn[: len(batch.rows)], scores + prompt_scores, shape.bucket is not None)

    def _upload(self, batch: Batch, shape: StepShape) -> tuple[StepInputs, Tensor, Tensor]:
        own, decodes = batch.counts, shape.padded[0].decodes
        padded_rows = np.concatenate([batch.rows, np.full(decodes - own.decodes, PADDING_ROW, np.int32)])
        starts = np.concatenate([np.arange(decodes + 1), decodes + batch.chunk_lengths.cumsum()], dtype=np.int32)
        indices, values, rows, query_starts, scored_requests, scored_tokens = upload(
            (batch.write_indices, batch.write_values, padded_rows, starts, batch.scored_requests, batch.scored_tokens),
            self._device,
        )
        if len(indices):
            self.table.write(indices, values)
        inputs = StepInputs(
            rows=rows,
            query_starts=query_starts,
            decodes=decodes,
            chunk_lengths=tuple(batch.chunk_lengths.tolist()),
            chunk_ends=tuple(batch.kv_lengths[own.decodes :].tolist()),
            max_kv_length=int(batch.kv_lengths.max(initial=1)),
            counts=shape.tokens,
        )
        return inputs, scored_requests, scored_tokens

    def _forward(self, inputs: StepInputs) -> Tensor:
        hidden: Tensor = self._model(build_step(inputs, self.table, self.kv))
        last = hidden[inputs.query_starts[1:] - 1] if inputs.chunk_lengths else hidden
        self.logits[: len(last)].copy_(self._model.logits(last))
        return hidden

    def _sample(self, inputs: StepInputs) -> None:
        """Draws each request's next token and moves its row on, so that the next step needs nothing from the host."""
        table, rows = self.table, inputs.rows
        positions = lengths_after(inputs, table)
        drawn = self._kernels.sample(self.logits[: len(rows)], table.sampling, Draws(rows, positions))
        self._drawn[: len(rows)].copy_(drawn)
        if inputs.chunk_lengths:  # A chunk that stops short of its request's end is followed by a known token.
            drawn = torch.where(positions < table.admitted_lengths[rows], table.tokens[rows, positions], drawn)
        table.tokens.index_put_((rows, positions), drawn)
        table.computed.index_put_((rows,), positions)
        table.computed[PADDING_ROW].zero_()

    def _score_prompts(self, inputs: StepInputs, hidden: Tensor, scored: Tensor) -> list[Tensor]:
        rows, positions = locate_tokens(inputs, self.table)
        return [
            score_rows(
                self._model.logits(hidden[part]).log_softmax(1, dtype=torch.float32),
                self.table.tokens[rows[part], positions[part] + 1],
            )
            for part in scored.split(SCORED_AT_ONCE)
        ]
