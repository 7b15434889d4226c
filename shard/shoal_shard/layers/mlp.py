"""The gated feed-forward block, split by width over the ranks of a pod."""

import torch
from torch import Tensor

from shoal_shard.config.split import Share, spread
from shoal_shard.layers.linear import Linear, Projection
from shoal_shard.layers.module import Module
from shoal_shard.layers.norm import RMSNorm
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.stream import Stream


class GatedMLP(Module):
    """Returns this rank's partial sum, which the decoder reduces. A narrow one leaves the last ranks nothing."""

    def __init__(self, parts: Parts, name: str, hidden_size: int, width: int, *, bias: bool) -> None:
        super().__init__()
        self.kernels = parts.kernels
        pod = parts.layout.pod
        hidden = Share.whole(hidden_size)
        self.inner = inner = spread(width, pod.size, parts.split_unit)[pod.rank]
        fused = [Projection(f"{name}.gate_proj", inner), Projection(f"{name}.up_proj", inner)]
        self.gate_up = Linear(parts, hidden, fused, bias=bias)
        self.down = Linear(parts, inner, [Projection(f"{name}.down_proj", hidden)], bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.inner.size == 0:
            return torch.zeros_like(hidden)
        return self.down.forward(self.kernels.swiglu(self.gate_up.forward(hidden)))

    def from_stream(self, stream: Stream, norm: RMSNorm) -> Tensor:
        """`forward` of the normalized stream, in a form that lets kernels fuse the norm into the first projection."""
        if self.inner.size == 0:
            return self.forward(stream.normalized(norm))
        return self.down.forward(stream.projected(norm, self.gate_up, gated=True))
