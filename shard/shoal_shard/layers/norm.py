"""RMSNorm."""

from collections.abc import Iterator

from torch import Tensor

from shoal_shard.config.split import Share
from shoal_shard.layers.parts import Parts
from shoal_shard.layers.slices import Slice, Stored


class RMSNorm(Stored):
    """Every rank holds all of it."""

    def __init__(self, parts: Parts, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.kernels = parts.kernels
        self.name = name
        self.eps = eps
        self.weight = parts.parameter(width)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds `x` to the residual stream, which starts as None. Returns the stream normalized, and the stream."""
        if residual is None:
            return self.kernels.rms_norm(x, self.weight, self.eps), x
        return self.kernels.add_rms_norm(x, residual, self.weight, self.eps)

    def slices(self) -> Iterator[Slice]:
        yield Slice(f"{self.name}.weight", (Share.whole(len(self.weight)),), self.weight, dummy_range=(0.9, 1.1))
