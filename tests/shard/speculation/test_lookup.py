"""NGRAM drafts only where there is a match."""

import random
from functools import cache

import pytest

from shoal_shard.config.capacity import Capacity
from shoal_shard.config.drafts import DraftShape
from shoal_shard.config.settings import EngineSettings
from shoal_shard.scheduler.batch import Counts
from shoal_shard.scheduler.ngrams import Ngrams
from shoal_shard.scheduler.shape import step_width
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.rank_pool import RankPool, Script


def has_match(tokens):
    return any(tokens[at : at + 2] == tokens[-2:] for at in range(len(tokens) - 2))


def repetitive(seed, **sampling):
    bias = dict.fromkeys(range(259, 263), 100)
    return request(random_prompt(9, seed), 40, temperature=6, seed=seed, logit_bias=bias, **sampling)


def varied(seed, **sampling):
    return request(random_prompt(9, seed), 40, temperature=50, seed=seed, **sampling)


@pytest.fixture(scope="module")
def shard(drafted):
    @cache
    def make(algorithm, tree=False, **settings):
        return LocalShard(drafted.target, context_length=64, **drafted.flags(algorithm, tree) | settings)

    return make


def run_watched(shard, monkeypatch, *messages):
    """The answers, the widths of the steps with decodes, and how many drafts were rejected."""
    stages, widths, scheduler = shard.engine.runner.stages, [], shard.leader.scheduler
    forward, rejected = stages.forward, scheduler.rejected_drafts

    def watch(inputs, token_bucket):
        widths.extend([inputs.width] * bool(inputs.decodes))
        return forward(inputs, token_bucket)

    with monkeypatch.context() as patch:
        patch.setattr(stages, "forward", watch)
        return shard.run(*messages), widths, scheduler.rejected_drafts - rejected


def test_the_host_sees_a_match_exactly_when_the_last_pair_has_occurred_before():
    draw, ngrams, tokens, seen = random.Random(0), Ngrams(), [], set()
    while len(tokens) < 200:
        tokens += draw.choices(range(9), k=draw.randrange(4))
        assert ngrams.ends_in_a_match(tokens) == has_match(tokens)
        seen.add(has_match(tokens))
    assert seen == {False, True}


@pytest.mark.parametrize(
    ("pod", "width"),
    [
        *(([(0, 0)], 1), ([(1, 0)], 1), ([(1, 1)], 4), ([(4, 2)], 4), ([(5, 2)], 1)),
        *(([(1, 1), (1, 0)], 4), ([(1, 1), (2, 0)], 1)),
    ],
)
def test_a_step_is_wide_if_half_of_the_pods_decodes_have_a_match(pod, width):
    counts = tuple(Counts(decodes, 1, 5, matches) for decodes, matches in pod)
    for algorithm, want in ("NGRAM", width), ("STANDALONE", 4):
        assert step_width(counts, Capacity(64, 8, 16, 4, (), DraftShape(algorithm, 3, 1, 4))) == want


@pytest.mark.parametrize("tree", [False, True])
def test_without_a_match_every_step_is_plain_and_nothing_is_counted(shard, monkeypatch, tree):
    message = varied(1)
    (answer,), widths, rejected = run_watched(shard("NGRAM", tree, disable_cuda_graph=True), monkeypatch, message)
    tokens = [*message.prompt_ids, *answer.tokens]
    assert not any(has_match(tokens[:end]) for end in range(len(tokens)))
    assert (widths, answer.accepted, rejected) == ([1] * 39, [False] * 40, 0)


def test_the_counts_are_those_of_a_lookup_by_hand(shard, monkeypatch):
    """The second request fills the wide steps without a match, and so adds nothing."""
    shard = shard("NGRAM", disable_cuda_graph=True, disable_overlap_schedule=True)
    (answer, other), widths, rejected = run_watched(shard, monkeypatch, message := repetitive(2), varied(1))
    whole, accepted, checked, wide = [*message.prompt_ids, *answer.tokens], [False], 0, 0
    while len(accepted) < len(answer.tokens):
        known, run = whole[: len(message.prompt_ids) + len(accepted)], 0
        if has_match(known):
            size = max(
                size for size in range(2, 9) if any(known[:end][-size:] == known[-size:] for end in range(len(known)))
            )
            start = max(end for end in range(len(known)) if known[:end][-size:] == known[-size:])
            drafts, rest = (known[start:] * 3)[:3], whole[len(known) :]
            while run < min(3, len(rest)) and drafts[run] == rest[run]:
                run += 1
            checked, wide = checked + 3, wide + 1
        accepted += [True] * run + [False]
    assert answer.accepted == accepted[:40] and any(accepted) and not any(other.accepted)
    assert rejected == checked - sum(accepted) and widths.count(4) == wide


@pytest.mark.parametrize("tree", [False, True])
def test_steps_of_both_widths_give_the_plain_tokens_and_scores(shard, tree):
    extras = {"logprobs": True}, {"grammar": "start: /( [a-z]){60}/", "stop_token_ids": [2]}, {}
    messages = [*(repetitive(seed, **extra) for seed, extra in enumerate(extras)), varied(1, logprobs=True)]
    drafting = shard("NGRAM", tree, record_cpu_graphs=True, cuda_graph_bs=(4,), chunked_prefill_size=8)
    answers = drafting.run(*messages)
    for got, want in zip(answers, shard(None).run(*messages), strict=True):
        assert got.tokens == want.tokens and len(got.accepted) == len(got.tokens)
        assert [each.logprob for each in got.scores] == pytest.approx([each.logprob for each in want.scores], abs=1e-3)
    assert any(any(answer.accepted) for answer in answers)


@pytest.mark.slow
def test_a_pod_agrees_on_the_width_when_only_one_shard_has_matches(drafted, shard):
    want = shard(None).run(first := repetitive(2), second := varied(1))
    flags = drafted.flags("NGRAM") | {"tp": 4, "dp": 2, "enable_dp_attention": True, "context_length": 64}
    with RankPool() as ranks:
        settings = EngineSettings(str(drafted.target), device="cpu", max_running_requests=4, **flags)
        answers, loads, _ = ranks.run(settings, [Script({0: [first]}), Script({0: [second]})])
    assert [answers[each.id].tokens for each in (first, second)] == [each.tokens for each in want]
    assert sorted(bool(load.accepted_drafts + load.rejected_drafts) for load in loads) == [False, True]
