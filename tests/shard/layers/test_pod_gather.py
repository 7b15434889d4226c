"""How the tokens of a pod's shards reach every rank."""

import pytest
import torch

from tests.support.forward import ThreadGroup, on_ranks


@pytest.mark.parametrize(
    ("ranks", "counts", "width", "unused"),
    [
        (4, (3, 3), 6, "all_reduce"),
        (8, (1, 1), 8, "all_reduce"),  # fewer tokens than a shard has ranks
        (3, (2, 2, 2), 5, "all_reduce"),
        (4, (1, 9), 6, "all_gather"),
        (6, (1, 1), 8, "all_gather"),  # three ranks cannot share eight numbers
    ],
)
def test_equal_counts_are_gathered_without_a_sum(monkeypatch, ranks, counts, width, unused):
    monkeypatch.setattr(ThreadGroup, unused, None)
    tokens = torch.randn(sum(counts), width)

    def gather(layout):
        return layout.gather(tokens.split(counts)[layout.pod.rank // layout.shard.size], counts)

    assert all(torch.equal(each, tokens) for each in on_ranks(gather, ranks, len(counts)))
