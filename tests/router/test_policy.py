from collections import Counter

from shoal_router.policy import Candidate, choose

PROMPT = list(range(100, 116))


def shard(name, requests=0, cached=()):
    return Candidate(name, requests, set(cached), capacity_blocks=1000)


def chosen(shards, blocks=PROMPT):
    return shards[choose(shards, blocks)].name


def test_the_longest_cached_prefix_beats_a_small_difference_in_load():
    assert chosen([shard("a", 0, PROMPT[:4]), shard("b", 3, PROMPT[:12]), shard("c")]) == "b"


def test_blocks_after_a_gap_do_not_count():
    assert chosen([shard("a", 0, PROMPT[1:]), shard("b", 0, PROMPT[:4])]) == "b"


def test_a_prompt_without_a_full_block_goes_to_the_least_loaded():
    assert chosen([shard("a", 2), shard("b", 1), shard("c", 3)], blocks=[]) == "b"


def test_cold_prefixes_spread_whatever_the_order_of_the_shards_and_few_move_when_one_leaves():
    shards = [shard(name) for name in "abcd"]
    homes = [chosen(shards, [block]) for block in range(400)]
    assert homes == [chosen(shards[::-1], [block]) for block in range(400)]
    assert all(70 < count < 130 for count in Counter(homes).values())
    assert all(chosen(shards[:3], [block]) == home for block, home in enumerate(homes) if home != "d")


def test_a_common_opening_does_not_gather_different_prompts_on_one_shard():
    shards = [shard(name, cached=[1] if name == "a" else [2]) for name in "abcd"]
    assert {chosen(shards, [1, *range(start, start + 15)]) for start in range(100, 1000, 20)} == set("abcd")


def test_a_popular_prefix_spills_over():
    loads = Counter(dict.fromkeys("abcd", 0))
    for _ in range(50):
        loads[chosen([shard(name, load, PROMPT if load else ()) for name, load in loads.items()])] += 1
    assert max(loads.values()) <= 1.5 * 50 / 4


def test_new_prefixes_go_to_a_shard_that_came_back_empty():
    shards = [shard("a", cached=range(2000, 3000)), shard("b")]
    assert {chosen(shards, [block]) for block in range(50)} == {"b"}
