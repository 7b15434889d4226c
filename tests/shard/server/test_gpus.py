from types import SimpleNamespace

import pynvml

from shoal.v1.common_pb2 import RankStatus
from shoal_shard.server.gpus import GpuMeter
from tests.support.nvml import GIB, FakeCard, fake_nvml
from tests.support.servers import wait_for


def test_a_rank_is_given_the_latest_figures_of_the_gpu_that_cuda_gave_it(monkeypatch):
    cards = {uuid: FakeCard(uuid, free * GIB) for uuid, free in (("GPU-a", 70), ("GPU-b", 30), ("GPU-c", 5))}
    percent = {"GPU-a": 10, "GPU-b": 75}

    def rates(card):
        if card.uuid not in percent:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=percent[card.uuid])

    def figures(device):
        meter.fill(status := RankStatus(device=device))
        return status.gpu_memory_used_bytes / GIB, status.gpu_memory_total_bytes / GIB, status.gpu_utilization

    fake_nvml(monkeypatch, *cards.values())
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", cards.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    meter = GpuMeter()
    try:
        wait_for(lambda: (figures("cuda:0"), figures("cuda:1")) == ((50, 80, 0.75), (75, 80, 0)), 30)
        assert figures("cpu") == figures("") == (0, 0, 0)
        cards["GPU-b"].free_bytes = None  # A card that stops answering must not keep its last figures.
        wait_for(lambda: figures("cuda:0") == (0, 0, 0), 30)
    finally:
        meter.close()
