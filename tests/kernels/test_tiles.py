"""A table of measured tiles, and the search that fills it."""

from dataclasses import replace

import pytest
import torch

from shoal_kernels.linear.tiles import Tile, can_take, choose_tile, describe, ruled_tile
from shoal_shard.tuning.timing import Deadline
from tests.kernels.inputs import assert_near
from tests.kernels.weights import random_matrix

search = pytest.importorskip("shoal_shard.tuning.tiles").search

PRODUCT = describe("split", random_matrix("int4-32", (40, 512), None, "meta"), torch.float16, 16)
TILE = Tile(16, 32, 64, 2, 3, splits=5)


def test_a_measured_tile_serves_only_its_own_product():
    assert choose_tile({PRODUCT: TILE}, PRODUCT) == TILE != ruled_tile(PRODUCT)
    assert choose_tile({PRODUCT: TILE}, other := replace(PRODUCT, tokens=64)) == ruled_tile(other)


def test_a_measured_tile_gives_the_product_and_is_planned_for_without_the_card(fused, twin, device):
    kernels = type(fused)(tiles={PRODUCT: TILE})
    x, matrix = torch.randn(3, 512, device=device).half(), random_matrix("int4-32", (40, 512), None, device)
    assert_near(kernels.linear(x, matrix, None), twin.linear(x, matrix, None))  # Its last split has no step.
    assert kernels.linear_workspace_bytes(matrix, 3, torch.float16) == 3 * 5 * 40 * 4


@pytest.mark.parametrize("change", [{"rows": 32}, {"outputs": 48}, {"inputs": 32}, {"warps": 0}, {"splits": 17}])
def test_a_kernel_cannot_take_every_tile(change):
    assert can_take(PRODUCT, TILE) and not can_take(PRODUCT, replace(TILE, **change))


def time_s(tile):
    return 1 + abs(tile.outputs - 16) / 16 + abs(tile.stages - 6) + abs(tile.splits - 4) + 9 * (tile.rows != 16)


def test_the_search_follows_each_size_to_its_best():
    best, timing = search(PRODUCT, time_s, Deadline(float("inf")))
    assert (best.outputs, best.stages, best.splits) == (16, 6, 4) and can_take(PRODUCT, best)
    assert (timing.before_s, timing.after_s) == (time_s(ruled_tile(PRODUCT)), 1)


def test_the_search_stops_at_its_deadline():
    deadline = Deadline(0)
    assert search(PRODUCT, time_s, deadline)[0] == ruled_tile(PRODUCT)
    assert deadline.unfinished == ["tiles"]
