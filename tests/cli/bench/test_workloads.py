import hashlib
import json
from itertools import pairwise

import pytest
from scipy import stats

from shoal_cli.bench.workloads import fixed, poisson

# Of the requests, with salt 7, from the generator that the peer engine was measured with.
DIGESTS = {
    "single": "3f7c4f2c59f7cf86",
    "batch32": "e239ea6d3b1b9fb2",
    "mixed": "c826782d2c181969",
    "prefill": "55c438d189437eed",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_the_fixed_workloads_are_the_ones_behind_the_peers_figures(name):
    requests = [request[:3] for request in fixed(name).requests(salt=7, vocab_size=151_936)]
    assert hashlib.sha256(json.dumps(requests).encode()).hexdigest()[:16] == DIGESTS[name]


def test_a_salt_changes_the_ids_and_keeps_the_lengths():
    first, second = (fixed("mixed", 0.1).requests(salt, None) for salt in (1, 2))
    for one, other in zip(first, second, strict=True):
        assert one.prompt != other.prompt
        assert (len(one.prompt), one.max_new_tokens) == (len(other.prompt), other.max_new_tokens)


def test_ids_stay_inside_a_small_vocabulary():
    assert {token for request in fixed("batch32").requests(0, 50) for token in request.prompt} == set(range(50))


def test_scaling_shrinks_lengths_and_counts_but_never_to_nothing():
    assert fixed("batch32", 0.25).shapes == [(128, 64, 0)] * 8
    assert fixed("prefill", 1e-9).shapes == [(1, 1, 0)]


def test_poisson_gaps_are_exponential_at_the_given_rate():
    gaps_s = [after.due_s - before.due_s for before, after in pairwise(poisson(40, 2000, 8, 4).shapes)]
    assert stats.kstest(gaps_s, stats.expon(scale=1 / 40).cdf).pvalue > 0.01


def test_an_infinite_rate_sends_everything_at_once():
    assert poisson(float("inf"), 3, 8, 4).shapes == [(8, 4, 0)] * 3
