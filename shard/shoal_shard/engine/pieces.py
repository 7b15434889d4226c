"""The model's pass over a step that holds prefill, replayed from one graph for each stretch between two attentions.

Only attention knows whose the tokens are and how long their requests have grown. So it runs outside the graphs, as in
any other step, and the rest of the model depends on nothing but the number of tokens, which is padded to a bucket.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shoal_kernels.interface import AttentionShape
from shoal_shard.engine.graphs import Capture, Gap, Gapped
from shoal_shard.layers.step import Step
from shoal_shard.models.causal_lm import CausalLM


def static_buffers(
    shape: AttentionShape, hidden_size: int, tokens: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What goes into the first piece, into attention, out of attention, and out of the last piece."""
    query_dim = shape.latent.key_dim + shape.latent.rotary_dim if shape.latent else shape.head_dim
    value_dim = shape.latent.value_dim if shape.latent else shape.head_dim
    return (
        torch.zeros(3, tokens + -tokens % 4, dtype=torch.int32, device=device),  # Each row starts on 16 bytes.
        torch.zeros(tokens, shape.heads, query_dim, dtype=dtype, device=device),
        torch.zeros(tokens, shape.heads, value_dim, dtype=dtype, device=device),
        torch.zeros(tokens, hidden_size, dtype=dtype, device=device),
    )


class Pieces:
    def __init__(self, model: CausalLM, buffers: tuple[Tensor, Tensor, Tensor, Tensor]) -> None:
        self._model = model
        self._placed, self._queries, self._attended, self._hidden = buffers
        self._replays: dict[int, Gapped] = {}

    @property
    def buckets(self) -> tuple[int, ...]:
        """Those that have been captured, ascending."""
        return tuple(sorted(self._replays))

    def capture(self, padding: Step, capture: Capture) -> None:
        """Captures the bucket that `padding`, a step of nothing else, fills."""
        bucket = len(padding.token_ids)
        token_ids, slots, positions = self._placed[:, :bucket].zero_()
        step = replace(
            padding, token_ids=token_ids, slots=slots, attention=replace(padding.attention, positions=positions)
        )

        def attend(gap: Gap, shape: AttentionShape, queries: Tensor, *static: Tensor) -> Tensor:
            self._queries[:bucket].copy_(queries)
            gap(shape, *static)
            return self._attended[:bucket]

        def forward(gap: Gap) -> None:
            plans = {shape: partial(attend, gap, shape) for shape in self._model.attention_shapes}
            self._hidden[:bucket].copy_(self._model(replace(step, plans=plans)))

        self._replays[bucket] = capture.in_pieces(forward)

    def forward(self, step: Step, bucket: int) -> Tensor:
        """Gives what the model would. The result lasts until the next call."""
        tokens = len(step.token_ids)
        self._placed[:, :tokens].copy_(torch.stack([step.token_ids, step.slots, step.attention.positions]))
        self._placed[:, tokens:bucket].zero_()  # Slot 0 is in the padding's page.
        self._attended[tokens:bucket].zero_()
        plans = self._model.decoder.plan_attention(step)
        queries, attended = self._queries[:tokens], self._attended[:tokens]

        def attend(shape: AttentionShape, *static: Tensor) -> None:
            attended.copy_(plans[shape](queries, *static))

        self._replays[bucket](attend)
        return self._hidden[:tokens]
