# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Activations rounded to float8, for the tensor cores' product with an FP8 matrix."""

import torch
import triton.language as tl
from torch import Tensor

from shoal_kernels import float8
from shoal_kernels.float8 import LARGEST, narrow
from shoal_kernels.jit import ceil_div, kernel
from shoal_kernels.linear.tiles import CLASS_SIZES
from shoal_kernels.matrix import Fp8Matrix, Matrix
from shoal_kernels.pdl import pdl_wait

ROUNDED_AT_ONCE = 1024


def activations(x: Tensor, matrix: Matrix, tokens: int, pdl: bool) -> tuple[Tensor, Tensor | None]:
    """`x` as it is, or as float8 with a scale for each row and block of inputs.

    The fewest tokens wait only for the weights to arrive, so rounding them would cost a launch and gain nothing.
    """
    fits = isinstance(matrix, Fp8Matrix) and matrix.block_inputs >= 32 and x.element_size() == 2
    if not (fits and tokens > CLASS_SIZES[0] and float8.card_has_float8()):
        return x, None
    assert isinstance(matrix, Fp8Matrix)
    (rows, inputs), run = x.shape, matrix.block_inputs
    rounded = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty(rows, ceil_div(inputs, run), dtype=torch.float32)
    _round[(rows, ceil_div(inputs, ROUNDED_AT_ONCE))](
        x, rounded, scales, inputs, run, ROUNDED_AT_ONCE // run, launch_pdl=pdl
    )
    return rounded, scales


def activations_bytes(matrix: Matrix, rows: int) -> int:
    if not isinstance(matrix, Fp8Matrix):
        return 0
    return rows * (matrix.shape[-1] + 4 * matrix.scales.shape[-1])


@kernel("x", "rounded")
def _round(x, rounded, scales, INPUTS: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr):
    pdl_wait(launch_pdl)
    RUNS: tl.constexpr = (INPUTS + RUN - 1) // RUN
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inputs = run[:, None] * RUN + tl.arange(0, RUN)[None, :]
    values = tl.load(x + row * INPUTS + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / LARGEST
    tl.store(rounded + row * INPUTS + inputs, narrow(values / scale[:, None], tl.uint8), mask=inputs < INPUTS)
    tl.store(scales + row * RUNS + run, scale, mask=run < RUNS)
