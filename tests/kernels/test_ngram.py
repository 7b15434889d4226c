import pytest
import torch

from tests.kernels.inputs import ints


def exact_continuations(history, count):
    end = len(history) - 1

    def match(index):
        return max(n for n in range(min(8, index) + 1) if history[index - n : index] == history[end + 1 - n :])

    best = {}
    for index in sorted(filter(match, range(1, end + 1)), key=lambda index: (match(index), index), reverse=True):
        best.setdefault(history[index], index)
    return [*best.values(), *[end] * count][:count]


@pytest.mark.parametrize("count", [1, 4])
def test_continuations_are_the_longest_then_latest_matches_with_different_tokens(kernels, device, count):
    tokens = torch.randint(3, (4, 2500), dtype=torch.int32)
    tokens[2, :40], tokens[3] = 7, torch.arange(2500)
    rows, ends = [1, 0, 0, 0, 0, 2, 2, 3], [2499, 0, 1, 6, 90, 3, 39, 50]
    got = kernels.ngram_lookup(tokens.to(device), ints(rows, device), ints(ends, device), count)
    assert got.dtype == torch.int32
    histories = [tokens[row, : end + 1].tolist() for row, end in zip(rows, ends, strict=True)]
    assert got.tolist() == [exact_continuations(history, count) for history in histories]
