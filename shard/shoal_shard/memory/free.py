"""What each rank will have, seen from outside before any of them has started."""

import os

from shoal_shard.config.settings import EngineSettings
from shoal_shard.config.sizes import parse_free_memory
from shoal_shard.errors import LaunchError
from shoal_shard.host.memory import host_free_bytes
from shoal_shard.host.nvml import describe_holders, read_driver, visible_gpus
from shoal_shard.memory.plan import FreeMemory

# Allowances for what a rank takes before it plans. A real start measures instead.
CUDA_CONTEXT_BYTES = 640 * 2**20
COMMUNICATION_BYTES = 768 * 2**20
PROCESS_BYTES = 384 * 2**20


def foresee_free_memory(settings: EngineSettings) -> tuple[list[FreeMemory], bool]:
    """Each rank's memory, and whether it is on a GPU. Other nodes are taken to be like this one."""
    if settings.free_memory:
        on_gpu = settings.device != "cpu"
        sizes = parse_free_memory(settings.free_memory, settings.ranks)
        return [FreeMemory("a GPU" if on_gpu else "the CPU", size) for size in sizes], on_gpu
    local = len(settings.local_ranks)
    driver = None if settings.device == "cpu" else read_driver()
    gpus = visible_gpus(driver.gpus, os.environ) if driver else []
    if not gpus and settings.device != "cuda":
        return [
            FreeMemory("the CPU", host_free_bytes() // (local * settings.replicas), PROCESS_BYTES)
        ] * settings.ranks, False
    advice = "--free-memory plans for GPUs that are not here, as in --free-memory 79GiB."
    if (needed := -(-local * settings.replicas // settings.ranks_per_gpu)) > len(gpus):
        raise LaunchError(f"This node's ranks need {needed} GPUs, and {len(gpus)} are visible. {advice}")
    runtime_bytes = CUDA_CONTEXT_BYTES + (COMMUNICATION_BYTES if settings.ranks > 1 else 0)
    free = []
    for rank in range(local * settings.replicas):
        index = rank // settings.ranks_per_gpu
        gpu = gpus[index]
        if gpu.free_bytes is None:
            raise LaunchError(f"NVML does not say how much of cuda:{index} is free, as happens under MIG. {advice}")
        share_bytes = gpu.free_bytes // ranks_on_gpu(settings, index)
        free.append(FreeMemory(f"cuda:{index}, {gpu.name}", share_bytes, runtime_bytes, describe_holders(gpu)))
    # Each replica makes a plan of its own, and the launch needs the tightest of them to fit.
    replicas = [free[first : first + local] for first in range(0, len(free), local)]
    return min(replicas, key=lambda ranks: min(has.free_bytes for has in ranks)) * settings.nnodes, True


def ranks_on_gpu(settings: EngineSettings, index: int) -> int:
    return min(settings.ranks_per_gpu, len(settings.local_ranks) * settings.replicas - index * settings.ranks_per_gpu)
