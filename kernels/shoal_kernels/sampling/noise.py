"""Gumbel noise as a pure function of (seed, position, token).

Each draw has its own SplitMix64 stream, keyed by its seed and position, and token t takes that stream's t-th value.
"""

import torch
from torch import Tensor

# SplitMix64's constants, as signed 64-bit integers.
STRIDE = 0x9E3779B97F4A7C15 - (1 << 64)
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - (1 << 64)
SECOND_MULTIPLIER = 0x94D049BB133111EB - (1 << 64)
BELOW_ONE = 1 - 2.0**-24


def stream_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    return _mix(_mix(seeds + STRIDE) + positions.long() * STRIDE)


def gumbel(key: Tensor, tokens: Tensor) -> Tensor:
    """Lies between -2.9 and 22.2.

    Large values decide a draw among many unlikely tokens, so they come from uniforms near 0, where floats are dense.
    """
    bits = _shift_right(_mix(tokens * STRIDE + key), 33)
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_(max=BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    x = _shift_right(x, 30).bitwise_xor_(x).mul_(FIRST_MULTIPLIER)
    x = _shift_right(x, 27).bitwise_xor_(x).mul_(SECOND_MULTIPLIER)
    return _shift_right(x, 31).bitwise_xor_(x)


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shifts zeros in, where torch would repeat the sign."""
    return torch.bitwise_right_shift(x, bits).bitwise_and_((1 << (64 - bits)) - 1)
