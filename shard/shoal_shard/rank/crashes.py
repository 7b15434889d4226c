"""Keeps a native crash's Python stack coming, whichever library takes the signals for itself.

tvm_ffi, which FlashInfer imports, replaces the handler of SIGSEGV as it loads, and does not call the one before.
"""

import ctypes
import faulthandler
import threading
import time
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ExtensionFileLoader

# The ways in which Python loads native code. `torch.ops.load_library` goes through ctypes.
_LOADERS = (ExtensionFileLoader, "create_module"), (ExtensionFileLoader, "exec_module"), (ctypes.CDLL, "__init__")
_RECLAIM_EVERY_S = 1.0  # for a library that takes them in a later call, or that native code loads


def dump_stack_on_crash(fd: int) -> None:
    """For the rest of the process's life."""

    def claim() -> None:
        faulthandler.disable()  # While it believes that it is enabled, it installs nothing.
        faulthandler.enable(fd, all_threads=False)

    def claiming(load: Callable[..., object]) -> Callable[..., object]:
        @wraps(load)
        def load_and_claim(*arguments: object, **options: object) -> object:
            try:
                return load(*arguments, **options)
            finally:
                claim()

        return load_and_claim

    def keep_claiming() -> None:
        while True:
            time.sleep(_RECLAIM_EVERY_S)
            claim()

    claim()
    for owner, name in _LOADERS:
        setattr(owner, name, claiming(getattr(owner, name)))
    threading.Thread(target=keep_claiming, name="crash handler", daemon=True).start()
