"""Faults that the CPU back end cannot show, planted in a whole shard. Each must fail on the simulated card."""

from functools import cache
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from shoal_shard.engine import transfer
from shoal_shard.layers.rotary import Rotary
from shoal_shard.parallel import group
from tests.support.card.faults import CardFault
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.models import reference_greedy

pytestmark = [pytest.mark.gpu, pytest.mark.simulated_gpu, pytest.mark.slow]
PROMPTS = random_prompt(20), random_prompt(5)


@pytest.fixture
def serve(small_model):
    folder = small_model("qwen3", num_hidden_layers=1)

    def serve():
        sizes = {"context_length": 32, "max_running_requests": 2, "chunked_prefill_size": 8}
        answers = LocalShard(folder, "cuda", dtype="float32", **sizes).run(*(request(each, 6) for each in PROMPTS))
        assert [each.tokens for each in answers] == [reference_greedy(folder, each, 6) for each in PROMPTS], "tokens"

    return serve


def before(monkeypatch, owner, name, fault):
    """Calls `fault` with the arguments of each call of the function."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: (fault(*given), function(*given, **more))[1])


def test_without_a_fault_the_tokens_are_right(serve):
    serve()


def test_a_tensor_left_on_the_cpu(serve, monkeypatch):
    build = Rotary.__init__

    def forgetful(self, *arguments):
        build(self, *arguments)
        self.cos_sin = self.cos_sin if self.cos_sin.is_meta else self.cos_sin.cpu()

    monkeypatch.setattr(Rotary, "__init__", forgetful)
    with pytest.raises(CardFault, match="_rope_and_store on cuda:0 gets a tensor on cpu"):
        serve()


@pytest.mark.parametrize(
    "fault",
    [lambda x: x.max().item(), lambda x: x.tolist(), lambda x: x[x > 0], lambda x: x.new_tensor([1]), lambda x: x[[0]]],
    ids=["item", "tolist", "a mask", "a constant", "a list of indices"],
)
def test_a_host_read_or_copy_in_a_capture(serve, monkeypatch, fault):
    from shoal_kernels.swiglu import gpu

    before(monkeypatch, gpu, "swiglu", fault)
    with pytest.raises(CardFault, match=r"not permitted during a capture, at card/test_planted_faults.py:\d+"):
        serve()


def test_a_pinned_buffer_that_is_reused(serve, monkeypatch):
    monkeypatch.setattr(transfer, "_staging", cache(transfer._staging))
    with pytest.raises(CardFault, match=r"pinned memory was changed .* queued at engine/transfer.py"):
        serve()


def test_a_download_that_is_not_waited_for(serve, monkeypatch):
    """After warm-up, which would otherwise be the one to find its results spoilt."""
    before(monkeypatch, LocalShard, "run", lambda *_: monkeypatch.setattr(torch.cuda.Event, "synchronize", Mock()))
    with pytest.raises(AssertionError, match="tokens"):
        serve()


def test_a_collective_that_is_not_waited_for(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ranks = group.Group(0, 2, dist.new_subgroups_by_enumeration([[0]], backend="nccl")[0].group_name)
        assert (ranks.all_reduce(torch.ones(1, device="cuda")) + 1).item() == 2
        monkeypatch.setattr(group._collectives, "wait_tensor", lambda x: x)
        with pytest.raises(CardFault, match="add does not wait for the collective"):
            ranks.all_reduce(torch.ones(1, device="cuda")) + 1
    finally:
        dist.destroy_process_group()


def test_a_graphs_input_that_is_freed(serve, monkeypatch):
    """As happens to a cached constant when a cache drops it."""
    from shoal_kernels.swiglu import gpu

    one = cache(lambda: torch.ones(1, device="cuda"))
    before(monkeypatch, gpu, "swiglu", lambda x: x.mul_(one()))
    before(monkeypatch, LocalShard, "run", lambda *_: one.cache_clear())
    with pytest.raises(CardFault, match="a graph uses memory that has been freed"):
        serve()
