"""The device work of a step: draft, forward, sample, settle.

Each stage reads its inputs from the row table and from static buffers, and leaves its results there. So any of them can
be captured or run kernel by kernel, whatever the others do, and none of them waits for the host. They must run in that
order. Every rank does the same, and so draws the same tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal_kernels.interface import Draws
from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.capacity import Capacity
from shoal_shard.device.builder import StepInputs, build_step, place_tokens, place_trees
from shoal_shard.device.table import RowTable
from shoal_shard.device.tree import accept, along, depths_of, fixed_paths
from shoal_shard.engine.graphs import Capture
from shoal_shard.engine.pieces import Pieces, static_buffers
from shoal_shard.engine.scores import SCORED_AT_ONCE, score_rows
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.step import KVShape
from shoal_shard.models.causal_lm import CausalLM
from shoal_shard.speculation.drafter import Drafter


def empty_pool(shape: KVShape, pages: int, page_size: int, device: torch.device) -> Tensor:
    """Zeros, because attention may read past a request's last key and must find finite values there."""
    size = (shape.layers, shape.parts, pages + 1, page_size, shape.heads, shape.head_dim)
    return torch.zeros(size, dtype=shape.dtype, device=device)


class Stages:
    """A draw is one row of logits: each decode has one for each of its tokens, and each chunk has one."""

    def __init__(
        self,
        model: CausalLM,
        config: ModelConfig,
        parts: Parts,
        capacity: Capacity,
        table: RowTable,
        kv: Tensor,
        drafter: Drafter | None,
    ) -> None:
        self.table = table
        self._model = model
        self._kernels = parts.kernels
        self._kv = kv
        self._drafter = drafter
        drafts, rows, device = capacity.drafts, capacity.running_requests, kv.device
        self._branching = drafts is not None and drafts.topk > 1
        self.logits = torch.zeros(capacity.draws, config.vocab_size, dtype=torch.float32, device=device)
        self.drawn = torch.zeros(capacity.draws, dtype=torch.int32, device=device)
        # By request, the draws that became its new tokens, counted from its first draw and padded with -1.
        self.kept = torch.zeros(rows, capacity.most_new_tokens, dtype=torch.int64, device=device)
        # By request, where the tokens that `forward` last ran end.
        self._ends = torch.zeros(rows, dtype=torch.int32, device=device)
        self._hidden = torch.zeros(
            capacity.step_tokens if drafts else 0, config.hidden_size, dtype=parts.dtype, device=device
        )
        self._paths = fixed_paths(drafts).to(device).repeat(rows, 1, 1) if drafts else self.kept.new_empty(rows, 1, 0)
        sizes = model.attention_shapes[0], config.hidden_size, max(capacity.token_buckets, default=0)
        self.pieces = Pieces(model, static_buffers(*sizes, parts.dtype, device))

    def capture_pieces(self, padding: StepInputs, capture: Capture) -> None:
        self.pieces.capture(build_step(padding, place_tokens(padding, self.table), self.table, self._kv), capture)

    def draft(self, rows: Tensor, counts: tuple[int, ...], max_kv_length: int) -> None:
        if self._drafter:
            self._drafter.draft(rows, counts, max_kv_length, self._paths[: len(rows)])

    def trees(self, inputs: StepInputs) -> tuple[Tensor, Tensor]:
        """The decodes' paths, and the tokens of their nodes."""
        rows = inputs.rows[: inputs.decodes, None]
        nodes = torch.arange(inputs.width, dtype=torch.int32, device=rows.device)
        return self._paths[: inputs.decodes], self.table.tokens[rows, self.table.computed[rows] + nodes]

    def forward(self, inputs: StepInputs, token_bucket: int | None) -> Tensor:
        placement = place_tokens(inputs, self.table, self._ends[: len(inputs.rows)])
        if self._branching and inputs.decodes:
            placement = place_trees(inputs, placement, self._paths[: inputs.decodes])
        step = build_step(inputs, placement, self.table, self._kv)
        hidden: Tensor = self.pieces.forward(step, token_bucket) if token_bucket else self._model(step)
        if self._drafter:
            self._hidden[: len(hidden)].copy_(hidden)
        drawing = hidden
        if inputs.chunk_lengths:
            drawing = torch.cat([hidden[: inputs.decode_tokens], hidden[inputs.query_starts[inputs.decodes + 1 :] - 1]])
        self.logits[: len(drawing)].copy_(self._model.logits(drawing))
        return hidden

    def score_prompts(self, inputs: StepInputs, hidden: Tensor, scored: Tensor) -> list[Tensor]:
        placement = place_tokens(inputs, self.table)
        return [
            score_rows(
                self._model.logits(hidden[part]).log_softmax(1, dtype=torch.float32),
                self.table.tokens_at(placement.rows[part], placement.indices[part] + 1),
            )
            for part in scored.split(SCORED_AT_ONCE)
        ]

    def sample(self, inputs: StepInputs, allowed: Tensor | None = None) -> None:
        rows, decodes = inputs.rows, inputs.decodes
        positions, drafts = self._ends[: len(rows)], None
        if self._drafter:
            paths, tokens = self.trees(inputs)
            rows = torch.cat([rows[:decodes].repeat_interleave(inputs.width), rows[decodes:]])
            roots = positions[:decodes, None] - inputs.width
            positions = torch.cat([(roots + depths_of(paths) + 1).flatten(), positions[decodes:]])
            drafts = F.pad(along(paths, tokens).flatten(0, 1), (0, 0, 0, len(inputs.chunk_lengths)), value=-1)
        drawn = self._kernels.sample(
            self.logits[: len(rows)], self.table.sampling, Draws(rows, positions, drafts, allowed)
        )
        self.drawn[: len(rows)].copy_(drawn)

    def settle(self, inputs: StepInputs) -> None:
        """Puts the new tokens in their rows and moves the rows on, so the next step needs nothing from the host."""
        rows, decodes = inputs.rows, inputs.decodes
        ends = self._ends[: len(rows)]
        if not self._drafter:
            self._append(inputs, rows, ends, self.drawn[: len(rows)])
            self.table.advance(rows, ends)
            return
        rejected = torch.zeros_like(ends)
        if decodes:
            rejected[:decodes] = inputs.width - self._accept(inputs, ends[:decodes] - inputs.width)
        if chunks := len(inputs.chunk_lengths):
            self._append(inputs, rows[decodes:], ends[decodes:], self.drawn[inputs.decode_tokens :][:chunks])
            self.kept[decodes : len(rows), :1].zero_()
            self.kept[decodes : len(rows), 1:].fill_(-1)
        self._drafter.absorb(inputs, self._hidden[: inputs.tokens], inputs.query_starts[1:] - rejected - 1)
        self.table.advance(rows, ends - rejected)

    def _append(self, inputs: StepInputs, rows: Tensor, ends: Tensor, drawn: Tensor) -> None:
        """For requests that have one draw and no drafts."""
        table = self.table
        if inputs.chunk_lengths:  # A chunk that stops short of its request's end is followed by a known token.
            drawn = torch.where(ends < table.admitted_lengths.index_select(0, rows), table.tokens_at(rows, ends), drawn)
        table.put_tokens(rows, ends, drawn)

    def _accept(self, inputs: StepInputs, roots: Tensor) -> Tensor:
        """Keeps each decode's accepted path, and returns how many new tokens that makes."""
        paths, tokens = self.trees(inputs)
        drawn = self.drawn[: inputs.decode_tokens].view_as(tokens)
        kept = accept(paths, tokens, drawn)
        self.kept[: inputs.decodes].copy_(kept)
        rows, levels = inputs.rows[: inputs.decodes, None], torch.arange(kept.shape[1], device=kept.device)
        nodes = torch.where(kept >= 0, kept, levels)  # Past the path's end, everything stays where it is.
        self.table.tokens.index_put_((rows, roots[:, None] + levels + 1), drawn.gather(1, nodes))
        if self._branching:
            owners = rows.repeat_interleave(len(levels) - 1)
            target, source = (
                self.table.slots_at(owners, (roots[:, None] + at[..., 1:]).flatten(), self._kv.shape[3])
                for at in (levels, nodes)
            )
            slots = self._kv.flatten(2, 3).view(torch.uint8 if self._kv.itemsize == 1 else self._kv.dtype)
            slots[:, :, target] = slots[:, :, source]
            hidden = self._hidden[: inputs.decode_tokens].unflatten(0, tokens.shape)
            hidden[:, : len(levels)] = hidden.take_along_dim(nodes[:, :, None], 1)
        return depths_of(kept)
