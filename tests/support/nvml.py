"""Made-up GPUs behind pynvml's functions."""

from dataclasses import dataclass
from types import SimpleNamespace

import pynvml

MIB, GIB = 2**20, 2**30


@dataclass
class FakeCard:
    uuid: str
    free_bytes: int | None  # None refuses the question, as MIG does
    total_bytes: int = 80 * GIB
    name: str = "NVIDIA A800"
    capability: tuple = (8, 0)
    processes: tuple = ()  # (pid, bytes)


def nvml_answers(cards, driver, cuda):
    def memory(card):
        if card.free_bytes is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return SimpleNamespace(total=card.total_bytes, free=card.free_bytes)

    return {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver,
        "nvmlSystemGetCudaDriverVersion_v2": lambda: cuda,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlDeviceGetHandleByUUID": {card.uuid: card for card in cards}.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=0),
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetComputeRunningProcesses": lambda card: [
            SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in card.processes
        ],
    }


def fake_nvml(monkeypatch, *cards, driver="535.104.05", cuda=12020):
    for name, answer in nvml_answers(cards, driver, cuda).items():
        monkeypatch.setattr(pynvml, name, answer)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
