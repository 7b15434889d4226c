"""The table of rotary position embeddings that all of a model's layers share."""

import math

import torch
from torch import Tensor, nn

from shoal_shard.checkpoint.rope import LinearScaling, Llama3Scaling, RopeConfig, Scaling, YarnScaling
from shoal_shard.layers.module import Module
from shoal_shard.layers.parts import Parts


class Rotary(Module):
    cos_sin: Tensor  # [context_length, cos | sin] in float32

    def __init__(self, parts: Parts, rope: RopeConfig, width: int) -> None:
        super().__init__()
        table = torch.empty(parts.context_length, width, dtype=torch.float32, device=parts.device)
        if not table.is_meta:
            # Float32 angles are what models were trained on; the host makes them the same for every device.
            angles = torch.outer(torch.arange(parts.context_length, dtype=torch.float32), _frequencies(rope, width))
            magnitude = rope.scaling.magnitude if isinstance(rope.scaling, YarnScaling) else 1.0
            table.copy_(torch.cat([angles.cos(), angles.sin()], dim=1).mul_(magnitude))
        self.cos_sin = nn.Buffer(table)


def _frequencies(rope: RopeConfig, width: int) -> Tensor:
    """Radians per position, for each pair of a head's elements."""
    plain: Tensor = 1.0 / rope.theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if rope.scaling is None:
        return plain
    return torch.lerp(plain, plain / rope.scaling.factor, _slowing(rope.scaling, rope.theta, plain).clamp(0, 1))


def _slowing(scaling: Scaling, theta: float, plain: Tensor) -> Tensor:
    """For each pair: 0 or less keeps its frequency, and 1 or more divides it by the whole factor."""
    if isinstance(scaling, LinearScaling):
        return torch.ones_like(plain)
    first_pair_turns = scaling.original_context / math.tau
    if isinstance(scaling, Llama3Scaling):
        return (scaling.fast_turns - plain * first_pair_turns) / (scaling.fast_turns - scaling.slow_turns)
    pairs = len(plain)
    # YaRN blends by index, between the pairs that make these numbers of turns.
    start = pairs * math.log(first_pair_turns / scaling.fast_turns, theta)
    stop = pairs * math.log(first_pair_turns / scaling.slow_turns, theta)
    if scaling.truncate:
        start, stop = math.floor(start), math.ceil(stop)
    start, stop = max(start, 0), min(stop, 2 * pairs - 1)
    return (torch.arange(pairs, dtype=torch.float32) - start) / (stop - start or 1e-3)
