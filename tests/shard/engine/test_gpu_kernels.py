"""Whole small models on the GPU's kernels: under Triton's interpreter, and on a card where there is one."""

from dataclasses import replace

import pytest
import torch

from shoal_kernels.linear.tiles import ruled_tile
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.interpreter import ChainWatch, hasten_interpreter
from tests.support.models import FAMILIES, reference_logits

gpu = pytest.importorskip("shoal_kernels.gpu")

SMALL = {"context_length": 256, "max_total_tokens": 2048}


def assert_interpreted_as_plain(monkeypatch, tokens, **options):
    if torch.cuda.is_available():
        pytest.skip("Triton takes CPU tensors only under its interpreter")
    hasten_interpreter(monkeypatch)
    want, fused = tokens(), []

    def select(*_, **__):
        fused.append(gpu.GpuKernels(**options))
        return fused[-1]

    monkeypatch.setattr("shoal_shard.memory.footprint.select_kernels", select)
    # There is nothing to compile, and the interpreter would spend minutes on it.
    monkeypatch.setattr(gpu.GpuKernels, "warm_up", lambda *_, **__: None)
    monkeypatch.setattr("shoal_shard.proof.proof.list_trials", lambda *_: [])
    monkeypatch.setattr("shoal_shard.engine.startup.warm_up", lambda *_, **__: 1.0)
    assert tokens() == want
    assert fused


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_the_interpreted_kernels_give_the_plain_ones_tokens(small_model, monkeypatch, family):
    def tokens():
        settings = {"context_length": 32, "chunked_prefill_size": 18, "max_running_requests": 2}
        shard = LocalShard(small_model(family, num_hidden_layers=2), disable_cuda_graph=True, **settings)
        answers = shard.run(request(random_prompt(20), 3), request(random_prompt(3), 2, temperature=1, seed=7))
        return [answer.tokens for answer in answers]

    assert_interpreted_as_plain(monkeypatch, tokens)


class WideTiles(dict):
    """A table that spares the interpreter the many small programs of one token's products."""

    def get(self, product, default=None):
        return replace(ruled_tile(product), outputs=256) if product.tokens == 1 else default


def test_the_interpreted_kernels_fused_and_chained_draft_and_accept_a_tree_as_the_plain_ones_do(drafted, monkeypatch):
    def tokens():
        settings = {"context_length": 32, "max_running_requests": 1, "disable_overlap_schedule": True}
        settings |= drafted.flags("NEXTN") | {"speculative_num_steps": 2, "speculative_eagle_topk": 2}
        (answer,) = LocalShard(drafted.target, disable_cuda_graph=True, **settings).run(request(random_prompt(3), 3))
        assert any(answer.accepted)
        return answer.tokens, answer.accepted

    watch = ChainWatch(monkeypatch)
    assert_interpreted_as_plain(monkeypatch, tokens, fused_projections=True, dependent_launch=True, tiles=WideTiles())
    assert "_fused_linear" in watch.kernels


def assert_replayed_as_eager(folder, device="cuda", **settings):
    """Returns the replayed answers."""

    def answers(**more):
        shard = LocalShard(folder, device, dtype="float32", **SMALL, **settings, **more)
        return shard.run(*(request(random_prompt(5 + 20 * index), 30 - 5 * index, logprobs=True) for index in range(5)))

    found = answers()
    for replayed, eager in zip(found, answers(disable_cuda_graph=True), strict=True):
        assert (replayed.tokens, replayed.accepted) == (eager.tokens, eager.accepted)
        want = [score.logprob for score in eager.scores]
        assert [score.logprob for score in replayed.scores] == pytest.approx(want, abs=1e-3)
    return found


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_graphs_give_the_eager_tokens(small_model, family):
    assert_replayed_as_eager(small_model(family))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("flag", ["enable_fused_projections", "enable_dependent_launch"])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_fusing_and_chaining_leave_the_tokens_as_they_are(small_model, family, flag):
    if flag == "enable_dependent_launch" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90 or later")
    usual, flagged = (assert_replayed_as_eager(small_model(family), **flags) for flags in ({}, {flag: True}))
    assert [answer.tokens for answer in flagged] == [answer.tokens for answer in usual]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("algorithm", ["NEXTN", "STANDALONE", "NGRAM"])
def test_replayed_graphs_accept_the_eager_drafts(drafted, algorithm, tree):
    answers = assert_replayed_as_eager(drafted.target, **drafted.flags(algorithm, tree))
    # Random tokens seldom repeat, so a lookup may find nothing.
    assert algorithm == "NGRAM" or any(any(answer.accepted) for answer in answers)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_in_bfloat16_are_near_those_of_transformers(small_model, family):
    """Transformers is fed the shard's own tokens, so one different choice does not spoil the rest."""
    folder, prompt = small_model(family), random_prompt(100)
    shard = LocalShard(folder, "cuda", dtype="bfloat16", chunked_prefill_size=48, **SMALL)
    (answer,) = shard.run(request(prompt, 40, logprobs=True, prompt_logprobs=True))
    tokens = prompt + answer.tokens
    want = reference_logits(folder, tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
    errors = (torch.tensor([score.logprob for score in answer.prompt_scores + answer.scores]) - want).abs()
    # Rounding can send a token to another expert, so single errors may be large. A wrong kernel is off by about 3.
    for phase in errors.split([len(prompt) - 1, len(answer.tokens)]):
        assert phase.median() < 0.2
        assert phase.mean() < 0.5
