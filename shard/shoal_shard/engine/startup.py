"""A rank's life, phase by phase."""

import gc
import logging
from dataclasses import astuple, replace
from pathlib import Path

import psutil
import torch

from shoal.v1.common_pb2 import ModelInfo
from shoal.v1.launch_pb2 import RankEvent
from shoal_kernels.select import select_kernels
from shoal_shard.capacity import resolve_capacity
from shoal_shard.checkpoint.config import ModelConfig, read_config
from shoal_shard.checkpoint.loader import load_dummy, load_weights
from shoal_shard.checkpoint.locate import locate
from shoal_shard.engine.graphs import choose_capture
from shoal_shard.engine.loop import Leader, follow
from shoal_shard.engine.reporter import Reporter
from shoal_shard.engine.runner import Runner
from shoal_shard.engine.warmup import warm_up
from shoal_shard.layers.parts import Parts
from shoal_shard.link import RankLink
from shoal_shard.memory.pages import PagePool
from shoal_shard.memory.plan import Footprint, MemoryPlan, plan_memory
from shoal_shard.models.registry import build_model
from shoal_shard.parallel.steps import StepChannel
from shoal_shard.parallel.world import World, choose_device, join_world
from shoal_shard.scheduler.inbox import Inbox
from shoal_shard.scheduler.rows import RowLayout
from shoal_shard.scheduler.scheduler import Scheduler
from shoal_shard.settings import EngineSettings

log = logging.getLogger(__name__)


def run_rank(rank: int, link: RankLink, reporter: Reporter) -> None:
    reporter.enter("meeting")
    command = link.receive(None)  # The supervisor keeps the deadline.
    assert command is not None
    settings = EngineSettings.from_json(command.launch.settings_json)
    device = choose_device(settings, rank)
    reporter.placed(str(device))
    world = join_world(settings, rank, device, command.launch)
    with torch.inference_mode():
        engine = Engine(settings, Path(command.launch.folder), world, reporter)
        leader = engine.leader() if world.shard_hosts.rank == 0 else None
        if leader:
            link.send(RankEvent(model=engine.info))
        # What start-up made is here to stay, and walking it in a full collection would stall a step for 100 ms.
        gc.collect()
        gc.freeze()
        reporter.ready(engine.slowest_step_s)
        if leader:
            leader.serve(link, reporter.tick)
        else:
            follow(StepChannel(world.shard_hosts), engine.runner, reporter.tick)


class Engine:
    """One rank's model and pool: planned, loaded and proven."""

    def __init__(self, settings: EngineSettings, folder: Path, world: World, reporter: Reporter) -> None:
        self._settings, self._world = settings, world
        device = world.device
        reporter.enter("planning")
        config = read_config(folder)
        dtype = settings.dtype if settings.dtype != "auto" else config.dtype if device.type == "cuda" else "float32"
        kernels = select_kernels(device, settings.plain_kernels)
        parts = Parts(
            kernels, world.layout, getattr(torch, dtype), device, settings.context_length or config.max_context
        )
        self.plan = plan = _plan(settings, config, parts, world)
        capacity = plan.capacity
        self.info = ModelInfo(
            name=settings.served_model_name or settings.model_path,
            model_path=settings.model_path,
            architecture=config.architecture,
            dtype=dtype,
            vocab_size=config.vocab_size,
            context_length=capacity.context_length,
            eos_token_ids=config.eos_token_ids,
        )

        reporter.enter("loading")
        model = build_model(config, parts)
        if settings.load_format == "dummy":
            load_dummy(model)
        else:
            load_weights(model, locate(settings.model_path, weights=True, revision=settings.revision), reporter.loaded)
        reporter.loaded(1, 1)
        self.runner = Runner(model, kernels, capacity, config.vocab_size, plan.pages, device)

        reporter.enter("warm-up")
        for shape in model.attention_shapes:
            kernels.warm_up(shape, self.runner.kv[0], capacity.prefill_tokens)
        capture = choose_capture(device, record_on_cpu=settings.record_cpu_graphs)
        self.slowest_step_s = warm_up(self.runner, capacity, capture, reporter.tick)

    def leader(self) -> Leader:
        settings, capacity = self._settings, self.plan.capacity
        pool = PagePool(self.plan.pages, capacity.page_size, caching=not settings.disable_radix_cache)
        scheduler = Scheduler(capacity, pool)
        inbox = Inbox(scheduler, self.info, capacity.running_requests + settings.max_queued_requests)
        peers = StepChannel(self._world.shard_hosts)
        return Leader(inbox, scheduler, self.runner, peers, overlap=not settings.disable_overlap_schedule)


def _plan(settings: EngineSettings, config: ModelConfig, parts: Parts, world: World) -> MemoryPlan:
    on_gpu = world.device.type == "cuda"
    capacity = resolve_capacity(settings, parts.context_length, on_gpu=on_gpu)
    model = build_model(config, replace(parts, device=torch.device("meta")))
    other_bytes = (
        4 * RowLayout(capacity).size
        + model.activation_bytes(capacity.step_tokens, capacity.step_tokens)
        + 16 * capacity.running_requests * config.vocab_size
    )
    free_bytes = (
        torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available // len(settings.local_ranks)
    )
    own = [*astuple(Footprint(model.weight_bytes, other_bytes, model.kv_shape.token_bytes)), free_bytes]
    ranks = [(Footprint(*numbers[:-1]), numbers[-1]) for numbers in world.exchange(own)]
    return plan_memory(settings, capacity, ranks, on_gpu=on_gpu)
