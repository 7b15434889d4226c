"""Lets a recording take a function that reads tensors on the host as one operation, which each replay calls anew."""

from collections.abc import Callable
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

P = ParamSpec("P")
R = TypeVar("R")


class Observer(TorchDispatchMode):
    """Sees each of PyTorch's operations inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and to skip the compiler torch would spend seconds importing it.

    def run_opaque(self, call: Callable[[], R]) -> R:
        return call()


def opaque(function: Callable[P, R]) -> Callable[P, R]:
    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        mode, call = _get_current_dispatch_mode(), partial(function, *args, **kwargs)
        return mode.run_opaque(call) if isinstance(mode, Observer) else call()

    return run
