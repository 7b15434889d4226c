"""How a step moves its requests on. Here each gets one token; speculation takes over at these same points."""

import torch
from torch import Tensor

from shoal_kernels.interface import Draws
from shoal_shard.device.builder import Placement, StepInputs
from shoal_shard.device.table import RowTable


class Decoding:
    """The methods are in the order of a step. They only enqueue device work, so all can be captured.

    `ends` holds, for each request, where the tokens that the model has just run end.
    """

    has_drafts = False

    def __init__(self, table: RowTable) -> None:
        self.table = table

    def draft(self, inputs: StepInputs, drafting: tuple[int, ...]) -> None:
        """Before the model runs. `drafting` is the number of rows that draft on each shard of the pod."""

    def trees(self, inputs: StepInputs) -> tuple[Tensor, ...]:
        """The drafts, as a grammar needs them on the host."""
        return ()

    def arrange(self, inputs: StepInputs, placement: Placement) -> Placement:
        """Where the model's tokens stand, given them in a line."""
        return placement

    def observe(self, hidden: Tensor) -> None:
        """After the model has run."""

    def draws(self, inputs: StepInputs, ends: Tensor, allowed: Tensor | None) -> Draws:
        """What each row of logits is drawn for."""
        return Draws(inputs.rows, ends, None, allowed)

    def settle(self, inputs: StepInputs, ends: Tensor, drawn: Tensor) -> None:
        """Puts the new tokens in their rows and moves the rows on, so the next step needs nothing from the host."""
        self._append(inputs, inputs.rows, ends, drawn[: len(ends)])
        self.table.advance(inputs.rows, ends)

    def accepted(self, requests: int) -> dict[str, Tensor]:
        """`Outcome.kept` and `Outcome.checked`, where there were drafts."""
        return {}

    def _append(self, inputs: StepInputs, rows: Tensor, ends: Tensor, drawn: Tensor) -> None:
        """For requests that have one draw each."""
        table = self.table
        if inputs.chunk_lengths:  # A chunk that stops short of its request's end is followed by a known token.
            drawn = torch.where(ends < table.admitted_lengths.index_select(0, rows), table.tokens_at(rows, ends), drawn)
        table.put_tokens(rows, ends, drawn)
