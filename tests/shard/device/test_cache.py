"""Each kind of cache that a layer can declare."""

import pytest
import torch
from safetensors.torch import load_file

from shoal_kernels.plain import PlainKernels
from shoal_shard.config.capacity import Capacity
from shoal_shard.device.cache import allocate
from shoal_shard.errors import LaunchError
from shoal_shard.layers.cache import Shared, State
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.forward import build
from tests.support.models import reference_greedy, reference_logits, save_small_model, windowed_layers


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_small_model("qwen3", tmp_path_factory.mktemp("hybrid"), **windowed_layers(16))


def test_windows_let_a_pool_hold_three_times_its_tokens_in_long_requests(hybrid):
    shard = LocalShard(hybrid, dtype="float32", page_size=4, chunked_prefill_size=64, max_total_tokens=640)
    assert shard.engine.plan.kv_tokens >= 3 * 640
    prompts = [random_prompt(470, seed) for seed in range(4)]
    ids, together = [shard.submit(request(prompt, 42)) for prompt in prompts], 0
    while shard.leader.busy:
        shard.step()
        decoding = [
            shard.answers[each] for each in ids if shard.answers[each].tokens and not shard.answers[each].finish
        ]
        together = max(together, sum(470 + len(answer.tokens) for answer in decoding))
    assert together >= 3 * 640 and not shard.load.preemptions
    for prompt, each in zip(prompts, ids, strict=True):
        tokens = shard.answers[each].tokens
        assert reference_logits(hybrid, prompt + tokens[:-1])[469:].argmax(1).tolist() == tokens
    assert shard.load.free_pages + shard.load.cached_pages == shard.load.total_pages == 160


@pytest.mark.parametrize("every_layer", [False, True])
def test_a_second_turn_hits_although_the_windows_early_pages_are_gone(hybrid, small_model, every_layer):
    folder = small_model("mistral") if every_layer else hybrid
    shard = LocalShard(folder, dtype="float32", page_size=4, chunked_prefill_size=16, max_total_tokens=176)
    prompt = random_prompt(300)
    (first,) = shard.run(request(prompt, 9))
    prompt += first.tokens + random_prompt(5)
    (second,) = shard.run(request(prompt, 6))
    assert second.cached_tokens == 308
    assert second.tokens == reference_greedy(folder, prompt, 6)


def test_a_layer_that_shares_anothers_cache_takes_no_memory(hybrid):
    specs = [*build(hybrid).caches, Shared(2), Shared(3)]
    capacity = Capacity(64, 2, 16, 4, (), windows=(16, 16, 16, None))
    (kv,) = allocate([specs], capacity, 10, PlainKernels(), torch.device("cpu"))
    assert [(layer.group, layer.plan) for layer in kv.layers] == [(0, 0), (1, 1), (2, 2), (3, 3), (2, 2), (3, 3)]
    (storage_bytes,) = {layer.tensor.untyped_storage().nbytes() for layer in kv.layers}
    assert storage_bytes == (4 * 10 + 1) * 4 * specs[0].token_bytes


@pytest.fixture
def summing(monkeypatch, hybrid):
    """Gives the model a last layer whose state sums a request's token ids. The sum shifts its hidden states."""
    family = type(build(hybrid, device="meta"))
    make, forward = family.__init__, family.forward

    def with_state(model, *arguments):
        make(model, *arguments)
        model.caches = (*model.caches, State((), torch.float32))

    def with_sums(model, step):
        hidden, sums = forward(model, step), step.caches[-1].tensor
        if hidden.is_meta:
            return hidden
        by_token = torch.stack([step.rows, step.positions, step.token_ids], 1)[..., None]  # A graph reads no scalar.
        for index, (row, position, token) in enumerate(by_token):
            sums[row] = token + (position > 0) * sums[row]
            hidden[index] += sums[row].sin()
        return hidden

    monkeypatch.setattr(family, "__init__", with_state)
    monkeypatch.setattr(family, "forward", with_sums)


def test_a_state_follows_its_request_through_chunks_and_no_hit_skips_it(hybrid, summing):
    prompts = [random_prompt(40) + random_prompt(5, seed) for seed in range(3)]
    shard = LocalShard(hybrid, dtype="float32", chunked_prefill_size=16, max_running_requests=2, context_length=64)
    head = load_file(hybrid / "model.safetensors")["lm_head.weight"]
    for prompt, answer in zip(prompts, shard.run(*(request(prompt, 8) for prompt in prompts)), strict=True):
        tokens = prompt + answer.tokens[:-1]
        plain = reference_logits(hybrid, tokens)
        shifted = plain + torch.tensor(tokens).cumsum(0).sin()[:, None] * head.sum(1)
        assert shifted[44:].argmax(1).tolist() == answer.tokens != plain[44:].argmax(1).tolist()
        assert answer.cached_tokens == 0


def test_the_plan_counts_a_state_for_each_row(hybrid, request):
    def buffer_bytes():
        return LocalShard(hybrid, max_running_requests=5, context_length=64).engine.plan.ranks[0].need.buffer_bytes

    without = buffer_bytes()
    request.getfixturevalue("summing")
    assert buffer_bytes() - without == 4 * (5 + 1)  # Padding has a row too.


def test_speculation_is_refused_for_a_state(hybrid, summing):
    with pytest.raises(LaunchError, match="rejected draft"):
        LocalShard(hybrid, speculative_algorithm="NGRAM", context_length=64)
