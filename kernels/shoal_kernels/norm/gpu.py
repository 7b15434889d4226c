# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
import torch
import triton.language as tl
from torch import Tensor

from shoal_kernels.jit import kernel, next_power_of_two
from shoal_kernels.pdl import pdl_wait


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, pdl: bool) -> Tensor:
    return _launch(x, None, None, weight, eps, pdl)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, pdl: bool) -> tuple[Tensor, Tensor]:
    total = residual.new_empty(residual.shape)
    return _launch(x, residual.contiguous(), total, weight, eps, pdl), total


def _launch(x: Tensor, residual: Tensor | None, total: Tensor | None, weight: Tensor, eps: float, pdl: bool) -> Tensor:
    x = x.contiguous()
    out, (tokens, width) = torch.empty_like(x), x.shape
    block = next_power_of_two(width)
    _rms_norm[(tokens,)](
        x, residual, weight, out, total, eps, width, block, num_warps=min(16, max(1, block // 512)), launch_pdl=pdl
    )
    return out


@kernel("x", "residual", "weight", "out", "total")
def _rms_norm(x, residual, weight, out, total, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weights = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    pdl_wait(launch_pdl)
    row = tl.load(x + offsets, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
        # The norm is of the rounded sum, as when the two operations run apart.
        rounded = row.to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask=inside)
        row = rounded.to(tl.float32)
    tl.store(out + offsets, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * weights, mask=inside)
