"""One comparison, and how far its two results may differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shoal_kernels.interface import Kernels
from shoal_kernels.plain import PlainKernels

# By the coarsest type that a kernel rounds to. Float32's leaves room for a cuBLAS that has been set to use TF32.
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.005, torch.bfloat16: 0.03, torch.float8_e4m3fn: 0.15}
_PEAK = 5  # The worst of millions of rounding errors is about this many times their root mean square.
_ELEMENTS_AT_ONCE = 1 << 20
COMPARING_BYTES = 4 * 4 * _ELEMENTS_AT_ONCE


class Inputs:
    """Drawn on the host from a fixed seed, so both twins, every rank and every card get the same."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *size: int, deviation: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        return (torch.randn(size, generator=self.generator) * deviation).to(dtype or self.dtype).to(self.device)

    def gains(self, width: int) -> Tensor:
        return (torch.rand(width, generator=self.generator) + 0.5).to(self.dtype).to(self.device)

    def below(self, stop: int, *size: int) -> Tensor:
        return torch.randint(stop, size, generator=self.generator, dtype=torch.int32).to(self.device)

    def distinct(self, stop: int, count: int) -> Tensor:
        return torch.randperm(stop, generator=self.generator, dtype=torch.int32)[:count].to(self.device)

    def ints(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device)


Run = Callable[[Kernels, Inputs], Sequence[Tensor]]


@dataclass(frozen=True)
class Trial:
    method: str  # of `Kernels`
    shape: str  # in words. Two trials of a method differ here if they can reach different code.
    run: Run
    rounding: torch.dtype  # the coarsest type on the way
    # Bounds its inputs, both twins' results and the plain one's scratch memory. The tuned one's is in any plan.
    most_bytes: int
    library: str = ""  # of attention, where there are several

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.rounding]

    def applies_to(self, kernels: Kernels) -> bool:
        """Not where the set has the plain twin itself."""
        own = getattr(kernels, self.method)
        return getattr(own, "__func__", own) is not getattr(PlainKernels, self.method)

    def error(self, kernels: Kernels, dtype: torch.dtype, device: torch.device) -> float:
        # The twin goes second, or a kernel that writes nothing could be handed a freed block with the answer in it.
        got = self.run(kernels, Inputs(dtype, device))
        # Torch's fused attention differs from card to card, and cuDNN's is built anew for every shape.
        with sdpa_kernel(SDPBackend.MATH):
            return worst_error(got, self.run(PlainKernels(), Inputs(dtype, device)))


def worst_error(got: Sequence[Tensor], want: Sequence[Tensor]) -> float:
    return max(relative_error(*pair) for pair in zip(got, want, strict=True))


def relative_error(got: Tensor, want: Tensor) -> float:
    """That of the worst row, or a fifth of the worst element's, so that one wrong element of many still shows.

    Integers must be equal: any difference is an error of 1.
    """
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return float("inf")
    if not want.is_floating_point():
        return float(not torch.equal(got, want))
    width = want.shape[-1]
    blocks = [each.reshape(-1, width).split(max(1, _ELEMENTS_AT_ONCE // width)) for each in (got, want)]
    errors = torch.stack([_block_error(*pair) for pair in zip(*blocks, strict=True)])
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


def _block_error(got: Tensor, want: Tensor) -> Tensor:
    want = want.float()
    squares = want.square().mean(1, keepdim=True)
    # A row that is small by chance is measured against the usual one.
    scale = squares.maximum(squares.mean()).sqrt_().clamp_(min=1e-20)
    difference = (got.float() - want).abs_()
    by_row = difference.square().mean(1, keepdim=True).sqrt_() / scale
    return by_row.max().maximum(difference.div_(want.abs().add_(scale)).max() / _PEAK)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
