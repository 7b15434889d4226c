"""Copies between host and device that never make the host wait for queued work."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal_shard.scheduler.batch import Outcome
from shoal_shard.scheduler.rows import Ints


def upload(arrays: Sequence[Ints], device: torch.device) -> list[Tensor]:
    """Sends the arrays in one copy. Each starts on a 16-byte boundary, which is what kernels are compiled for."""
    *starts, size = accumulate((-(-len(array) // 4) * 4 for array in arrays), initial=0)
    # PyTorch reuses a pinned block only once the copy out of it has finished.
    staging = torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")
    view = staging.numpy()
    for start, array in zip(starts, arrays, strict=True):
        view[start : start + len(array)] = array
    sent = staging.to(device, non_blocking=True)
    return [sent[start : start + len(array)] for start, array in zip(starts, arrays, strict=True)]


class PendingOutcome:
    """A step's results on their way to the host."""

    def __init__(self, tokens: Tensor, scores: list[Tensor], from_graph: bool) -> None:
        self.from_graph = from_graph
        self._tokens = tokens.to("cpu", non_blocking=True, copy=True)
        self._scores = torch.cat(scores).to("cpu", non_blocking=True) if scores else None
        self._arrived = torch.cuda.current_stream().record_event() if tokens.is_cuda else None

    def wait(self) -> Outcome:
        if self._arrived is not None:
            self._arrived.synchronize()
        scores = np.empty((0, 0), np.float32) if self._scores is None else self._scores.numpy()
        return Outcome(self._tokens.tolist(), scores)
