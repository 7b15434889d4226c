# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls
"""Penalties, biases and bans in Triton, applied in place to tokens `first` to `end` of one row of logits.

A program writes only inside its own block, so programs cannot race. Its threads do scatter to each other's elements,
which is why a barrier follows each pass.
"""

import triton.language as tl

from shoal_kernels.jit import device_function

_SCAN = tl.constexpr(1024)


@device_function
def penalize(
    logits, counts, first, end, history, prompt_length, position, drafts, depth, repetition, presence, frequency,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """In `counts`, bit 0 marks a token of the prompt, and the bits above it count the token in the output."""
    ids = first + tl.arange(0, BLOCK)
    tl.store(counts + ids, 0, mask=ids < end)
    tl.debug_barrier()

    in_table = position
    for level in range(depth):
        in_table -= (tl.load(drafts + level) >= 0).to(tl.int32)
    for start in range(tl.where(repetition != 1, 0, prompt_length), position, _SCAN):
        index = start + tl.arange(0, _SCAN)
        known = tl.load(history + index, mask=index < in_table, other=-1)
        drafted = tl.load(drafts + (index - in_table), mask=(index >= in_table) & (index < position), other=-1)
        token = tl.maximum(known, drafted)
        ours = (token >= first) & (token < end)
        tl.atomic_or(counts + token, 1, mask=ours & (index < prompt_length), sem="relaxed")
        tl.atomic_add(counts + token, 2, mask=ours & (index >= prompt_length), sem="relaxed")
    tl.debug_barrier()

    count = tl.load(counts + ids, mask=ids < end, other=0, volatile=True)
    scores = tl.load(logits + ids, mask=count > 0, other=0.0)
    scores = tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition)
    scores -= tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
    tl.store(logits + ids, scores, mask=count > 0)
    tl.debug_barrier()


@device_function
def bias_and_ban(logits, first, end, bias_ids, bias_values, biases, stop_ids, stops):
    for start in range(0, biases, _SCAN):
        index = start + tl.arange(0, _SCAN)
        token = tl.load(bias_ids + index, mask=index < biases, other=-1)
        ours = (token >= first) & (token < end)
        tl.atomic_add(logits + token, tl.load(bias_values + index, mask=ours, other=0.0), mask=ours, sem="relaxed")
    tl.debug_barrier()
    for start in range(0, stops, _SCAN):
        index = start + tl.arange(0, _SCAN)
        token = tl.load(stop_ids + index, mask=index < stops, other=-1)
        tl.store(logits + token, float("-inf"), mask=(token >= first) & (token < end))
    tl.debug_barrier()
