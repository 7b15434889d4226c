"""The tree of drafts that each decoding request brings to a step. A chain is the tree without branches.

Node 0 is the root: the request's last real token. A tree is given by its paths, [requests, nodes, steps]: for each
node, the nodes from depth 1 down to itself, padded with -1. Parents come before their children. While a step runs,
node j's token and KV stand j places after the root's, and accepting moves one path into the places after the root.
A later node with an empty path, like the root's, holds no draft. It only fills the step's static shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal_shard.config.drafts import DraftShape


def fixed_paths(shape: DraftShape) -> Tensor:
    """[nodes, steps] for a tree of unbranched branches. The first has the full depth, and the rest fill up by level."""
    places = [(0, level) for level in range(shape.steps)]
    places += [(branch, level) for level in range(shape.steps) for branch in range(1, shape.topk)]
    places = places[: shape.nodes - 1]
    paths = torch.full((shape.nodes, shape.steps), -1, dtype=torch.int64)
    for node, (branch, level) in enumerate(places, start=1):
        paths[node, : level + 1] = torch.tensor([places.index((branch, above)) + 1 for above in range(level + 1)])
    return paths


def depths_of(paths: Tensor) -> Tensor:
    return (paths >= 0).sum(-1, dtype=torch.int32)


def masks_of(paths: Tensor) -> Tensor:
    """Bit j is set for the root and for each node j on the path."""
    return 1 + torch.where(paths >= 0, 1 << paths.clamp(min=0), 0).sum(-1)


def along(paths: Tensor, by_node: Tensor) -> Tensor:
    """Replaces each node in `paths` with its entry in `by_node`, [requests, nodes]. Padding stays -1."""
    values = by_node.gather(1, paths.clamp(min=0).flatten(1)).view(paths.shape)
    return torch.where(paths >= 0, values, -1)


def accept(paths: Tensor, tokens: Tensor, drawn: Tensor) -> Tensor:
    """The longest path on which every draft is the token that the target drew at its parent.

    `tokens` and `drawn` are [requests, nodes]. The result is [requests, 1 + steps]: the root, the path, then -1.
    """
    parents = F.pad(paths[:, :, :-1], (1, 0))
    agreed = ((along(paths, tokens) == along(parents, drawn)) | (paths < 0)).all(-1)
    best = (depths_of(paths) * agreed).argmax(1)
    return F.pad(paths.take_along_dim(best[:, None, None], 1)[:, 0], (1, 0))


def prune(paths: Tensor, values: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """Keeps the best `nodes` of a larger tree, and returns which they were and the paths among them.

    No child may be worth more than its parent. The sort is stable, so a tie keeps the parent too.
    """
    kept = values.argsort(dim=1, descending=True, stable=True)[:, :nodes].sort(1).values
    numbers = torch.arange(nodes, device=paths.device).expand_as(kept)
    renumbered = torch.zeros_like(values, dtype=torch.int64).scatter_(1, kept, numbers)
    return kept, along(paths.take_along_dim(kept[:, :, None], 1), renumbered)
