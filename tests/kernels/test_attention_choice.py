"""The choice between Triton and FlashInfer."""

import sys
import threading
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from shoal_kernels.attention.choice import (
    Case,
    cases_to_measure,
    flashinfer_throughout,
    host_lengths,
    prefers_flashinfer,
)
from shoal_kernels.interface import AttentionShape, WorkLimits
from shoal_shard.config.capacity import Capacity
from tests.kernels.inputs import assert_near, exact_attention, make_attention_inputs, make_batch
from tests.support.card import sized

gpu = pytest.importorskip("shoal_kernels.attention.gpu")
cases_within = pytest.importorskip("shoal_shard.tuning.attention").cases_within

SHAPE = AttentionShape(2, 1, 64, 0.1, 10)


@pytest.fixture
def wrappers(card, monkeypatch):
    """FlashInfer's for prefill and for decode."""
    monkeypatch.setattr(gpu, "compile_triton", Mock())
    library = pytest.importorskip("flashinfer")
    return library.BatchPrefillWithPagedKVCacheWrapper, library.BatchDecodeWithPagedKVCacheWrapper


def warmed(wins):
    attention = gpu.GpuAttention(wins)
    attention.warm_up(SHAPE, torch.zeros(2, 3, 16, 1, 64, dtype=torch.float16, device="cuda"), torch.float16)
    return attention


def assert_serves(attention):
    batch = replace(make_batch("cuda", decode=[16, 33], prefill=[(5, 32), (17, 17)]), decode_kv_lengths=(16, 33))
    queries, cache = make_attention_inputs(batch, SHAPE, torch.float16)
    assert_near(attention.plan(batch, SHAPE, cache)(queries, cache), exact_attention(batch, SHAPE, queries, cache))


def test_a_step_follows_the_nearest_case():
    wins = {case: case.query_length >= 1024 for case in cases_to_measure(8192)}
    assert prefers_flashinfer(wins, "prefill", [3000, 10], [3000, 10])
    assert not prefers_flashinfer(wins, "prefill", [60], [5000])
    assert not prefers_flashinfer(wins, "decode", [1] * 2000, [1024] * 2000)
    assert not prefers_flashinfer({}, "prefill", [3000], [3000])
    assert max(case.query_length for case in cases_to_measure(16)) == 16


def test_only_plain_decodes_of_known_length_can_leave_triton():
    known = replace(make_batch("cpu", decode=[5, 9]), decode_kv_lengths=(5, 9))
    assert host_lengths("decode", known) == ((1, 1), (5, 9))
    for change in ({"decode_kv_lengths": None}, {"decode_kv_lengths": (5, 0)}, {"decode_width": 2}, {"tree": Mock()}):
        assert host_lengths("decode", replace(known, **change)) == ((), ())


def test_flashinfer_may_not_split_keys_where_its_scratch_could_overflow():
    # With 64 heads over 8 on an H100's 132 multiprocessors, its prefill plan can ask for 138 MB.
    assert not gpu.flashinfer.splits_fit(AttentionShape(64, 8, 128, 0.1, None), 128)
    assert gpu.flashinfer.splits_fit(AttentionShape(32, 8, 128, 0.1, None), 128)


def test_without_wins_flashinfer_is_neither_imported_nor_planned_for(card, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert_serves(warmed({}))
    limits = WorkLimits(torch.float16, 64, 64, 1, 1, 100)
    without, with_it = (gpu.GpuAttention(each).workspace_bytes(SHAPE, limits) for each in ({}, flashinfer_throughout()))
    assert with_it - without > 128 << 20


@pytest.mark.slow
def test_flashinfer_serves_the_phases_that_it_is_given(wrappers, monkeypatch):
    monkeypatch.setattr(gpu, "plan_triton", triton := Mock(wraps=gpu.plan_triton))
    assert_serves(warmed(flashinfer_throughout()))
    assert not triton.called
    monkeypatch.setattr(wrappers[1], "plan", Mock(side_effect=AssertionError))
    assert_serves(warmed({Case("decode", 1, 1, 20): False, Case("prefill", 1, 4, 20): True}))
    assert [call.args[0] for call in triton.call_args_list] == ["decode"]


@pytest.mark.slow
def test_flashinfer_keeps_several_plans_of_one_shape_apart(wrappers):
    attention = warmed(flashinfer_throughout())
    batch = replace(make_batch("cuda", decode=[16, 33], prefill=[(5, 32)]), decode_kv_lengths=(16, 33))
    queries, cache = make_attention_inputs(batch, SHAPE, torch.float16)
    batches = [replace(batch, page_table=batch.page_table.roll(shift, 1)) for shift in range(3)]
    for each, attend in [(each, attention.plan(each, SHAPE, cache)) for each in batches]:
        assert_near(attend(queries, cache), exact_attention(each, SHAPE, queries, cache))


@pytest.mark.slow
@pytest.mark.simulated_gpu
def test_hoppers_two_modules_are_built_side_by_side(wrappers, monkeypatch):
    both_building = threading.Barrier(2, timeout=60)
    for wrapper in wrappers:
        monkeypatch.setattr(wrapper, "plan", lambda *_, **__: both_building.wait())
    warmed(flashinfer_throughout())
    assert not both_building.broken


@pytest.mark.slow
def test_a_fault_of_the_card_is_not_taken_for_a_build_error(wrappers, monkeypatch):
    monkeypatch.setattr(wrappers[0], "plan", Mock(side_effect=torch.AcceleratorError("an illegal memory access")))
    with pytest.raises(torch.AcceleratorError):
        warmed(flashinfer_throughout())


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 100])
def test_flashinfer_agrees_with_triton(device, window):
    pytest.importorskip("flashinfer")
    heads, longest = sized((32, 8192), (4, 160))
    shape = AttentionShape(heads, heads // 4, 128, 0.088, window)
    library = gpu.flashinfer.FlashInferAttention(device)
    cache = torch.zeros(2, longest // 8, 16, shape.kv_heads, 128, dtype=torch.bfloat16, device=device)
    for case in cases_within(Capacity(longest, sized(128, 3), min(longest, 1024), 16, ())):
        gpu.measure.cross_check(gpu.plan_triton, library.plan, case, shape, cache)
