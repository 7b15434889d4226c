"""Ways to capture device work so that it can be run again over the same buffers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from shoal_kernels.cpu.library import Library
from shoal_kernels.cpu.tape import Pool
from shoal_shard.engine.recording import recording

Work = Callable[[], object]
Gap = Callable[..., None]  # work that stays out of the graphs
Gapped = Callable[[Gap], None]  # work that calls its argument at each of its gaps


class Capture:
    """Captures nothing: to replay work is to call it again. The plain kernels serve this way on a CPU."""

    makes_graphs = False

    def __call__(self, work: Work) -> Work:
        return work

    def piecewise(self, work: Gapped) -> Gapped:
        return work


class TapeCapture(Capture):
    """Steps that hold prefill are left alone, since Python is a small part of their time."""

    makes_graphs = True

    def __init__(self, library: Library) -> None:
        self._library, self._pool = library, Pool()

    def __call__(self, work: Work) -> Work:
        with self._library.recording(self._pool) as tape:
            work()
        return tape.replay if tape.replayable else work


class _GraphCapture(Capture):
    makes_graphs = True

    def __init__(self, graph: Callable[[], AbstractContextManager[Work]]) -> None:
        """A `graph()` captures the work inside its `with` block, and gives the call that replays it."""
        self._graph = graph

    def __call__(self, work: Work) -> Work:
        work()  # Compiling a kernel and setting up a library cannot happen under capture.
        with self._graph() as replay:
            work()
        return replay

    def piecewise(self, work: Gapped) -> Gapped:
        """A graph for each stretch between two gaps. A gap's arguments are kept, so they should be static tensors."""
        work(lambda *_: None)
        pieces: list[tuple[tuple[Any, ...], Work]] = []
        with ExitStack() as capturing:

            def cut(*arguments: Any) -> None:
                capturing.close()
                pieces.append((arguments, capturing.enter_context(self._graph())))

            first = capturing.enter_context(self._graph())
            work(cut)

        def replay(gap: Gap) -> None:
            first()
            for arguments, piece in pieces:
                gap(*arguments)
                piece()

        return replay


def recorded_capture() -> Capture:
    return _GraphCapture(recording)


def cuda_capture(device: torch.device) -> Capture:
    # Torch frees a stream's cuBLAS workspace along with any graph that was captured on that stream. So graphs that
    # may end at different times cannot share one, as they would by default.
    return _GraphCapture(partial(_cuda_graph, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)))


@contextmanager
def _cuda_graph(pool: Any, stream: torch.cuda.Stream) -> Iterator[Work]:
    """All graphs share one memory pool, so any replay may overwrite what another left in it. Whole graphs leave their
    results in static buffers. Pieces also hand tensors on in the pool, so no other graph may run between them."""
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread queries events, which the default mode would count against this capture.
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        yield graph.replay
