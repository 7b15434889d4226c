"""NGRAM: where the request's last tokens occurred before, draft what followed them then."""

import torch
from torch import Tensor

from shoal_kernels.interface import Kernels
from shoal_shard.config.drafts import SHORTEST_MATCH, DraftShape
from shoal_shard.device.builder import StepInputs
from shoal_shard.device.table import RowTable
from shoal_shard.speculation.tree import depths_of, fixed_paths


class LookupDrafter:
    def __init__(self, kernels: Kernels, shape: DraftShape, table: RowTable) -> None:
        self._kernels = kernels
        self._table = table
        paths, device = fixed_paths(shape)[1:], table.tokens.device
        first_nodes, branches = paths[:, 0].unique(return_inverse=True)
        self._branch_count = len(first_nodes)
        self._branches = branches.to(device)  # of each draft
        self._paths = paths.to(device)
        self._behind = torch.arange(SHORTEST_MATCH, dtype=torch.int32, device=device)
        self._levels = (depths_of(paths) - 1).to(device)
        self._nodes = torch.arange(1, shape.nodes, dtype=torch.int32, device=device)

    def draft(self, rows: Tensor, counts: tuple[int, ...], max_kv_length: int, paths: Tensor) -> None:
        tokens, roots = self._table.tokens, self._table.computed[rows]
        continuations = self._kernels.ngram_lookup(tokens, rows, roots, self._branch_count)[:, self._branches]
        # A continuation that runs into the present goes round again, as a repeating pattern would.
        sources = continuations + self._levels % (roots[:, None] + 1 - continuations)
        tokens.index_put_((rows[:, None], roots[:, None] + self._nodes), tokens[rows[:, None], sources])
        paths[:, 1:] = torch.where(self._long_enough(rows, roots, continuations)[:, :, None], self._paths, -1)

    def extend(self, inputs: StepInputs, hidden: Tensor, last: Tensor) -> None:
        """The row table is all that it reads."""

    def _long_enough(self, rows: Tensor, roots: Tensor, continuations: Tensor) -> Tensor:
        """Whether the `SHORTEST_MATCH` tokens before each continuation are those up to the root."""
        earlier, latest = (
            self._table.tokens[rows[:, None, None], (ends[:, :, None] - self._behind).clamp(min=0)]
            for ends in (continuations - 1, roots[:, None])
        )
        return (continuations >= SHORTEST_MATCH) & (earlier == latest).all(2)
