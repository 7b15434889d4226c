"""The plan as running ranks make it: each measures itself, they exchange numbers, and all reach one verdict."""

import json
import logging
import os
from dataclasses import astuple, replace

import torch

from shoal_shard.checkpoint.config import ModelConfig
from shoal_shard.config.capacity import Capacity
from shoal_shard.config.settings import EngineSettings
from shoal_shard.config.sizes import parse_free_memory
from shoal_shard.engine.tuning_table import Tuning
from shoal_shard.errors import LaunchError
from shoal_shard.host.memory import host_free_bytes
from shoal_shard.host.nvml import describe_holders, read_driver
from shoal_shard.layers.parts import Parts
from shoal_shard.memory.explain import describe_pool, describe_rank, describe_refusal
from shoal_shard.memory.footprint import RankSizer
from shoal_shard.memory.free import ranks_on_gpu
from shoal_shard.memory.plan import Footprint, FreeMemory, MemoryPlan, plan_launch
from shoal_shard.memory.planner import Planner
from shoal_shard.models.draft import DraftCheckpoint
from shoal_shard.parallel.world import World

log = logging.getLogger(__name__)


def agree_on_plan(
    settings: EngineSettings,
    config: ModelConfig,
    draft: DraftCheckpoint | None,
    meta: Parts,
    world: World,
    tuning: Tuning,
) -> MemoryPlan:
    """Every rank must call this. Raises LaunchError on all of them if the launch does not fit."""
    on_gpu = world.device.type == "cuda"
    sizer = RankSizer(config, draft, meta, on_gpu=on_gpu)
    # No rank looks at memory until all have their contexts and communicators.
    pids = [pid for (pid,) in world.exchange([os.getpid()])]
    free = _exchange_free(world, _measure_free(settings, world, [pids[rank] for rank in settings.local_ranks]))

    def measure(capacity: Capacity) -> list[Footprint]:
        return [Footprint(*numbers) for numbers in world.exchange(list(astuple(sizer.footprint(capacity))))]

    plan = plan_launch(settings, config.max_context, measure, free, sizer.windows, on_gpu=on_gpu)
    if not plan.fits:
        planner = Planner(config, draft, on_gpu=on_gpu, tuning=tuning)
        raise LaunchError(describe_refusal(plan, planner.remedies(settings, plan)))
    log.info("%s", "\n".join(describe_rank(world.rank, plan.ranks[world.rank])))
    if world.rank == settings.local_ranks[0]:
        log.info("%s", describe_pool(plan))
        for note in plan.notes:
            log.warning("%s", note)
    return plan


def _measure_free(settings: EngineSettings, world: World, local_pids: list[int]) -> FreeMemory:
    if world.device.type == "cuda":
        free = _free_on_gpu(world.device, ranks_on_gpu(settings, world.device.index or 0), local_pids)
    else:
        free = FreeMemory("the CPU", host_free_bytes() // (len(local_pids) * settings.replicas))
    if settings.free_memory:
        cap_bytes = parse_free_memory(settings.free_memory, settings.ranks)[world.rank]
        if cap_bytes < free.free_bytes:
            return replace(free, device=f"{free.device}, capped by --free-memory", free_bytes=cap_bytes)
    return free


def _free_on_gpu(device: torch.device, sharers: int, local_pids: list[int]) -> FreeMemory:
    properties = torch.cuda.get_device_properties(device)
    free_bytes, holders = torch.cuda.mem_get_info(device)[0], ""
    driver = read_driver()
    # CUDA and NVML number cards differently, but agree on UUIDs. Under MIG, only CUDA knows the slice.
    for gpu in driver.gpus if driver else ():
        if gpu.uuid == f"GPU-{properties.uuid}" and gpu.free_bytes is not None:
            free_bytes, holders = min(free_bytes, gpu.free_bytes), describe_holders(gpu, local_pids)
    return FreeMemory(f"{device}, {properties.name}", free_bytes // sharers, holders=holders)


def _exchange_free(world: World, own: FreeMemory) -> list[FreeMemory]:
    return [FreeMemory(*json.loads(text)) for text in world.exchange_text(json.dumps(astuple(own)))]
