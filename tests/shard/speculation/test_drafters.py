"""Verification hides a broken draft, so these tests look at the drafts themselves."""

from functools import cache

import pytest
import torch

from shoal.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from shoal_shard.engine.graphs import Capture
from shoal_shard.engine.warmup import warm_up
from shoal_shard.errors import LaunchError
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.models import reference_draft_logits, reference_greedy, reference_logits
from tests.support.quantized import gptq, save_quantized

PROMPT = random_prompt(41)
KINDS = [(algorithm, tree) for algorithm in ("NEXTN", "STANDALONE", "NGRAM") for tree in (False, True)]


@pytest.fixture(scope="module")
def shard(drafted):
    @cache
    def make(algorithm, tree=False, **settings):
        return LocalShard(drafted.target, context_length=128, **drafted.flags(algorithm, tree) | settings)

    return make


def draft_logits(shard, message, others=()):
    """The draft model's logits for the first draft after each root of `message`, by the root's position."""
    stages, seen = shard.engine.runner.stages, {}
    drafter = stages.decoding.drafter
    children = drafter._children

    def watch(beam, rows, positions, drafts):
        if (drafts < 0).all():
            for hidden, row, position in zip(beam.hidden, rows.tolist(), positions.tolist(), strict=True):
                if stages.table.tokens[row, : len(message.prompt_ids)].tolist() == message.prompt_ids:
                    seen[position] = drafter._model.logits(hidden)[0]
        return children(beam, rows, positions, drafts)

    drafter._children = watch
    try:
        *_, answer = shard.run(*others, message)
    finally:
        del drafter._children
    return answer, seen


@pytest.mark.parametrize(("algorithm", "tree"), KINDS)
def test_drafts_do_not_change_the_tokens_and_some_but_not_all_are_accepted(drafted, shard, algorithm, tree):
    prompt = PROMPT + reference_greedy(drafted.target, PROMPT, 20) + PROMPT[-6:]  # Something for NGRAM to find.
    (answer,) = shard(algorithm, tree).run(request(prompt, 128 - len(prompt)))
    assert answer.tokens == reference_greedy(drafted.target, prompt, 128 - len(prompt))
    steps = len(answer.tokens) - sum(answer.accepted)
    assert 3 <= sum(answer.accepted) < 2.8 * steps


def test_a_chain_is_accepted_exactly_as_far_as_the_draft_model_agrees(drafted, shard):
    (answer,) = shard("STANDALONE").run(request(PROMPT, 40))
    guesses = reference_logits(drafted.smaller, PROMPT + answer.tokens).argmax(1)[len(PROMPT) - 1 :].tolist()
    want, run = [False], 0
    for guess, token in list(zip(guesses, answer.tokens, strict=False))[1:]:
        want.append(run < 3 and guess == token)
        run = run + 1 if want[-1] else 0
    assert answer.accepted == want


@pytest.mark.parametrize("algorithm", ["NEXTN", "STANDALONE"])
def test_a_tree_gets_further_in_a_step_than_a_chain(shard, algorithm):
    messages = [request(random_prompt(20, seed), 50) for seed in range(8)]
    chain, tree = (sum(sum(each.accepted) for each in shard(algorithm, tree).run(*messages)) for tree in (False, True))
    assert tree > chain


@pytest.mark.parametrize("algorithm", ["NEXTN", "STANDALONE"])
def test_drafts_share_the_targets_noise_so_they_are_accepted_at_high_temperature(shard, algorithm):
    answers = shard(algorithm).run(*(request(PROMPT, 30, temperature=50, seed=seed) for seed in range(4)))
    assert len({token for answer in answers for token in answer.tokens}) > 90
    assert sum(sum(answer.accepted) for answer in answers) > 70  # Of at most 88.


