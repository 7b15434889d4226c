import pytest

from shoal_shard.config.split import split, split_heads
from shoal_shard.errors import LaunchError


def spans(shares):
    return [(share.start, share.stop) for share in shares]


def test_units_stay_whole_and_the_partial_one_comes_last():
    assert spans(split(576, 2, "rows", unit=128)) == [(0, 384), (384, 576)]
    assert [share.size // 128 for share in split(29_568, 2, "rows", unit=128)] == [116, 115]


@pytest.mark.parametrize(
    ("ranks", "queries", "kv"),
    [
        (2, [(0, 6), (6, 9)], [(0, 2), (2, 3)]),
        (3, [(0, 3), (3, 6), (6, 9)], [(0, 1), (1, 2), (2, 3)]),
        (4, [(0, 2), (2, 3), (3, 6), (6, 9)], [(0, 1), (0, 1), (1, 2), (2, 3)]),
    ],
)
def test_nine_heads_with_three_kv_heads(ranks, queries, kv):
    assert [spans(shares) for shares in zip(*split_heads(9, 3, ranks), strict=True)] == [queries, kv]


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (28, 4), (64, 8), (7, 1), (12, 12)])
def test_every_query_head_is_on_one_rank_beside_its_kv_head(heads, kv_heads):
    for ranks in range(1, heads + 1):
        shares = split_heads(heads, kv_heads, ranks)
        assert len(shares) == ranks
        assert [head for own, _ in shares for head in range(own.start, own.stop)] == list(range(heads))
        for own, kv in shares:
            read = [kv.start + head // (own.size // kv.size) for head in range(own.size)]
            assert read == [head // (heads // kv_heads) for head in range(own.start, own.stop)]


def test_too_many_ranks_are_refused_with_the_sizes_that_work():
    with pytest.raises(LaunchError, match=r"9 attention heads .* 16 ranks.* 1 to 9"):
        split_heads(9, 3, 16)
    with pytest.raises(LaunchError, match=r"384 rows .* units of 128 .* 4 ranks.* 1 to 3"):
        split(384, 4, "rows", unit=128)
