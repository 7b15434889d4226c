# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Sampling in four Triton kernels: score, find the threshold, draw within blocks of the vocabulary, and pick a block.

Every setting is read on the device, and a row skips the work that its settings do not need. So there is one compiled
variant, and one captured graph, for any mix of requests.
"""

import torch
import triton.language as tl
from torch import Tensor

from shoal_kernels.interface import Draws, SamplingTable, WorkLimits
from shoal_kernels.jit import ceil_div, device_function, kernel, next_power_of_two
from shoal_kernels.sampling import noise, plain
from shoal_kernels.sampling.adjust import bias_and_ban, penalize
from shoal_kernels.sampling.threshold import GROUPS, LOWEST, find_threshold

BLOCK_TOKENS = 4096

_MAX_LOGIT = tl.constexpr(plain.MAX_LOGIT)
_BELOW_ONE = tl.constexpr(noise.BELOW_ONE)
_STRIDE = tl.constexpr(noise.STRIDE % 2**64)
_FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER % 2**64)
_SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER % 2**64)


def sample(logits: Tensor, table: SamplingTable, draws: Draws, keep_scores: bool = False) -> Tensor:
    count, vocab = logits.shape
    block = min(BLOCK_TOKENS, max(128, next_power_of_two(vocab)))
    blocks = ceil_div(vocab, block)
    # Token counts for the penalties, and later the candidates for the threshold. Most rows never touch theirs.
    scratch = logits.new_empty(count, vocab, dtype=torch.int32)
    peaks, masses = logits.new_empty(2, count, blocks)
    group_peaks, thresholds = logits.new_empty(count, blocks * GROUPS.value), logits.new_empty(count)
    winners, tokens = scratch.new_empty(count, blocks), scratch.new_empty(count)

    def matrix(tensor: Tensor | None) -> tuple[Tensor, int]:
        """An absent matrix is one without columns, so that it needs no variant of its own."""
        return (tokens, 0) if tensor is None or not tensor.shape[1] else (tensor.contiguous(), tensor.shape[1])

    common = logits, logits.stride(0), draws.rows, table.temperature
    _score[(count, blocks)](
        *common, draws.positions, table.tokens, table.tokens.stride(0), table.prompt_lengths, *matrix(draws.drafts),
        table.repetition_penalty, table.presence_penalty, table.frequency_penalty,
        *matrix(table.bias_ids), table.bias_values, *matrix(table.stop_ids), table.min_lengths, *matrix(draws.allowed),
        scratch, peaks, masses, group_peaks, winners, int(keep_scores), vocab, block, num_warps=8,
        maxnreg=80,  # Otherwise the rarely used penalties take so many registers that few programs run at once.
    )  # fmt: skip
    find_threshold[(count,)](
        *common, table.top_k, table.top_p, table.min_p, peaks, masses, group_peaks, scratch.view(torch.float32),
        thresholds, vocab, block, blocks, next_power_of_two(blocks), num_warps=8,
    )  # fmt: skip
    _draw[(count, blocks)](
        *common, draws.positions, table.seeds, thresholds, peaks, winners, int(keep_scores), vocab, block, num_warps=8
    )
    _pick[(count,)](peaks, winners, tokens, blocks, next_power_of_two(blocks), num_warps=1)
    return tokens


def workspace_bytes(limits: WorkLimits) -> int:
    blocks = ceil_div(limits.vocab_size, BLOCK_TOKENS)
    return limits.draws * (limits.vocab_size + blocks * (int(GROUPS.value) + 3) + 1) * 4


@kernel()
def _score(
    logits, logits_stride, rows, temperatures, positions, tokens, tokens_stride, prompt_lengths, drafts, depth,
    repetitions, presences, frequencies, bias_ids, bias_width, bias_values, stop_ids, stop_width, min_lengths,
    allowed, allowed_width, scratch, peaks, masses, group_peaks, winners, keep_scores,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Applies everything up to the temperature to one block of one row, and sums the block up for the next kernels."""
    draw, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    part = draw * tl.num_programs(1) + tl.program_id(1)
    row, position = tl.load(rows + draw).to(tl.int64), tl.load(positions + draw)
    logits += draw * logits_stride
    ids, end = first + tl.arange(0, BLOCK), tl.minimum(first + BLOCK, VOCAB)

    repetition, presence, frequency = tl.load(repetitions + row), tl.load(presences + row), tl.load(frequencies + row)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        penalize(
            logits, scratch + draw * VOCAB, first, end, tokens + row * tokens_stride, tl.load(prompt_lengths + row),
            position, drafts + draw * depth, depth, repetition, presence, frequency, BLOCK,
        )  # fmt: skip
    stops = tl.where(position < tl.load(min_lengths + row), stop_width, 0)
    biases = tl.where(tl.load(bias_ids + row * bias_width, mask=bias_width > 0, other=-1) >= 0, bias_width, 0)
    if stops + biases > 0:
        own = row * bias_width
        bias_and_ban(logits, first, end, bias_ids + own, bias_values + own, biases, stop_ids + row * stop_width, stops)

    scores = tl.load(logits + ids, mask=ids < end, other=float("-inf"))
    if allowed_width > 0:
        words = tl.load(allowed + draw * allowed_width + ids // 32, mask=ids < end, other=0)
        scores = tl.where((words >> (ids % 32)) & 1 == 1, scores, float("-inf"))
    scores = tl.where(scores == scores, tl.where(scores == float("inf"), _MAX_LOGIT, scores), float("-inf"))

    temperature = tl.load(temperatures + row)
    if temperature > 0:
        scores = tl.div_rn(scores, temperature)
        peak = tl.max(scores)
        tl.store(peaks + part, peak)
        tl.store(masses + part, tl.sum(tl.exp(scores - tl.maximum(peak, LOWEST))))
        by_group = tl.reshape(scores, [BLOCK // GROUPS, GROUPS])
        tl.store(group_peaks + part * GROUPS + tl.arange(0, GROUPS), tl.max(by_group, 0))
    else:
        _store_winner(scores, ids, peaks + part, winners + part, VOCAB)
    if (temperature > 0) | (keep_scores != 0):
        tl.debug_barrier()  # Several threads may have read the element that one of them overwrites.
        tl.store(logits + ids, scores, mask=ids < end)


@kernel()
def _draw(
    logits, logits_stride, rows, temperatures, positions, seeds, thresholds, peaks, winners, keep_scores,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    draw = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + draw)
    if tl.load(temperatures + row) > 0:
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        own = logits + draw * logits_stride + ids
        scores = tl.load(own, mask=ids < VOCAB, other=float("-inf"))
        noisy = scores + _gumbel(tl.load(seeds + row), tl.load(positions + draw), ids)
        scores = tl.where(scores >= tl.load(thresholds + draw), noisy, float("-inf"))
        part = draw * tl.num_programs(1) + tl.program_id(1)
        _store_winner(scores, ids, peaks + part, winners + part, VOCAB)
        if keep_scores != 0:
            tl.debug_barrier()
            tl.store(own, scores, mask=ids < VOCAB)


@kernel()
def _pick(peaks, winners, tokens, BLOCKS: tl.constexpr, PADDED: tl.constexpr):
    draw, block = tl.program_id(0), tl.arange(0, PADDED)
    best = tl.argmax(tl.load(peaks + draw * BLOCKS + block, mask=block < BLOCKS, other=float("-inf")), 0)
    tl.store(tokens + draw, tl.load(winners + draw * BLOCKS + best))


@device_function
def _store_winner(scores, ids, peak, winner, VOCAB: tl.constexpr):
    best = tl.max(scores)
    tl.store(peak, best)
    tl.store(winner, tl.min(tl.where(scores == best, ids, VOCAB - 1)))


@device_function
def _gumbel(seed, position, ids):
    """The same stream as in `noise`."""
    key = _mix(_mix(seed.to(tl.uint64) + _STRIDE) + position.to(tl.uint64) * _STRIDE)
    bits = (_mix(key + ids.to(tl.uint64) * _STRIDE) >> 33).to(tl.int32)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, _BELOW_ONE)
    # -log(1 - u), by its series where the subtraction would round u away.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@device_function
def _mix(x):
    x = (x ^ (x >> 30)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 27)) * _SECOND_MULTIPLIER
    return x ^ (x >> 31)
