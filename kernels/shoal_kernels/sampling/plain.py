"""Sampling row by row, where each row pays only for the settings that it uses."""

import math

import torch
from torch import Tensor

from shoal_kernels.interface import Draws, SamplingTable, WorkLimits
from shoal_kernels.opaque import opaque
from shoal_kernels.sampling import noise

MAX_LOGIT = 1e30  # stays finite when divided by the lowest temperature
FIRST_CANDIDATES = 128  # top-p looks at this many of the likeliest tokens, then at eight times as many, and so on


def workspace_bytes(limits: WorkLimits) -> int:
    """One row's sorted scores, ids and noise, and every row's unpacked mask."""
    return limits.vocab_size * (64 + 5 * limits.draws)


@opaque
def sample(logits: Tensor, table: SamplingTable, draws: Draws, keep_scores: bool = False) -> Tensor:
    rows, positions = draws.rows, draws.positions
    _penalize(logits, table, rows, positions, draws.drafts)
    _bias_and_ban(logits, table, rows, positions, draws.allowed)
    logits.nan_to_num_(nan=-math.inf, posinf=MAX_LOGIT, neginf=-math.inf)

    temperatures = table.temperature[rows].tolist()
    if not any(temperatures):
        return logits.max(1).indices.int()
    keys = noise.stream_keys(table.seeds[rows], positions)
    cuts = zip(table.top_k[rows].tolist(), table.top_p[rows].tolist(), table.min_p[rows].tolist(), strict=True)
    tokens = [
        _draw(scores.div_(temperature), key, *cut, keep_scores) if temperature else scores.max(0).indices
        for scores, temperature, key, cut in zip(logits, temperatures, keys, cuts, strict=True)
    ]
    return torch.stack(tokens).int()


def _penalize(logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor, drafts: Tensor | None) -> None:
    settings = (table.repetition_penalty, table.presence_penalty, table.frequency_penalty)
    penalties = zip(*(setting[rows].tolist() for setting in settings), strict=True)
    for draw, (repetition, presence, frequency) in enumerate(penalties):
        if repetition == 1 and presence == 0 and frequency == 0:
            continue
        row, scores = int(rows[draw]), logits[draw]
        history = table.tokens[row, : int(positions[draw])]
        if drafts is not None:
            own = drafts[draw][drafts[draw] >= 0]
            history = torch.cat([table.tokens[row, : max(0, int(positions[draw]) - len(own))], own])
        seen = scores[history]
        scores[history] = torch.where(seen > 0, seen / repetition, seen * repetition)
        output, counts = history[int(table.prompt_lengths[row]) :].unique(return_counts=True)
        scores[output] -= presence + frequency * counts


def _bias_and_ban(
    logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor, allowed: Tensor | None
) -> None:
    for draw, _ in (table.bias_ids[rows, :1] >= 0).nonzero().tolist():
        ids, values = table.bias_ids[rows[draw]], table.bias_values[rows[draw]]
        logits[draw].index_add_(0, ids[ids >= 0], values[ids >= 0])
    for (draw,) in (positions < table.min_lengths[rows]).nonzero().tolist():
        ids = table.stop_ids[rows[draw]]
        logits[draw, ids[ids >= 0]] = -math.inf
    if allowed is not None:
        bits = torch.ones(32, dtype=torch.int32, device=logits.device) << torch.arange(32, device=logits.device).int()
        logits.masked_fill_((allowed[:, :, None] & bits == 0).flatten(1)[:, : logits.shape[1]], -math.inf)


def _draw(scores: Tensor, key: Tensor, top_k: int, top_p: float, min_p: float, keep_scores: bool) -> Tensor:
    peak = scores.max()
    if peak == -math.inf:
        return torch.zeros_like(key)
    threshold = _lowest_kept(scores, peak, top_k, top_p)
    if min_p > 0:
        threshold = max(threshold, float(peak + math.log(min_p)))
    if threshold == -math.inf:
        return scores.add_(noise.gumbel(key, torch.arange(len(scores), device=scores.device))).max(0).indices

    kept = (scores >= threshold).nonzero()[:, 0]
    noisy = scores[kept] + noise.gumbel(key, kept)
    if keep_scores:
        scores.fill_(-math.inf)[kept] = noisy
    return kept[noisy.argmax()]


def _lowest_kept(scores: Tensor, peak: Tensor, top_k: int, top_p: float) -> float:
    """The lowest score that passes top-k and then top-p."""
    threshold = -math.inf
    if 0 < top_k < len(scores):
        threshold = float(scores.topk(top_k, sorted=False).values.min())
    if top_p >= 1:
        return threshold
    if threshold > -math.inf:
        scores = scores[scores >= threshold]

    wanted = top_p * float((scores - peak).exp_().sum(dtype=torch.float64))
    count = FIRST_CANDIDATES
    while True:
        likeliest = scores.topk(min(count, len(scores))).values
        mass = (likeliest - peak).exp_().cumsum(0, dtype=torch.float64)
        if mass[-1] >= wanted or count >= len(scores):
            return float(likeliest[(mass[:-1] < wanted).sum()])
        count *= 8
