"""This machine's GPUs as NVML reports them, which takes no CUDA context and so no memory."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pynvml

from shoal_shard.config.sizes import show_bytes

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # The kernel gives its first namespace this fixed inode.
_T = TypeVar("_T")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int
    free_bytes: int | None  # None where NVML may not say, as under MIG
    process_bytes: tuple[tuple[int, int], ...]  # (pid, bytes)


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]  # the newest that it supports in full
    gpus: tuple[Gpu, ...]  # in PCI order, visible to CUDA or not


def read_driver() -> Driver | None:
    """None where there is no working NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        # The second version asks the libcuda that is in use, and so honours a forward-compatibility package.
        cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion_v2) or pynvml.nvmlSystemGetCudaDriverVersion()
        gpus = (_ask(_read_gpu, index) for index in range(pynvml.nvmlDeviceGetCount()))
        version = pynvml.nvmlSystemGetDriverVersion()
        return Driver(version, (cuda // 1000, cuda % 1000 // 10), tuple(gpu for gpu in gpus if gpu))
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _ask(question: Callable[..., _T], *arguments: Any) -> _T | None:
    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def _read_gpu(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        capability=tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
        total_bytes=memory.total if memory else 0,
        free_bytes=memory.free if memory else None,
        process_bytes=tuple((process.pid, process.usedGpuMemory or 0) for process in processes),
    )


def visible_gpus(driver: Driver | None, environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    """The GPUs in the order that CUDA will number them. Like CUDA, this stops at the first entry that names none."""
    gpus = list(driver.gpus) if driver else []
    if environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA puts the fastest first, by a rule that it does not publish. Equal cards stay in PCI order.
        gpus.sort(key=lambda gpu: (gpu.capability, gpu.total_bytes >> 32), reverse=True)
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in (part.strip() for part in listed.split(",")):
        if entry.startswith("MIG-"):  # A process gets one slice, whose memory only CUDA can measure.
            return chosen + [replace(gpu, free_bytes=None) for gpu in gpus[:1]]
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        else:
            matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []  # CUDA rejects the whole list.
        chosen += matches
    return chosen


def describe_holders(gpu: Gpu, own_pids: Sequence[int] = ()) -> str:
    """Who has this GPU's memory, largest first. NVML's process ids mean nothing inside a container."""
    others = sorted((entry for entry in gpu.process_bytes if entry[0] not in own_pids), key=lambda entry: -entry[1])
    if _in_container() or not others:
        used_bytes = gpu.total_bytes - (gpu.free_bytes or 0)
        used_bytes -= sum(size for pid, size in gpu.process_bytes if pid in own_pids)
        # An idle card has some in use too, by the driver and by this launch's own contexts.
        return f"{show_bytes(used_bytes)} in use on the card" if used_bytes > gpu.total_bytes // 20 else ""
    return ", ".join(f"{_process_name(pid)} {show_bytes(size)}" for pid, size in others)


def _in_container() -> bool:
    with contextlib.suppress(OSError):
        return Path("/proc/self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE
    return False


def _process_name(pid: int) -> str:
    # Only the name: a command line may hold a secret.
    with contextlib.suppress(psutil.Error):
        return f"{psutil.Process(pid).name()!r} (pid {pid})"
    return f"pid {pid}"
