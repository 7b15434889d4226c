import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from shoal_kernels.interface import Draws
from shoal_kernels.sampling import noise
from tests.kernels.inputs import ints, make_table, one_draw_each

SETTINGS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_p": 0.8, "temperature": 1.5},
    {"min_p": 0.1},
    {"top_k": 12, "top_p": 0.9, "min_p": 0.05, "temperature": 0.8},
]
EDGES = [{"top_k": 1}, {"top_k": 700}, {"top_k": 2**31 - 1}, {"top_p": 0}, {"top_p": 0.99}, {"temperature": 1e-5}]


def exact_scores(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    scores = logits.double().cpu()[None] / temperature
    if top_k:
        scores = TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = TopPLogitsWarper(top_p)(None, scores)
    if min_p:
        scores = MinPLogitsWarper(min_p)(None, scores)
    return scores[0]


def scores_of(kernels, logits, table, draws):
    scores = logits.clone()
    tokens = kernels.sample(scores, table, draws, keep_scores=True)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == scores.argmax(1).tolist()
    return scores.cpu()


@pytest.mark.parametrize("across", ["seeds", "positions"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_frequencies_follow_the_exact_distribution(twin, settings, across):
    count, logits = 2000, 1.2 * torch.randn(24)
    table, draws = make_table("cpu", settings), Draws(ints([0] * count), ints(range(count)))
    if across == "seeds":
        table = replace(table, **{name: value[[0] * count] for name, value in vars(table).items()})
        table, draws = replace(table, seeds=torch.arange(count)), one_draw_each("cpu", count)
    seen = twin.sample(logits.repeat(count, 1), table, draws).bincount(minlength=24)
    expected = exact_scores(logits, **settings).softmax(0) * count
    assert not seen[expected == 0].any()
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_noise_is_splitmix64():
    # The generator's published first outputs for the state 1234567.
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    expected = [-math.log(-math.log1p(-output / 2**64)) for output in outputs]
    assert noise.gumbel(torch.tensor(1234567), torch.arange(1, 4)).tolist() == pytest.approx(expected, abs=1e-5)


def test_noise_is_gumbel_and_unrelated_between_neighbouring_draws():
    keys = noise.stream_keys(torch.tensor([0, 1, 0, 1, 2**32, -1]), ints([0, 0, 1, 1, 0, 0]))
    values = noise.gumbel(keys[:, None], torch.arange(150_000))
    assert stats.kstest(values.flatten(), "gumbel_r").pvalue > 1e-3
    shifted = torch.cat([values[:, 1:], values[:, :-1]])
    assert (shifted.corrcoef() - torch.eye(12)).abs().max() < 0.012  # 4.6 standard errors


@pytest.mark.parametrize("vocab", [50, 9001])
def test_truncation_keeps_what_transformers_keeps(kernels, device, vocab):
    rows = SETTINGS + EDGES
    logits = 2 * torch.randn(len(rows), vocab, device=device) - 3
    scores = scores_of(kernels, logits, make_table(device, *rows), one_draw_each(device, len(rows)))
    for got, row, settings in zip(scores, logits, rows, strict=True):
        assert torch.equal(got.isfinite(), exact_scores(row, **settings).isfinite()), settings


def test_triton_draws_what_the_twin_draws(fused, twin, device):
    seeds = [0, 1, -1, 2**63 - 1, -(2**63), 2**40]
    rows = [settings | {"seed": seed} for settings, seed in zip(SETTINGS, seeds, strict=True)] + [{"temperature": 0}]
    table, draws = make_table(device, *rows), Draws(ints([6, 5, 4, 3, 2, 1, 0, 0], device), ints(range(8), device))
    logits = 2 * torch.randn(8, 5003, device=device)
    want = scores_of(twin, logits, table, draws)
    torch.testing.assert_close(scores_of(fused, logits, table, draws), want, atol=2e-5, rtol=0)
    for kernels in (fused, twin):
        padded = torch.nn.functional.pad(logits, (0, 5), value=99)
        assert kernels.sample(padded[:, :-5], table, draws).tolist() == want.argmax(1).tolist()


def test_ties_at_the_edge_are_all_kept(kernels, device):
    logits = torch.tensor([[0.0, 2, -0.0, -1, 2, 0]] * 5, device=device)
    table = make_table(device, {"top_k": 3}, {"top_p": 0.85}, {"top_p": 0}, {"min_p": 1}, {"temperature": 0})
    scores = scores_of(kernels, logits, table, one_draw_each(device, 5))
    assert scores[:4].isfinite().tolist() == [[1, 1, 1, 0, 1, 1]] * 2 + [[0, 1, 0, 0, 1, 0]] * 2


@pytest.mark.parametrize("repetition", [1, 1.3])
def test_penalties_bias_and_bans_apply_in_order(kernels, device, repetition):
    vocab, prompt_length, history = 4200, 1100, torch.randint(4000, 4200, (1400,)).tolist()
    bias, stop_ids = {4100: 2.5, 7: -3.0, 4199: 1.0}, [4199, 3]
    row = {"temperature": 0, "tokens": history, "prompt_length": prompt_length, "bias": bias, "stop_ids": stop_ids}
    row |= {"repetition_penalty": repetition, "presence_penalty": 0.5, "frequency_penalty": -0.2, "min_length": 1300}
    positions, drafts = [1100, 1299, 1300], [[], [9, 9], [4150]]
    logits, allowed = torch.randn(3, vocab), torch.randint(-(2**31), 2**31, (3, -(-vocab // 32)), dtype=torch.int32)
    allowed[:2] = -1

    expected = logits.double()
    for scores, position, own, words in zip(expected, positions, drafts, allowed.tolist(), strict=True):
        past = history[: position - len(own)] + own
        for token in set(past):
            scores[token] *= 1 / repetition if scores[token] > 0 else repetition
        for token, count in Counter(past[prompt_length:]).items():
            scores[token] -= 0.5 - 0.2 * count
        for token, value in bias.items():
            scores[token] += value
        scores[stop_ids if position < 1300 else []] = -math.inf
        scores[[token for token in range(vocab) if not words[token // 32] >> token % 32 & 1]] = -math.inf

    padded = ints([own + [-1] * (3 - len(own)) for own in drafts], device)
    draws = Draws(ints([1, 1, 1], device), ints(positions, device), padded, allowed.to(device))
    got = scores_of(kernels, logits.to(device), make_table(device, {}, row), draws)
    torch.testing.assert_close(got, expected.float())


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.5, "min_p": 0.1}], ids=str)
def test_broken_rows_still_give_a_token(kernels, device, settings):
    logits = torch.tensor([math.nan, -math.inf, math.nan, 0], device=device)[:, None].repeat(1, 4100)
    logits[2, 4098], logits[3, 17] = -5, math.inf
    tokens = kernels.sample(logits, make_table(device, *[settings] * 4), one_draw_each(device, 4))
    assert tokens.tolist() == [0, 0, 4098, 17]
