"""The rule for which keys a decode query sees, as a mask."""

import torch
from torch import Tensor


def visible_keys(
    keys: Tensor, positions: Tensor, kv_lengths: Tensor, window: int | None, tree: tuple[Tensor, Tensor] | None
) -> Tensor:
    """Maps key indices [requests, keys] and positions [requests, width] to booleans [requests, width, keys].

    `tree` holds the starts [requests] and the masks [requests, width].
    """
    keys, positions = keys[:, None, :], positions[:, :, None]
    visible = keys <= positions
    if window is not None:
        visible &= keys > positions - window
    if tree is not None:
        starts, masks = tree
        node = keys - starts[:, None, None]
        visible = torch.where(node >= 0, (masks[:, :, None] >> node.clamp(0, 63)) & 1 == 1, visible)
    return visible & (keys < kv_lengths[:, None, None])
