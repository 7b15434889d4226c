"""Copies between host and device that never make the host wait for queued work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shoal_shard.scheduler.batch import Outcome

_NO_SCORES = np.empty((0, 0), np.float32)


def upload(arrays: Sequence[NDArray[np.integer]], device: torch.device) -> Sequence[Tensor]:
    """Sends the arrays in one copy. Each starts on a 16-byte boundary, which is what kernels are compiled for."""
    sizes = [size for array in arrays for size in (len(array), -len(array) % 4)]
    staging = _staging(sum(sizes), device)
    view, start = staging.numpy(), 0
    for array, gap in zip(arrays, sizes[1::2], strict=True):
        view[start : start + len(array)] = array
        start += len(array) + gap
    return staging.to(device, non_blocking=True).split_with_sizes(sizes)[::2]


def _staging(size: int, device: torch.device) -> Tensor:
    """PyTorch reuses a pinned block only once the copy out of it has finished."""
    return torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")


class Mirror:
    """A padded array at a fixed address on the device. It is sent only when it changes."""

    def __init__(self, size: int, padding: int, device: torch.device) -> None:
        self.tensor = torch.full((size,), padding, dtype=torch.int32, device=device)
        self._padding = padding
        self._shown = b""

    def show(self, array: NDArray[np.int32]) -> None:
        if (contents := array.tobytes()) != self._shown:
            staging = _staging(len(self.tensor), self.tensor.device)
            view = staging.numpy()
            view[: len(array)], view[len(array) :] = array, self._padding
            self.tensor.copy_(staging, non_blocking=True)
            self._shown = contents


class Download:
    """Copies of tensors, as they are at this point of the queue, on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[NDArray[Any]]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [copy.numpy() for copy in self._copies]


class PendingOutcome:
    def __init__(self, drawn: Tensor, accepted: dict[str, Tensor], scores: list[Tensor], from_graph: bool) -> None:
        self.from_graph = from_graph
        self._tensors = {"drawn": drawn, **accepted, **({"scores": torch.cat(scores)} if scores else {})}
        self._download = Download(list(self._tensors.values()))

    def wait(self) -> Outcome:
        arrays = dict(zip(self._tensors, self._download.wait(), strict=True))
        kept, checked = (arrays["kept"].tolist(), arrays["checked"].tolist()) if "kept" in arrays else (None, None)
        return Outcome(arrays["drawn"].tolist(), kept, arrays.get("scores", _NO_SCORES), checked)
