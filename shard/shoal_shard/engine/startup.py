"""A rank's life, phase by phase."""

import gc
from dataclasses import replace
from pathlib import Path

import torch

from shoal.v1.common_pb2 import ModelInfo
from shoal.v1.launch_pb2 import RankEvent
from shoal_shard.checkpoint.config import read_config
from shoal_shard.checkpoint.loader import load_dummy, load_weights
from shoal_shard.engine.compiling import CountingLeader, LateCompilations, attention_warm_up, use_kernel_cache
from shoal_shard.engine.graphs import choose_capture
from shoal_shard.engine.loading import fetch_weights, in_thread
from shoal_shard.engine.loop import Leader, follow
from shoal_shard.engine.reporter import Reporter
from shoal_shard.engine.runner import Runner
from shoal_shard.engine.warmup import warm_up
from shoal_shard.link import RankLink
from shoal_shard.memory.footprint import choose_dtype, meta_parts
from shoal_shard.memory.pages import PagePool
from shoal_shard.memory.ranks import PeakMeter, agree_on_plan
from shoal_shard.models.registry import build_model
from shoal_shard.parallel.steps import StepChannel
from shoal_shard.parallel.world import World, choose_device
from shoal_shard.preflight.findings import enforce
from shoal_shard.preflight.rank import check_device, join_and_check
from shoal_shard.scheduler.inbox import Inbox
from shoal_shard.scheduler.scheduler import Scheduler
from shoal_shard.settings import EngineSettings


def run_rank(rank: int, link: RankLink, reporter: Reporter) -> None:
    reporter.enter("meeting")
    command = link.receive(None)  # The supervisor keeps the deadline.
    assert command is not None
    settings = EngineSettings.from_json(command.launch.settings_json)
    device = choose_device(settings, rank)
    reporter.placed(str(device))
    use_kernel_cache()

    reporter.enter("checking")
    folder = Path(command.launch.folder)
    enforce(check_device(settings, device, choose_dtype(settings, read_config(folder), on_gpu=device.type == "cuda")))
    world, findings = join_and_check(settings, rank, device, command.launch)
    enforce(findings, show_all=rank == settings.local_ranks[0])
    with torch.inference_mode():
        engine = Engine(settings, folder, world, reporter)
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
        on_gpu = device.type == "cuda"
        reporter.enter("planning")
        config = read_config(folder)
        meta = meta_parts(settings, config, world.layout, on_gpu=on_gpu)
        self.plan = plan = agree_on_plan(settings, config, meta, world)
        meter = PeakMeter(device, alone=settings.ranks_per_gpu == 1) if on_gpu else None
        capacity = plan.capacity
        self.info = ModelInfo(
            name=settings.served_model_name or settings.model_path,
            model_path=settings.model_path,
            architecture=config.architecture,
            dtype=choose_dtype(settings, config, on_gpu=on_gpu),
            vocab_size=config.vocab_size,
            context_length=capacity.context_length,
            eos_token_ids=config.eos_token_ids,
        )

        weights = None if settings.load_format == "dummy" else fetch_weights(settings, folder, reporter)
        reporter.enter("loading")
        model = build_model(config, replace(meta, device=device, context_length=capacity.context_length))
        compiling = in_thread(attention_warm_up(model, meta.kernels, plan, device))
        if weights:
            load_weights(model, weights, reporter.loaded)
        else:
            load_dummy(model)
        reporter.loaded(1, 1)

        reporter.enter("warm-up")
        compiling.result()
        torch.cuda.empty_cache()  # The pool needs the room that the scratch tensors had.
        self.runner = Runner(model, meta.kernels, capacity, config.vocab_size, plan.pages, device)
        capture = choose_capture(device, record_on_cpu=settings.record_cpu_graphs)
        self.slowest_step_s = warm_up(self.runner, capacity, capture, reporter.tick)
        self.peak_bytes = meter.report(plan.ranks[world.rank].peak_bytes) if meter else None
        self.late_compilations = LateCompilations()
        if on_gpu and not settings.plain_kernels:
            self.late_compilations.watch()

    def leader(self) -> Leader:
        settings, capacity = self._settings, self.plan.capacity
        pool = PagePool(self.plan.pages, capacity.page_size, caching=not settings.disable_radix_cache)
        scheduler = Scheduler(capacity, pool)
        inbox = Inbox(scheduler, self.info, capacity.running_requests + settings.max_queued_requests)
        peers = StepChannel(self._world.shard_hosts)
        overlap = not settings.disable_overlap_schedule
        return CountingLeader(self.late_compilations, inbox, scheduler, self.runner, peers, overlap=overlap)
