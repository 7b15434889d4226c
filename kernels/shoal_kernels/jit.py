"""Declares Triton kernels so that a step's sizes and offsets never cause a compilation.

Inside a kernel, arguments are Triton values and not Python ones, so the modules that hold kernels leave them untyped.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
from triton.language.target_info import cuda_capability_geq


def kernel(*steady: str) -> Callable[[Callable[..., None]], Any]:
    """By default Triton compiles anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes.

    Here it does so only for the `steady` arguments: those whose loads should be vectorized, and that keep their
    alignment from step to step. An integer that may pass 2**31, such as a stride of the cache, must be declared
    `tl.int64`, or its width would follow its value.
    """

    def declare(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        varying = [each.name for each in parameters if each.name not in steady and each.annotation is each.empty]
        return triton.jit(function, do_not_specialize=varying)

    return declare


def device_function(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    return triton.jit(function)


def card_is_hopper() -> bool:
    """Its tensor cores take both operands from 227 KiB of shared memory, and keep the sums in registers."""
    return bool(cuda_capability_geq(9)) and not cuda_capability_geq(10)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
