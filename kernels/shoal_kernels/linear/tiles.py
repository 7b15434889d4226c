"""Tile sizes for products with a matrix. They follow from a class of token counts and from the layer's fixed sizes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal_kernels.matrix import Fp8Matrix, Int4Matrix, Matrix

# A class holds the token counts up to its size, and the last one holds all the rest too.
CLASS_SIZES = (16, 64, 512, 4096)
WARM_UP_TOKEN_COUNTS = (*CLASS_SIZES[:-1], CLASS_SIZES[-2] + 1)


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# For 16-bit activations. Each fits the 99 KiB of shared memory that the smallest supported cards give a program.
TILES = (Tile(16, 64, 128, 4, 4), Tile(64, 64, 64, 4, 4), Tile(128, 128, 64, 8, 3))


def class_size(tokens: int) -> int:
    return next((size for size in CLASS_SIZES if tokens <= size), CLASS_SIZES[-1])


def choose_tile(matrix: Matrix, dtype: torch.dtype, rows: int) -> Tile:
    """For about `rows` rows of activations."""
    tile = next((each for each in TILES if rows <= each.rows), TILES[-1])
    if dtype.itemsize == 4:  # Without the tensor cores, a larger tile spills registers.
        tile = Tile(min(tile.rows, 32), 64, 32, 4, 2)
    if isinstance(matrix, Fp8Matrix):
        # A step along the inputs must stay within one scale. Its product is held beside the total until it is scaled,
        # so more rows would spill registers.
        inputs = min(matrix.block_inputs, 32 if dtype.itemsize == 4 else 128)
        return replace(tile, rows=min(tile.rows, 64), inputs=inputs)
    if isinstance(matrix, Int4Matrix) and matrix.input_groups is not None:  # Every weight brings a scale and a zero.
        return replace(tile, inputs=min(tile.inputs, 64), stages=2)
    return tile


def slim(tile: Tile, matrix: Matrix) -> Tile:
    """For a few rows where the inputs cannot be split: twice the programs, each with more loads under way."""
    if tile.rows > TILES[0].rows or tile.stages < TILES[0].stages:
        return tile
    return replace(tile, outputs=32, warps=2, stages=5 if isinstance(matrix, Tensor) else 8)
