"""The choice between Triton and FlashInfer. On the CPU, a stand-in follows FlashInfer's documented page lists."""

import sys
import threading
from dataclasses import replace
from types import SimpleNamespace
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
from shoal_kernels.interface import AttentionShape, FlashInferError, WorkLimits
from tests.kernels.inputs import assert_near, exact_attention, ints, make_attention_inputs, make_batch

gpu = pytest.importorskip("shoal_kernels.attention.gpu")

SHAPE = AttentionShape(2, 1, 64, 0.1, 10)


class PrefillWrapper:
    def __init__(self, scratch, layout, **options):
        assert layout == "NHD"

    def plan(
        self, query_starts, page_starts, pages, last_lengths, heads, kv_heads, dim, page_size, *, causal, **options
    ):
        assert causal
        assert {each.dtype for each in (query_starts, page_starts, pages, last_lengths)} == {torch.int32}
        self.scale, self.left = options["sm_scale"], options["window_left"]
        self.requests = [
            (slice(*query_starts[i : i + 2]), pages[slice(*page_starts[i : i + 2])], page_size - int(last))
            for i, last in enumerate(last_lengths)
        ]

    def run(self, queries, cache, out):
        for tokens, pages, unused in self.requests:
            keys, values = (part[pages].flatten(0, 1)[: -unused or None].transpose(0, 1) for part in cache)
            own, index = queries[tokens].transpose(0, 1), torch.arange(keys.shape[1])
            behind = index[-own.shape[1] :, None] - index
            scores = (own.float() @ keys.float().mT * self.scale).masked_fill(
                (behind < 0) | (behind > self.left), -torch.inf
            )
            out[tokens] = (scores.softmax(2) @ values.float()).transpose(0, 1)


class DecodeWrapper(PrefillWrapper):
    def plan(self, page_starts, *rest, **options):
        super().plan(ints(range(len(page_starts))), page_starts, *rest, causal=True, **options)


@pytest.fixture
def stand_in(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("Triton takes CPU tensors only under its interpreter")
    library = SimpleNamespace(
        __version__="1",
        BatchPrefillWithPagedKVCacheWrapper=PrefillWrapper,
        BatchDecodeWithPagedKVCacheWrapper=DecodeWrapper,
    )
    monkeypatch.setitem(sys.modules, "flashinfer", library)
    monkeypatch.setattr(torch.cuda, "Event", Mock)
    monkeypatch.setattr(gpu, "compile_triton", Mock())


def warmed(verdicts):
    attention = gpu.GpuAttention(verdicts)
    attention.warm_up(SHAPE, torch.zeros(2, 3, 16, 1, 64, dtype=torch.float16), torch.float16)
    return attention


def assert_serves(attention):
    batch = replace(make_batch("cpu", decode=[16, 33], prefill=[(5, 32), (17, 17)]), decode_kv_lengths=(16, 33))
    queries, cache = make_attention_inputs(batch, SHAPE, torch.float16)
    assert_near(attention.plan(batch, SHAPE, cache)(queries, cache), exact_attention(batch, SHAPE, queries, cache))


def test_a_step_follows_the_nearest_case():
    verdicts = {case: case.query_length >= 1024 for case in cases_to_measure(8192)}
    assert prefers_flashinfer(verdicts, "prefill", [3000, 10], [3000, 10])
    assert not prefers_flashinfer(verdicts, "prefill", [60], [5000])
    assert not prefers_flashinfer(verdicts, "decode", [1] * 2000, [1024] * 2000)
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


def test_without_verdicts_flashinfer_is_neither_imported_nor_planned_for(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    assert_serves(warmed({}))
    limits = WorkLimits(torch.float16, 64, 64, 1, 1, 100)
    without, with_it = (gpu.GpuAttention(each).workspace_bytes(SHAPE, limits) for each in ({}, flashinfer_throughout()))
    assert with_it - without > 128 << 20


def test_flashinfer_serves_the_phases_that_it_is_given(stand_in, monkeypatch):
    monkeypatch.setattr(gpu, "plan_triton", triton := Mock(wraps=gpu.plan_triton))
    assert_serves(warmed(flashinfer_throughout()))
    assert not triton.called
    monkeypatch.setattr(DecodeWrapper, "plan", Mock(side_effect=AssertionError))
    assert_serves(warmed({Case("decode", 1, 1, 20): False, Case("prefill", 1, 4, 20): True}))
    assert [call.args[0] for call in triton.call_args_list] == ["decode"]


def test_two_modules_are_built_side_by_side(stand_in, monkeypatch):
    both_building, built, plan = threading.Barrier(2, timeout=30), set(), PrefillWrapper.plan

    def build_and_plan(wrapper, *arguments, **options):
        if type(wrapper) not in built:
            built.add(type(wrapper))
            both_building.wait()
        plan(wrapper, *arguments, **options)

    monkeypatch.setattr(gpu.flashinfer, "has_two_modules", lambda _: True)
    monkeypatch.setattr(PrefillWrapper, "plan", build_and_plan)
    with torch.inference_mode():
        warmed(flashinfer_throughout())
    assert len(built) == 2


def test_a_build_error_is_kept_whole(stand_in, monkeypatch):
    log = "Ninja build failed. Ninja output:\n[1/9] nvcc ...\nnvcc fatal   : Unsupported gpu architecture 'compute_120'"
    monkeypatch.setattr(PrefillWrapper, "plan", Mock(side_effect=RuntimeError(log)))
    with pytest.raises(FlashInferError) as caught:
        warmed(flashinfer_throughout())
    assert log in str(caught.value)


def test_a_fault_of_the_card_is_not_taken_for_a_build_error(stand_in, monkeypatch):
    monkeypatch.setattr(PrefillWrapper, "plan", Mock(side_effect=torch.AcceleratorError("an illegal memory access")))
    with pytest.raises(torch.AcceleratorError):
        warmed(flashinfer_throughout())


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 100])
def test_the_real_flashinfer_agrees_with_triton(device, window):
    pytest.importorskip("flashinfer")
    shape, library = AttentionShape(32, 8, 128, 0.088, window), gpu.flashinfer.FlashInferAttention(device)
    cache = torch.zeros(2, 1024, 16, 8, 128, dtype=torch.bfloat16, device=device)
    for case in cases_to_measure(1024):
        gpu.measure.cross_check(gpu.plan_triton, library.plan, case, shape, cache)
