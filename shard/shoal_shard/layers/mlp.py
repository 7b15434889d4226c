"""The gated feed-forward block, split by width over the ranks of a pod."""

import torch
from torch import Tensor, nn

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.split import Share, spread
from shoal_shard.layers.linear import Linear, locate_projections
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.step import Step
from shoal_shard.layers.stream import Normed


class GatedMLP(nn.Module):
    """`names` are those of the gate, up and down projections. A narrow one leaves the last ranks nothing."""

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        name: str,
        names: tuple[str, str, str],
        *,
        bias: bool = False,
        width: int | None = None,
    ) -> None:
        super().__init__()
        self.kernels, self.layout = parts.kernels, parts.layout
        pod, hidden = parts.layout.pod, Share.whole(config.hidden_size)
        self.inner = inner = spread(width or config.intermediate_size, pod.size, parts.split_unit)[pod.rank]
        gate, up, down = locate_projections(name, names, (inner, inner, hidden))
        self.gate_up = Linear(parts, hidden, [gate, up], bias=bias)
        self.down = Linear(parts, inner, [down], bias=bias)

    def forward(self, normed: Normed, step: Step) -> Tensor:
        if len(step.counts) == 1 and self.inner.size:  # No other shard reads the tokens, so the norm may be fused.
            partial = self.down.forward(normed.projected(self.gate_up, gated=True))
        else:
            partial = self.partial_sum(self.layout.gather(normed.tensor(), step.counts))
        return self.layout.scatter(partial, step.counts)

    def partial_sum(self, hidden: Tensor) -> Tensor:
        if self.inner.size == 0:
            return torch.zeros_like(hidden)
        return self.down.forward(self.kernels.swiglu(self.gate_up.forward(hidden)))
