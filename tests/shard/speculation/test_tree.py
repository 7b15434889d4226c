import random

import pytest
import torch

from shoal_shard.config.drafts import DraftShape, shape_drafts
from shoal_shard.speculation.tree import accept, fixed_paths, masks_of, prune


def random_tree(rng, nodes, steps):
    paths = [[]]
    for node in range(1, nodes):
        paths.append([*rng.choice([path for path in paths if len(path) < steps]), node])
    return paths


def padded(paths, steps):
    return torch.tensor([[path + [-1] * (steps - len(path)) for path in paths]])


@pytest.mark.parametrize("seed", range(30))
def test_the_accepted_path_is_the_longest_that_the_target_would_have_written(seed):
    rng = random.Random(seed)
    paths = random_tree(rng, 12, 4)
    tokens, drawn = ([rng.randrange(2) for _ in paths] for _ in range(2))
    agreed = [
        path
        for path in paths
        if all(tokens[node] == drawn[above] for above, node in zip([0, *path], path, strict=False))
    ]
    kept = accept(padded(paths, 4), torch.tensor([tokens]), torch.tensor([drawn]))[0].tolist()
    assert kept[0] == 0
    assert [node for node in kept[1:] if node >= 0] in [path for path in agreed if len(path) == max(map(len, agreed))]


@pytest.mark.parametrize("seed", range(30))
def test_pruning_keeps_the_best_nodes_with_all_their_ancestors_even_in_a_tie(seed):
    rng = random.Random(seed)
    paths = random_tree(rng, 20, 4)
    costs = [rng.choice([0, 0, 1, float("inf")]) for _ in paths]
    values = [-sum(costs[node] for node in path) for path in paths]
    kept, new_paths = (each[0].tolist() for each in prune(padded(paths, 4), torch.tensor([values]).float(), 7))
    assert sorted(values[node] for node in kept) == sorted(values)[-7:]
    assert [[kept[node] for node in path if node >= 0] for path in new_paths] == [paths[node] for node in kept]


def test_a_fixed_tree_gives_its_first_branch_the_full_depth():
    paths = fixed_paths(DraftShape("NGRAM", steps=3, topk=3, nodes=7))
    assert paths.tolist() == padded([[], [1], [1, 2], [1, 2, 3], [4], [5], [4, 6]], 3)[0].tolist()
    assert masks_of(paths).tolist() == [0b1, 0b11, 0b111, 0b1111, 0b10001, 0b100001, 0b1010001]


@pytest.mark.parametrize(
    ("given", "filled"),
    [((None, None, None), (3, 1, 4)), ((None, None, 6), (5, 1, 6)), ((2, 4, 4), (2, 4, 4)), ((3, 2, None), (3, 2, 5))],
)
def test_what_the_flags_leave_out_is_filled_in(given, filled):
    assert shape_drafts("NEXTN", *given) == DraftShape("NEXTN", *filled)


@pytest.mark.parametrize(
    ("given", "message"),
    [((3, 1, 8), "must be 4, got 8"), ((3, 2, 3), "between 4 and 11, got 3"), ((10, 8, 12), "tree of 73 tokens")],
)
def test_contradictory_sizes_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        shape_drafts("NEXTN", *given)
