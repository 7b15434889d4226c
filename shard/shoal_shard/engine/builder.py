"""Derives a `Step` on the device from the row table. Live, warm-up and captured steps all come from here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal_kernels.interface import AttentionBatch
from shoal_shard.engine.table import RowTable
from shoal_shard.step import Step


@dataclass(frozen=True)
class StepInputs:
    """All that the host says about a step. For a graph, only the contents of `rows` change between replays."""

    rows: Tensor  # [requests], padding included
    query_starts: Tensor  # [requests + 1]
    decodes: int
    chunk_lengths: tuple[int, ...]
    chunk_ends: tuple[int, ...]
    max_kv_length: int
    counts: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return self.decodes + sum(self.chunk_lengths)


def lengths_after(inputs: StepInputs, table: RowTable) -> Tensor:
    """How many tokens each request has computed once this step has run."""
    return table.computed[inputs.rows] + inputs.query_starts.diff()


def locate_tokens(inputs: StepInputs, table: RowTable) -> tuple[Tensor, Tensor]:
    """The row of each of the step's tokens, and its index in that row."""
    if not inputs.chunk_lengths:
        return inputs.rows, table.computed[inputs.rows]
    order = torch.arange(inputs.tokens, dtype=torch.int32, device=inputs.rows.device)
    requests = torch.searchsorted(inputs.query_starts, order, right=True) - 1
    rows = inputs.rows[requests]
    return rows, table.computed[rows] + order - inputs.query_starts[requests]


def build_step(inputs: StepInputs, table: RowTable, kv: Tensor) -> Step:
    rows, positions = locate_tokens(inputs, table)
    page_size = kv.shape[3]
    attention = AttentionBatch(
        query_starts=inputs.query_starts,
        kv_lengths=lengths_after(inputs, table),
        rows=inputs.rows,
        page_table=table.page_table,
        positions=positions,
        tree=None,
        decode_requests=inputs.decodes,
        decode_width=1,
        max_kv_length=inputs.max_kv_length,
        prefill_query_lengths=inputs.chunk_lengths,
        prefill_kv_lengths=inputs.chunk_ends,
    )
    slots = table.page_table[rows, positions // page_size] * page_size + positions % page_size
    return Step(table.tokens[rows, positions], slots, attention, kv, inputs.counts)
