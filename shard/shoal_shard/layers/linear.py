"""Matrix multiplication by one rank's block of one or more checkpoint matrices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from shoal_shard.checkpoint.slices import Slice, Stored
from shoal_shard.layers.parts import Parts
from shoal_shard.parallel.split import Share


@dataclass(frozen=True)
class Projection:
    """A linear layer of the checkpoint, and this rank's share of its outputs."""

    name: str
    outputs: Share


def unit_gain_range(inputs: int) -> tuple[float, float]:
    """Uniform weights in this range give outputs as large as their inputs."""
    bound = math.sqrt(3 / inputs)
    return -bound, bound


class Linear(Stored):
    """Projections of the same input, fused so that their outputs stand side by side.

    With a share of the inputs, the result is a partial sum for the caller to reduce. Only the rank that holds the
    first input adds the bias, so that the sum has it once. No other layer knows how a matrix is stored.
    """

    def __init__(self, parts: Parts, inputs: Share, projections: Sequence[Projection], *, bias: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.projections = tuple(projections)
        self.width = sum(projection.outputs.size for projection in projections)
        self.weight = parts.parameter(self.width, inputs.size)
        self.stores_bias = bias
        self.bias = parts.parameter(self.width) if bias and inputs.start == 0 else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)

    def slices(self) -> Iterator[Slice]:
        dummy_range = unit_gain_range(self.inputs.total)
        first_row = 0
        for projection in self.projections:
            name, outputs = projection.name, projection.outputs
            rows = slice(first_row, first_row + outputs.size)
            first_row = rows.stop
            yield Slice(f"{name}.weight", (outputs, self.inputs), self.weight[rows], dummy_range)
            if self.bias is not None:
                yield Slice(f"{name}.bias", (outputs,), self.bias[rows], dummy_range)
            elif self.stores_bias:
                yield Slice(f"{name}.bias", (Share(0, 0, outputs.total),), self.weight.new_empty(0), dummy_range)
