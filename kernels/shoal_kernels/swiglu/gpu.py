# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
import triton.language as tl
from torch import Tensor

from shoal_kernels.jit import ceil_div, kernel
from shoal_kernels.pdl import pdl_wait

BLOCK_COLUMNS = 1024


def swiglu(gate_up: Tensor, *, pdl: bool) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    _swiglu[(tokens, ceil_div(width, BLOCK_COLUMNS))](gate_up.contiguous(), out, width, BLOCK_COLUMNS, launch_pdl=pdl)
    return out


@kernel("gate_up", "out")
def _swiglu(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    pdl_wait(launch_pdl)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_up + token * (2 * WIDTH) + columns
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=inside)
