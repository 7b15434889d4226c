"""The GPU set's bounds on memory, against what its launch code allocates for real models."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shoal_kernels.interface import AttentionShape, LatentShape, Routing, WorkLimits
from tests.kernels.inputs import make_batch
from tests.kernels.weights import random_experts, random_matrix

TOKEN_COUNTS = 1, 16, 64, 65, 512, 4096


class Allocations(TorchDispatchMode):
    live_bytes = peak_bytes = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and operation._schema.returns[0].alias_info is None:
            self._count(result.nbytes)
            weakref.finalize(result.untyped_storage(), self._count, -result.nbytes)
        return result

    def _count(self, change_bytes):
        self.live_bytes += change_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def scratch_bytes(run, *arguments):
    with Allocations() as allocations:
        result = run(*arguments)
    return allocations.peak_bytes - result.nbytes


def empty(*size):
    return torch.empty(size, dtype=torch.bfloat16, device="meta")


@pytest.fixture
def idle(fused, monkeypatch):
    """The GPU set with its launches left out."""
    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr("shoal_kernels.float8.card_has_float8", lambda: True)
    return fused


@pytest.mark.parametrize("form", ["int4-128", "sorted-128", "fp8-128-128"])
def test_a_product_stays_within_the_bound_for_any_larger_count(idle, form):
    matrix, most_bytes = random_matrix(form, (2112, 7168), None, "meta"), 0
    for tokens in TOKEN_COUNTS:
        most_bytes = max(most_bytes, scratch_bytes(idle.linear, empty(tokens, 7168), matrix, None))
        assert 0 < most_bytes <= idle.linear_workspace_bytes(matrix, tokens, torch.bfloat16)


@pytest.mark.parametrize("form", ["plain", "fp8-128-128"])
def test_experts_stay_within_their_bound(idle, form):
    experts, router = random_experts(form, 256, 128, 7168, torch.bfloat16, "meta"), empty(256, 7168)
    routing = Routing(8, "softmax", True)
    for tokens in TOKEN_COUNTS:
        used = scratch_bytes(
            lambda x: idle.experts_mlp(x, experts, *idle.route(x, router, None, routing)), empty(tokens, 7168)
        )
        assert 0 < used <= idle.experts_workspace_bytes(experts, routing.top_k, tokens, torch.bfloat16)


@pytest.mark.parametrize("heads", [8, 128])
@pytest.mark.parametrize("prefill", [[(4096, 65536)], [(100, 65536)] * 8, [(300, 9000)] * 12])
def test_latent_attention_stays_within_its_bound(idle, heads, prefill):
    shape = AttentionShape(heads, 1, 576, 0.1, None, LatentShape(512, 64, 128, 128))
    batch, cache = make_batch("meta", [16] * 64, prefill=prefill), empty(1, 9000, 16, 1, 576)
    inputs = empty(len(batch.positions), heads, 192), empty(heads, 256, 512), cache
    limits = WorkLimits(torch.bfloat16, 65536, len(batch.positions), decode_tokens=64, draws=1, vocab_size=1)
    used = scratch_bytes(lambda: idle.plan_latent_attention(batch, shape, cache)(*inputs))
    assert 0 < used <= idle.workspace_bytes(shape, limits)
