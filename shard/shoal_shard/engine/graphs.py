"""Ways to capture a piece of device work so that it can be run again over the same buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

Work = Callable[[], object]
Capture = Callable[[Work], Work]


def choose_capture(device: torch.device, *, record_on_cpu: bool) -> Capture:
    if device.type == "cuda":
        return _CudaGraphs()
    return _record if record_on_cpu else lambda work: work


class _CudaGraphs:
    """Graphs that share one memory pool. They never run at once, and leave their results in static buffers."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        work()  # Compiling a kernel and setting up a library cannot happen under capture.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events, which the default mode would count against this capture.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


def _record(work: Work) -> Work:
    """As a CUDA graph does, this freezes Python values and refuses to read a tensor on the host."""
    from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import, and only tests ask for it.

    def run() -> None:
        with _NoHostReads():
            work()

    recording: Work = make_fx(run)()
    return recording


class _NoHostReads(TorchFunctionMode):
    _READS = frozenset(("item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in self._READS:
            raise RuntimeError(f"Tensor.{function.__name__} reads a tensor on the host, which a graph cannot replay")
        return function(*args, **kwargs or {})
