"""Faster imports."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """For work whose objects are there to stay. Looking for garbage among torch's takes a fifth of its import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Libraries built with nanobind, such as newer Tritons, list as leaked whatever outlives the interpreter.
        atexit.register(gc.unfreeze)
