"""Requests with different `cache_salt`s share no cached prefix, and those with the same one still do."""

import random

from shoal.transport import open_channel
from shoal.v1.inference_pb2 import GenerateRequest
from shoal.v1.inference_pb2_grpc import InferenceServiceStub
from tests.router.harness import tokens_of, wait_until

PROMPT = list(range(20, 277))


def generate(router, salt, prompt=PROMPT, max_new_tokens=1):
    with open_channel(router.address) as channel:
        asked = GenerateRequest(token_ids=prompt, cache_salt=salt, sampling={"max_new_tokens": max_new_tokens})
        yield from InferenceServiceStub(channel).Generate(asked)


def cached_tokens(router, salt, prompt=PROMPT):
    return list(generate(router, salt, prompt))[-1].usage.cached_tokens


def test_every_way_in_shares_within_a_salt_alone(harness):
    def completions(salt):
        usage = router.http("/v1/completions", {"prompt": PROMPT, "cache_salt": salt})[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def sglang(salt):
        return router.http("/generate", {"input_ids": PROMPT, "cache_salt": salt})[1]["meta_info"]["cached_tokens"]

    shard = harness.shard(pool_pages=1000)
    router = harness.router(shard)
    ways = completions, sglang, lambda salt: cached_tokens(router, salt)
    for first, salt in zip(ways * 2, ("", "secret", "secret ", "é\0", "x" * 5000, "x" * 5001), strict=True):
        assert [way(salt) for way in (first, *ways)] == [0, 256, 256, 256]
    assert not any("secret" in request.cache_salt for request in shard.submitted)


def test_a_prompt_goes_to_the_shard_that_has_it_under_its_own_salt(harness):
    shards, rng = [harness.shard(pool_pages=1000) for _ in range(2)], random.Random(0)
    prompts = [rng.choices(range(20, 1000), k=257) for _ in range(8)]
    for shard, salt in zip(shards, "ab", strict=True):
        alone = harness.router(shard)
        assert not any(cached_tokens(alone, salt, prompt) for prompt in prompts)
    router = harness.fleet(*shards)
    for shard, other in shards, shards[::-1]:  # A shard's report comes no later than its first answer.
        other.max_requests, shard.max_requests = 0, 1
        cached_tokens(router, "", [5])
    shards[0].max_requests = 1
    assert {cached_tokens(router, salt, prompt) for prompt in prompts for salt in "ab"} == {256}


def test_the_salt_follows_a_stream_to_the_next_shard_that_keeps_salts_apart(harness):
    first, spare = harness.shard(script=[30]), harness.shard(script=[30, 31], max_requests=0)
    older = harness.shard(keeps_salts_apart=False)
    router = harness.fleet(older, first, spare, routing_policy="round-robin")
    stream = generate(router, "a", max_new_tokens=2)
    next(stream)
    spare.max_requests = 1
    first.fail("killed")
    assert tokens_of(stream) == [31]
    assert spare.submitted[-1].cache_salt == first.submitted[0].cache_salt != ""
    assert not older.submitted
    spare.fail("killed")
    wait_until(lambda: router.serving_shards() == {older.address})
    status, body = router.http("/v1/completions", {"prompt": [5], "cache_salt": "a"})
    assert (status, body["error"]["param"]) == (400, "cache_salt")
    assert cached_tokens(router, "") == 0
