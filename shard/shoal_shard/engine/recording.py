"""The CPU's stand-in for a CUDA graph, which lets tests without a GPU find work that a graph would get wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from shoal_kernels.opaque import Observer, R


@contextmanager
def recording() -> Iterator[Callable[[], None]]:
    """As a CUDA graph does, this freezes Python values and refuses to read a tensor on the host."""
    tape = _Tape()
    with _NoHostReads(), tape:
        yield tape.replay


class _Tape(Observer):
    """A replay repeats each operation on the tensors that it had, and leaves its results in those that it gave."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Callable[[], object], object]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(partial(function, *args, **kwargs or {}))

    def run_opaque(self, call: Callable[[], R]) -> R:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return self._run(call)

    def _run(self, call: Callable[[], R]) -> R:
        self._calls.append((call, result := call()))
        return result

    def replay(self) -> None:
        for call, recorded in self._calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(call()), strict=True):
                if isinstance(old, Tensor) and new is not old:  # Unlike a copy, this suits views.
                    old.set_(new.untyped_storage(), new.storage_offset(), new.shape, new.stride())


class _NoHostReads(TorchFunctionMode):
    _READS = frozenset(("item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in self._READS:
            raise RuntimeError(f"Tensor.{function.__name__} reads a tensor on the host, which a graph cannot replay")
        return function(*args, **kwargs or {})
