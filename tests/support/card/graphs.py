"""CUDA graphs. A capture runs nothing, and keeps addresses but not the tensors at them."""

from itertools import count

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.card.device import Cards
from tests.support.card.faults import CardFault, call_site

_pool_ids = count(1)


def new_pool():
    return 0, next(_pool_ids)


class Graph:
    def __init__(self, keep_graph=False):
        self._pool, self._stream, self._work, self._borrowed = None, None, [], {}

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        cards = Cards.active
        stream = cards.device().stream
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        if self._stream:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if stream is stream.owner.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        cards.refuse_in_capture("a second capture")
        self._pool, self._stream = pool or new_pool(), stream
        stream.owner.memory.graphs.add(self)
        stream.graph, cards.thread.capturing = self, True

    def capture_end(self):
        Cards.active.thread.capturing = False
        for stream in self._stream.owner.streams:
            if stream.graph is self:
                stream.graph = None

    def add(self, work, addresses):
        self._work.append(work)
        for block in map(self._stream.owner.memory.blocks.get, addresses):
            if block and block.pool != self._pool and block not in self._borrowed:
                self._borrowed[block] = call_site()

    def replay(self):
        if not self._stream:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        cards = Cards.active
        cards.refuse_in_capture("a replay")
        cards.counts["replays"] += 1
        for block, site in self._borrowed.items():
            if not block.live:
                raise CardFault(f"a graph uses memory that has been freed since its capture, first at {site}")
        stream = self._stream.owner.stream
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
            for work in self._work:
                work(stream)

    def pool(self):
        return self._pool

    def reset(self):
        if self._stream:
            self._stream.workspace = None  # Torch frees it with the graph, whichever other graphs may use it.
        self.__init__()

    __del__ = reset
