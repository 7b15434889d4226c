# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""A projection of a few tokens as one kernel, with the norm before it and SwiGLU after it fused in.

So few tokens wait only for the weights, and each launch in between leaves the memory idle. Every program takes all the
inputs of some outputs, and so can work out the norm for itself. One token goes through `vector.py`, and more through
the tensor cores.
"""

import torch
import triton.language as tl
from torch import Tensor

from shoal_kernels.interface import PreNorm
from shoal_kernels.jit import ceil_div, device_function, kernel
from shoal_kernels.linear.product import matrix_tensors, prefetch_weights, size_arguments
from shoal_kernels.linear.tiles import CLASS_SIZES, Kind, TileTable, choose_tile, describe
from shoal_kernels.linear.vector import multiply_vector, read_inputs
from shoal_kernels.matrix import Int4Matrix, Matrix
from shoal_kernels.pdl import pdl_wait

MOST_TOKENS = CLASS_SIZES[0]
_STREAM_BLOCK = tl.constexpr(256)


def serves(tokens: int, matrix: Matrix) -> bool:
    """On the tensor cores, a packed matrix gains more from having its inputs split than from saving launches."""
    if isinstance(matrix, Tensor):
        return 1 <= tokens <= MOST_TOKENS
    act_order = isinstance(matrix, Int4Matrix) and (matrix.input_groups is not None or matrix.order is not None)
    return tokens == 1 and not act_order


def linear(
    x: Tensor, matrix: Matrix, bias: Tensor | None, *, tiles: TileTable, pdl: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """`dtype` is the result's, where that is not the one of `x`."""
    out = x.new_empty(len(x), matrix.shape[0], dtype=dtype)
    _launch("fused", (x, None, None), 0.0, matrix, bias, out, None, tiles, pdl)
    return out


def norm_linear(
    x: Tensor, norm: PreNorm, matrix: Matrix, bias: Tensor | None, gated: bool, *, tiles: TileTable, pdl: bool
) -> tuple[Tensor, Tensor]:
    # Programs read the old stream for as long as the kernel runs, so the new one cannot take its place.
    x, residual = x.contiguous(), None if norm.residual is None else norm.residual.contiguous()
    out, stream = x.new_empty(len(x), matrix.shape[0] // (1 + gated)), None if residual is None else torch.empty_like(x)
    kind: Kind = "gated" if gated else "normed"
    _launch(kind, (x, residual, norm.weight), norm.eps, matrix, bias, out, stream, tiles, pdl)
    return out, x if stream is None else stream


def workspace_bytes(matrix: Matrix, tokens: int, dtype: torch.dtype) -> int:
    """A norm by itself would have let go of the old stream before the product."""
    return min(tokens, MOST_TOKENS) * matrix.shape[1] * dtype.itemsize


def _launch(
    kind: Kind,
    source: tuple[Tensor, Tensor | None, Tensor | None],
    eps: float,
    matrix: Matrix,
    bias: Tensor | None,
    out: Tensor,
    stream: Tensor | None,
    tiles: TileTable,
    pdl: bool,
) -> None:
    tokens, dtype = len(out), source[0].dtype
    tile = choose_tile(tiles, describe(kind, matrix, dtype, 1 if tokens == 1 else MOST_TOKENS))
    _fused_linear[(ceil_div(matrix.shape[0], tile.outputs),)](
        source, eps, matrix_tensors(matrix), bias, out, stream, tokens, kind == "gated",
        **size_arguments(matrix, tile), launch_pdl=pdl,
    )  # fmt: skip


@kernel("source", "matrix", "out", "stream")
def _fused_linear(
    source, eps, matrix, bias, out, stream, tokens, GATED: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr, BAND: tl.constexpr, RUNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, launch_pdl: tl.constexpr,
):  # fmt: skip
    """If GATED, the first half of a tile's outputs are gates, and the second half are the values that they gate."""
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    OWN: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    first, place, rows = tl.program_id(0) * OWN, tl.arange(0, COLUMNS), tl.arange(0, ROWS)
    outputs = first + place % OWN + place // OWN * WIDTH
    held = (first + place % OWN < WIDTH) | (WIDTH % OWN == 0)
    if ROWS == 1:
        parts, squares = multiply_vector(
            source, 0, matrix, tl.zeros([], tl.int64), outputs, held,
            OUTPUTS, INPUTS, RUN, BAND, RUNS, DEPTH, STAGES, launch_pdl,
        )  # fmt: skip
        total = tl.sum(parts, 1)[None, :]
    else:
        if launch_pdl:
            prefetch_weights(matrix, tl.where(held, outputs, 0), 0, INPUTS, DEPTH)
        pdl_wait(launch_pdl)
        total, squares = _multiply_rows(source, rows, rows < tokens, matrix[0], outputs, held, INPUTS, DEPTH)

    if source[2] is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)[:, None]
    if bias is not None:
        total += tl.load(bias + outputs, mask=held, other=0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, ROWS, 2, OWN), 0, 2, 1))
        total = gate * tl.sigmoid(gate) * up
    columns = first + tl.arange(0, OWN)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns, total, mask=(rows < tokens)[:, None] & (columns < WIDTH))
    if stream is not None:
        _write_stream(source[0], source[1], stream, tokens * INPUTS)


@device_function
def _multiply_rows(source, rows, live, values, outputs, held, INPUTS: tl.constexpr, DEPTH: tl.constexpr):
    """Returns [rows, outputs], and the stream's squares in parts. As in `product.py`, the tile is transposed."""
    # Inputs that have the norm's weights but not its division may overflow float16. TF32 has the same precision.
    WIDE: tl.constexpr = source[2] is not None and values.dtype.element_ty == tl.float16
    OPERAND: tl.constexpr = tl.float32 if WIDE else values.dtype.element_ty
    values += outputs[:, None].to(tl.int64) * INPUTS
    total, squares = (
        tl.zeros([outputs.shape[0], rows.shape[0]], tl.float32),
        tl.zeros([DEPTH, rows.shape[0]], tl.float32),
    )
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        weights = tl.load(values + inputs[None, :], mask=held[:, None] & (inputs < INPUTS)[None, :], other=0.0)
        mask = live[None, :] & (inputs < INPUTS)[:, None]
        own, stream = read_inputs(source, rows[None, :], inputs[:, None], mask, INPUTS)
        squares += stream.to(tl.float32) * stream.to(tl.float32)
        total = tl.dot(weights.to(OPERAND), own.to(OPERAND), total, input_precision="tf32" if WIDE else "ieee")
    return tl.trans(total), tl.trans(squares)


@device_function
def _write_stream(x, residual, stream, size):
    """The first programs take a block each."""
    for start in range(tl.program_id(0) * _STREAM_BLOCK, size, tl.num_programs(0) * _STREAM_BLOCK):
        places = start + tl.arange(0, _STREAM_BLOCK)
        inside = places < size
        tl.store(
            stream + places, tl.load(x + places, mask=inside) + tl.load(residual + places, mask=inside), mask=inside
        )