@pytest.mark.parametrize(("algorithm", "tree"), KINDS[:4])
def test_draft_logits_are_transformers_through_chunks_padding_prefix_hits_and_preemption(
    drafted, shard, algorithm, tree
):
    message = request(PROMPT, 50, temperature=0.7, seed=3)
    calm, seen_calmly = draft_logits(shard(algorithm, tree), message)
    if algorithm == "NEXTN":
        want = dict(enumerate(reference_draft_logits(drafted.target, PROMPT + calm.tokens), start=2))
    else:
        want = dict(enumerate(reference_logits(drafted.smaller, PROMPT + calm.tokens), start=1))

    def check(seen):
        assert max(seen) > len(PROMPT) + 44
        for position in seen.keys() & want.keys():
            torch.testing.assert_close(seen[position], want[position], atol=1e-3, rtol=1e-3)

    check(seen_calmly)
    busy = shard(algorithm, tree, chunked_prefill_size=16, max_total_tokens=144, page_size=8, cuda_graph_bs=(8,))
    # Its first 32 tokens are the same, and NextN's KV for the last of them depends on the next, which is not.
    busy.run(request([*PROMPT[:32], 7, 8, 9], 2))
    for others, cached_tokens in (([], 24 if algorithm == "NEXTN" else 32), ([], 40), ([request([5] * 30, 90)], 40)):
        answer, seen = draft_logits(busy, message, others)
        assert (answer.tokens, answer.cached_tokens) == (calm.tokens, cached_tokens)
        assert bool(busy.load.preemptions) == bool(others)
        assert others or answer.accepted == calm.accepted
        check(seen)


@pytest.mark.parametrize("algorithm", ["NEXTN", "STANDALONE"])
def test_a_stop_token_or_the_length_cap_inside_an_accepted_run_ends_the_request_there(shard, algorithm):
    shard = shard(algorithm)
    (whole,) = shard.run(request(PROMPT, 60, temperature=50, seed=1))
    at = next(at for at in range(60) if all(whole.accepted[at : at + 3]) and whole.tokens.index(whole.tokens[at]) == at)
    stop = [whole.tokens[at]]
    cut = shard.run(
        *(request(PROMPT, cap, temperature=50, seed=1, stop_token_ids=stop) for cap in (at + 2, at + 1, at))
    )
    assert [(answer.tokens, answer.accepted, answer.finish.reason) for answer in cut] == [
        (whole.tokens[:length], whole.accepted[:length], reason)
        for length, reason in ((at + 1, FINISH_REASON_STOP), (at + 1, FINISH_REASON_STOP), (at, FINISH_REASON_LENGTH))
    ]


def test_warm_up_gives_the_drafts_head_each_class_of_sizes_that_kernels_compile_for(drafted, monkeypatch):
    flags = drafted.flags("STANDALONE") | {"context_length": 16, "cuda_graph_bs": (8,)}
    runner, sizes = LocalShard(drafted.target, **flags).engine.runner, set()
    draft = runner.stages.decoding.drafter._model
    monkeypatch.setattr(draft, "logits", lambda hidden, logits=draft.logits: sizes.add(len(hidden)) or logits(hidden))
    with torch.inference_mode():
        warm_up(runner, (1, 4), Capture(), lambda: None)
    assert sizes >= {1, 4, 8}


def test_one_graph_of_a_bucket_holds_the_drafts_catching_up_as_nccl_requires(drafted, monkeypatch):
    """Otherwise a shard with a grammar and one without would meet in a collective from different captures."""
    runner, extended = LocalShard(drafted.target, context_length=16, **drafted.flags("NEXTN")).engine.runner, []
    monkeypatch.setattr(runner.stages.decoding.drafter, "extend", lambda *_: extended.append(1))
    with torch.inference_mode():
        runner.capture(2, lambda work: (work(), lambda: None)[1])
    assert len(extended) == 1


def test_an_exported_nextn_folder_drafts_as_the_main_checkpoint_does(drafted, shard):
    inside, exported = shard("NEXTN"), shard("NEXTN", speculative_draft_model_path=str(drafted.exported))
    assert exported.run(request(PROMPT, 40))[0].accepted == inside.run(request(PROMPT, 40))[0].accepted


def test_flags_that_describe_the_target_do_not_rule_out_a_plain_dense_draft(small_model, tmp_path):
    packed, twin = save_quantized(small_model("mistral", intermediate_size=128), tmp_path, gptq())
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(twin)}
    (answer,) = LocalShard(packed, quantization="gptq_marlin", context_length=64, **drafts).run(request(PROMPT, 9))
    assert answer.accepted == [False, True, True, True] * 2 + [False]


def test_a_draft_that_cannot_serve_the_target_is_refused(small_model):
    with pytest.raises(LaunchError, match="has no NextN layer"):
        LocalShard(small_model("llama"), speculative_algorithm="NEXTN")
    other = str(small_model("llama", vocab_size=400))
    with pytest.raises(LaunchError, match=r"vocabulary of 400 tokens.* 503"):
        LocalShard(small_model("llama"), speculative_algorithm="STANDALONE", speculative_draft_model_path=other)
