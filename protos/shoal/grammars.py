"""How routers and shards both keep a grammar from crashing them.

llguidance compiles by recursion, and a long chain of rules or `$ref`s overflows an ordinary stack, which ends the whole
process. So grammars have a limit on their size, and are compiled on threads with stacks that have room for it.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

MAX_GRAMMAR_BYTES = 256 * 2**10
_STACK_BYTES = 2**30  # Address space: memory is taken only as far as the recursion goes.
_THREADS = 2


def grammar_threads() -> ThreadPoolExecutor:
    """llguidance lets go of the GIL while it compiles."""
    executor, started = ThreadPoolExecutor(_THREADS, "grammar"), threading.Barrier(_THREADS)
    usual_bytes = threading.stack_size(_STACK_BYTES)
    try:
        for _ in range(_THREADS):  # An executor starts a thread only when all the others are busy.
            executor.submit(started.wait)
    finally:
        threading.stack_size(usual_bytes)
    return executor
