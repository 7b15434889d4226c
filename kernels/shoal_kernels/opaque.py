"""Turns a function that reads tensors on the host into one operation, which a recorded graph calls on each replay."""

from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar, cast

import torch

P = ParamSpec("P")
R = TypeVar("R")


def opaque(on_meta: Callable[..., object], mutates: Sequence[str] = ()) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`on_meta` gives the result for tensors without contents.

    `torch.library.custom_op` does the same job, but adds Python layers for autograd and aliasing to every call.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        name = function.__name__.lstrip("_")
        torch.library.define(f"shoal::{name}", torch.library.infer_schema(function, mutates_args=mutates))
        torch.library.impl(f"shoal::{name}", "CompositeExplicitAutograd", function)
        torch.library.register_fake(f"shoal::{name}", on_meta)
        return cast(Callable[P, R], getattr(torch.ops.shoal, name).default)

    return register
