# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Products with packed matrices, and with a router's. Other plain ones go to cuBLAS.

Where the tiles are too few to fill the card, the inputs are split among programs too, and a second kernel adds their
parts in a fixed order.
"""

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from shoal_kernels.jit import ceil_div, kernel
from shoal_kernels.linear.plain import sorted_bytes
from shoal_kernels.linear.product import (
    matrix_tensors,
    most_registers,
    multiply,
    place_tile,
    prefetch_weights,
    size_arguments,
    store_tile,
)
from shoal_kernels.linear.rounding import activations, activations_bytes
from shoal_kernels.linear.tiles import CLASS_SIZES, Tile, TileTable, choose_tile, class_size, describe
from shoal_kernels.matrix import Int4Matrix, Matrix
from shoal_kernels.pdl import pdl_wait

BLOCK_SUMS = 512


def linear(x: Tensor, matrix: Matrix, bias: Tensor | None, *, tiles: TileTable, pdl: bool) -> Tensor:
    if isinstance(matrix, Tensor):
        return F.linear(x, matrix, bias)
    tokens, outputs = len(x), matrix.shape[0]
    out, tile = x.new_empty(tokens, outputs), _tile(x, matrix, tiles)
    if tile.splits == 1:
        _launch(x, matrix, bias, out, tile, pdl)
    else:
        parts = linear_parts(x, matrix, tiles, pdl)
        _add_parts[(tokens, ceil_div(outputs, BLOCK_SUMS))](
            parts, bias, out, outputs, tile.splits, BLOCK_SUMS, launch_pdl=pdl
        )
    return out


def linear_parts(x: Tensor, matrix: Matrix, tiles: TileTable, pdl: bool) -> Tensor:
    """[tokens, parts, outputs] in float32, whose sum over the parts is the product."""
    tile = _tile(x, matrix, tiles)
    parts = x.new_empty(len(x), tile.splits, matrix.shape[0], dtype=torch.float32)
    _launch(x, matrix, None, parts, tile, pdl)
    return parts


def workspace_bytes(matrix: Matrix, tokens: int, dtype: torch.dtype, tiles: TileTable) -> int:
    if isinstance(matrix, Tensor):
        return 0
    copy_bytes = activations_bytes(matrix, tokens) + sorted_bytes(matrix, tokens, dtype)
    return copy_bytes + split_bytes(matrix, tokens, dtype, tiles)


def split_bytes(matrix: Matrix, tokens: int, dtype: torch.dtype, tiles: TileTable) -> int:
    """The parts of the largest split product. Fewer tokens are split more ways, so it may be in any class."""
    rows = [
        (tokens if size == class_size(tokens) else size) * tile.splits
        for size in CLASS_SIZES
        if size <= class_size(tokens)
        and (tile := choose_tile(tiles, describe("split", matrix, dtype, size))).splits > 1
    ]
    return 4 * max(rows, default=0) * matrix.shape[0]


def _tile(x: Tensor, matrix: Matrix, tiles: TileTable) -> Tile:
    return choose_tile(tiles, describe("split", matrix, x.dtype, class_size(len(x))))


def _launch(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, tile: Tile, pdl: bool) -> None:
    tokens = len(x)
    if isinstance(matrix, Int4Matrix) and matrix.order is not None:
        x = x.index_select(1, matrix.order)
    _linear[(ceil_div(tokens, tile.rows) * ceil_div(matrix.shape[0], tile.outputs), tile.splits)](
        *activations(x, matrix, tokens, pdl), matrix_tensors(matrix), bias, out, tokens,
        **size_arguments(matrix, tile), maxnreg=most_registers(matrix, tile), launch_pdl=pdl,
    )  # fmt: skip


@kernel("x", "matrix", "out")
def _linear(
    x, x_scales, matrix, bias, out, tokens,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr, BAND: tl.constexpr, RUNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    tile, outputs = place_tile(OUTPUTS, COLUMNS)
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = (STEPS - 1 + splits) // splits
    if launch_pdl:
        prefetch_weights(matrix, tl.minimum(outputs, OUTPUTS - 1), split * share, INPUTS, DEPTH)
    pdl_wait(launch_pdl)
    total = multiply(
        x, x_scales, rows, rows < tokens, matrix, tl.zeros([], tl.int64), outputs,
        split * share, tl.minimum(split * share + share, STEPS), OUTPUTS, INPUTS, RUN, BAND, RUNS, DEPTH, STAGES,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + outputs, mask=outputs < OUTPUTS, other=0.0).to(tl.float32)[:, None]
    store_tile(out, total.to(out.dtype.element_ty), rows * splits + split, rows < tokens, outputs, OUTPUTS)


@kernel("parts", "out")
def _add_parts(
    parts, bias, out, OUTPUTS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr
):
    pdl_wait(launch_pdl)
    token, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    held = outputs < OUTPUTS
    total = tl.zeros([BLOCK], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (token * PARTS + part) * OUTPUTS + outputs, mask=held, other=0.0)
    if bias is not None:
        total += tl.load(bias + outputs, mask=held, other=0.0).to(tl.float32)
    tl.store(out + token * OUTPUTS + outputs, total, mask=held)
