"""How full and how busy the ranks' GPUs are."""

import contextlib
import threading

import pynvml

from shoal.v1.common_pb2 import RankStatus
from shoal_shard.host.nvml import read_driver, visible_gpus

_READ_EVERY_S = 1.0


class GpuMeter:
    """NVML blocks when a GPU is in trouble, which is when the supervisor must not. So each GPU has a thread."""

    def __init__(self) -> None:
        self._readings: dict[int, tuple[int, int, float]] = {}  # by CUDA's number: used, total, utilization
        self._closed = threading.Event()

    def fill(self, status: RankStatus) -> None:
        """Gives a local rank's status the latest figures. They stay 0 on the CPU, and where NVML will not say."""
        if not status.device.startswith("cuda:"):
            return
        index = int(status.device.removeprefix("cuda:"))
        if index not in self._readings:
            self._readings[index] = 0, 0, 0.0
            threading.Thread(target=self._watch, args=(index,), daemon=True).start()
        status.gpu_memory_used_bytes, status.gpu_memory_total_bytes, status.gpu_utilization = self._readings[index]

    def close(self) -> None:
        self._closed.set()

    def _watch(self, index: int) -> None:
        if index >= len(gpus := visible_gpus(read_driver())):
            return
        with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpus[index].uuid)
            while not self._closed.is_set():
                self._readings[index] = _read(handle)
                self._closed.wait(_READ_EVERY_S)


def _read(handle: object) -> tuple[int, int, float]:
    used_bytes, total_bytes, utilization = 0, 0, 0.0
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        used_bytes, total_bytes = memory.total - memory.free, memory.total
        utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    return used_bytes, total_bytes, utilization
