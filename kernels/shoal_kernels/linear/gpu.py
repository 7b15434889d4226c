# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Products with packed matrices. Plain ones go to cuBLAS.

Where the tiles are too few to fill the card, the inputs are split among programs too, and a second kernel adds their
parts in a fixed order.
"""

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from shoal_kernels.jit import ceil_div, kernel
from shoal_kernels.linear.product import (
    activations,
    activations_bytes,
    matrix_tensors,
    multiply,
    place_tile,
    size_arguments,
    store_tile,
)
from shoal_kernels.linear.tiles import CLASS_SIZES, Tile, choose_tile, class_size
from shoal_kernels.matrix import Matrix

BUSY_PROGRAMS = {16: 768, 64: 384, 512: 192}  # by class; small tiles need several on each multiprocessor
MOST_SPLITS = 16
FEWEST_STEPS = 4
BLOCK_SUMS = 512


def linear(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    if isinstance(matrix, Tensor):
        return F.linear(x, matrix, bias)
    tokens, outputs = len(x), matrix.shape[0]
    out = x.new_empty(tokens, outputs)
    tile, splits = _arrange(matrix, x.dtype, tokens)
    if splits == 1:
        _launch(x, matrix, bias, out, tile, splits)
    else:
        parts = linear_parts(x, matrix)
        _add_parts[(tokens, ceil_div(outputs, BLOCK_SUMS))](parts, bias, out, outputs, splits, BLOCK_SUMS)
    return out


def linear_parts(x: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, parts, outputs] in float32, whose sum over the parts is the product."""
    tile, splits = _arrange(matrix, x.dtype, len(x))
    parts = x.new_empty(len(x), splits, matrix.shape[0], dtype=torch.float32)
    _launch(x, matrix, None, parts, tile, splits)
    return parts


def workspace_bytes(matrix: Matrix, tokens: int, dtype: torch.dtype) -> int:
    if isinstance(matrix, Tensor):
        return 0
    return activations_bytes(matrix, tokens) + split_bytes(matrix, tokens, dtype)


def split_bytes(matrix: Matrix, tokens: int, dtype: torch.dtype) -> int:
    """The parts of the largest split product. Fewer tokens are split more ways, so it may be in any class."""
    counts = [min(tokens, size) for size in CLASS_SIZES]
    rows = [count * splits for count in counts if (splits := _arrange(matrix, dtype, count)[1]) > 1]
    return 4 * max(rows, default=0) * matrix.shape[0]


def _arrange(matrix: Matrix, dtype: torch.dtype, tokens: int) -> tuple[Tile, int]:
    size, (outputs, inputs) = class_size(tokens), matrix.shape
    tile = choose_tile(matrix, dtype, size)
    tiles, steps = ceil_div(size, tile.rows) * ceil_div(outputs, tile.outputs), ceil_div(inputs, tile.inputs)
    wanted = max(1, min(BUSY_PROGRAMS.get(size, 1) // tiles, steps // FEWEST_STEPS, MOST_SPLITS))
    return tile, ceil_div(steps, ceil_div(steps, wanted))  # No split is left without a step.


def _launch(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, tile: Tile, splits: int) -> None:
    tokens = len(x)
    _linear[(ceil_div(tokens, tile.rows) * ceil_div(matrix.shape[0], tile.outputs), splits)](
        *activations(x, matrix, tokens), matrix_tensors(matrix), bias, out, tokens, **size_arguments(matrix, tile)
    )


@kernel("x", "matrix", "out")
def _linear(
    x, x_scales, matrix, bias, out, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr, BAND: tl.constexpr, RUNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    tile, outputs = place_tile(OUTPUTS, COLUMNS)
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = (STEPS - 1 + splits) // splits
    total = multiply(
        x, x_scales, rows, rows < tokens, matrix, tl.zeros([], tl.int64), outputs,
        split * share, tl.minimum(split * share + share, STEPS), OUTPUTS, INPUTS, RUN, BAND, RUNS, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + outputs, mask=outputs < OUTPUTS, other=0.0).to(tl.float32)[:, None]
    store_tile(out, total.to(out.dtype.element_ty), rows * splits + split, rows < tokens, outputs, OUTPUTS)


@kernel("parts", "out")
def _add_parts(parts, bias, out, OUTPUTS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    token, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    held = outputs < OUTPUTS
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (token * PARTS + part) * OUTPUTS + outputs, mask=held, other=0.0)
    if bias is not None:
        total += tl.load(bias + outputs, mask=held, other=0.0).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, total, mask=held)
