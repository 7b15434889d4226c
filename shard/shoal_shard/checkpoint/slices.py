"""How a layer tells the loader where its weights come from."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from shoal_shard.parallel.split import Share


@dataclass(frozen=True)
class Slice:
    """Part of a parameter, and the block of a checkpoint tensor that fills it.

    A fused or stacked parameter has one slice for each tensor in it. A rank that needs none of a tensor declares an
    empty block, so that every rank accounts for the whole checkpoint.
    """

    name: str
    block: tuple[Share, ...]  # along each dimension of the stored tensor
    target: Tensor  # a view of the parameter, in the shape of the block
    dummy_range: tuple[float, float]  # dummy weights are uniform in this
    tied_name: str | None = None  # the tensor may be stored under this name instead, or as well

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(share.total for share in self.block)

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(share.start, share.stop) for share in self.block)


class Stored(nn.Module):
    """A layer with parameters of its own."""

    def slices(self) -> Iterator[Slice]:
        """Together they cover each of those parameters once."""
        raise NotImplementedError


def slices_of(model: nn.Module) -> list[Slice]:
    return [piece for layer in model.modules() if isinstance(layer, Stored) for piece in layer.slices()]
