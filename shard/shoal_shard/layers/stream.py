"""The residual stream."""

from torch import Tensor

from shoal_kernels.interface import PreNorm
from shoal_shard.layers.linear import Linear
from shoal_shard.layers.norm import RMSNorm


class Stream:
    """The sum of the blocks' outputs, for one forward pass. Each `add` is followed by one read.

    An output joins the sum only at that read, so that the addition, the norm and a projection can be one kernel.
    """

    def __init__(self, first: Tensor) -> None:
        self._newest = first
        self._total: Tensor | None = None

    def add(self, output: Tensor) -> None:
        self._newest = output

    def normalized(self, norm: RMSNorm) -> Tensor:
        x, self._total = norm.forward(self._take_newest(), self._total)
        return x

    def projected(self, norm: RMSNorm, linear: Linear, *, gated: bool = False) -> Tensor:
        """`linear` of the normalized stream, and then SwiGLU if `gated`."""
        kernels, matrix = norm.kernels, linear.matrix
        if matrix is not None and kernels.can_fuse(len(self._newest), matrix):
            before = PreNorm(self._total, norm.weight, norm.eps)
            x, self._total = kernels.norm_linear(self._take_newest(), before, matrix, linear.bias, gated)
            return x
        x = linear.forward(self.normalized(norm))
        return kernels.swiglu(x) if gated else x

    def _take_newest(self) -> Tensor:
        newest = self._newest
        del self._newest  # so that it is freed as soon as it has been added
        return newest
