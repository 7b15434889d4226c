"""A rank's life, phase by phase."""

import gc
import logging
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from shoal.v1.common_pb2 import ModelInfo
from shoal.v1.launch_pb2 import RankEvent
from shoal_shard.checkpoint.config import read_config
from shoal_shard.checkpoint.end_tokens import end_token_ids
from shoal_shard.checkpoint.locate import text_files
from shoal_shard.config.settings import EngineSettings
from shoal_shard.engine.assembly import assemble
from shoal_shard.engine.backend import backend_for
from shoal_shard.engine.runner import Runner
from shoal_shard.engine.tuning_table import Tuning
from shoal_shard.engine.warmup import warm_up
from shoal_shard.errors import LaunchError
from shoal_shard.host.background import in_thread
from shoal_shard.host.link import RankLink
from shoal_shard.layers.cache import State
from shoal_shard.memory.footprint import meta_parts
from shoal_shard.memory.peak import PeakMeter
from shoal_shard.memory.ranks import agree_on_plan
from shoal_shard.models.draft import DraftCheckpoint, find_draft
from shoal_shard.models.registry import build_model
from shoal_shard.parallel.world import World, choose_device
from shoal_shard.preflight.findings import enforce
from shoal_shard.preflight.rank import check_device, join_and_check
from shoal_shard.proof.proof import Proof
from shoal_shard.rank.compiling import (
    LateCompilations,
    compile_early,
    use_kernel_cache,
)
from shoal_shard.rank.flashinfer_builds import flashinfer_folder
from shoal_shard.rank.kernel_choice import agree_on_tuning, with_options
from shoal_shard.rank.loading import await_writer, fetch_weights, fill_weights
from shoal_shard.rank.loop import Leader, follow
from shoal_shard.rank.pod import Exchange, PodExchange, alone
from shoal_shard.rank.reporter import Reporter
from shoal_shard.rank.steps import StepChannel
from shoal_shard.rank.trace import StepTrace, order_trace
from shoal_shard.scheduler.grammar import Grammars
from shoal_shard.scheduler.inbox import Inbox
from shoal_shard.scheduler.pages import PagePool
from shoal_shard.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)


def run_rank(rank: int, link: RankLink, reporter: Reporter) -> None:
    reporter.enter("meeting")
    command = link.receive(None)  # The supervisor keeps the deadline.
    assert command is not None
    launch, settings = command.launch, EngineSettings.from_json(command.launch.settings_json)
    device = choose_device(settings.topology, rank, launch.replica)
    backend = backend_for(device)
    reporter.placed(str(device))
    use_kernel_cache()
    if rank == 0 and launch.replica == 0:
        for note in settings.idle_flags(backend.traits):
            log.info("%s", note)

    reporter.enter("checking")
    folder = Path(launch.folder)
    enforce(check_device(settings.kernels, device, backend.dtype(settings, read_config(folder))))
    world, findings = join_and_check(settings.topology, rank, device, launch)
    enforce(findings, show_all=rank == settings.topology.local_ranks[0])
    with torch.inference_mode():
        engine = Engine(settings, folder, world, reporter)
        leader, trace = None, StepTrace(order_trace(settings.profiling, launch, rank, backend, reporter))
        if world.shard_hosts.rank == 0:
            exchange = PodExchange(launch.welcome.pod_service_address) if settings.topology.pod_shards > 1 else alone
            leader = engine.leader(exchange, trace)
            link.send(RankEvent(model=engine.info))
        # What start-up made is here to stay, and walking it in a full collection would stall a step for 100 ms.
        gc.collect()
        gc.freeze()
        reporter.ready(engine.slowest_step_s)
        if leader:
            leader.serve(link, reporter.tick)
        else:
            follow(StepChannel(world.shard_hosts), engine.runner, trace, reporter.tick)


@dataclass(frozen=True)
class Tryout:
    """For an engine that will not serve. It always runs the proof, and leaves no record of it."""

    tuning: Tuning  # in place of the table
    most_layers: int | None = None


class Engine:
    """One rank's models and pools: planned, loaded and proven."""

    def __init__(
        self, flags: EngineSettings, folder: Path, world: World, reporter: Reporter, tryout: Tryout | None = None
    ) -> None:
        device = world.device
        backend = backend_for(device)
        reporter.enter("planning")
        config = read_config(folder)
        if tryout and tryout.most_layers:
            config = replace(config, layers=min(config.layers, tryout.most_layers))
        draft = find_draft(flags, config)
        tuning = tryout.tuning if tryout else agree_on_tuning(flags, config, draft, world)
        settings = with_options(flags, tuning)
        self._settings, self._folder, self._world = settings, folder, world
        meta = meta_parts(settings, config, world.layout, backend, tuning)
        plan = agree_on_plan(settings, config, draft, meta, world, tuning)

        folders = []
        if settings.model.load_format != "dummy":
            folders = _fetch(settings, folder, draft, reporter)
            # Without an index, only the weights themselves tell which layers are quantized.
            planned = config, draft
            config = read_config(folders[0])
            draft = replace(draft, config=read_config(folders[1])) if draft else None
            # Another node may have had the files all along, and ranks can only plan together.
            if [1] in world.exchange([int((config, draft) != planned)]):
                meta = meta_parts(settings, config, world.layout, backend, tuning)
                plan = agree_on_plan(settings, config, draft, meta, world, tuning)
        self.plan = plan
        meter = PeakMeter(device, alone=settings.topology.ranks_per_gpu == 1) if backend.traits.own_memory else None
        capacity = plan.capacity
        self.info = ModelInfo(
            name=settings.model.name,
            model_path=settings.model.model_path,
            architecture=config.architecture,
            dtype=backend.dtype(settings, config),
            vocab_size=config.vocab_size,
            context_length=capacity.context_length,
            eos_token_ids=end_token_ids(folder, config),
        )

        parts = replace(meta, device=device, context_length=capacity.row_length)
        target = build_model(config, parts)
        draft_model = draft.build(parts, target) if draft else None
        models = [target, draft_model] if draft_model else [target]
        self.proof = Proof(flags, models, parts, capacity, world, cached=not tryout)
        if (
            backend.traits.triton
            and settings.kernels.attention_backend == "flashinfer"
            and world.rank == settings.topology.local_ranks[0]
        ):
            log.info("Building FlashInfer's modules, which takes minutes unless they are on disk.")
        compiling = in_thread(partial(compile_early, models, parts, capacity, config.vocab_size))
        if self.proof.due:
            reporter.enter("proving")
            _prove_kernels(self.proof, compiling, reporter)

        reporter.enter("loading")
        fill_weights(models, folders, reporter)

        reporter.enter("warm-up")
        await_writer(compiling, flashinfer_folder(), reporter)
        self.proof.check_new_forms(reporter.tick)
        torch.cuda.empty_cache()  # The pool needs the room that the scratch tensors had.
        stages = assemble(target, draft_model, config, parts, capacity, plan.pages)
        # A prefix's pages are of no use without the state that went with them.
        stateful = any(isinstance(spec, State) for spec in target.caches)
        self._prefix_caching = not (settings.limits.disable_radix_cache or stateful)
        self.runner = Runner(
            stages, capacity, world.rank // settings.topology.shard_ranks, settings.topology.pod_shards
        )
        capture = backend.capture(settings.graphs)
        self.slowest_step_s = warm_up(self.runner, parts.kernels.warm_up_token_counts, capture, reporter.tick)
        if self.proof.due:
            self.proof.check_graphs(self.runner, reporter.tick)
        self.peak_bytes = meter.report(plan.ranks[world.rank].peak_bytes) if meter else None
        self.late_compilations = LateCompilations()
        if backend.traits.triton and not settings.kernels.plain_kernels and not tryout:
            self.late_compilations.watch()

    def leader(self, exchange: Exchange, trace: StepTrace | None = None) -> Leader:
        settings, capacity = self._settings, self.plan.capacity
        pool = PagePool(capacity, self.plan.pages, caching=self._prefix_caching)
        rows = settings.shard_requests(self.runner.shard) or capacity.running_requests
        scheduler = Scheduler(capacity, pool, rows)
        grammars = Grammars(text_files(self._folder).get("tokenizer.json"), self.info)
        inbox = Inbox(scheduler, self.info, grammars, rows + settings.limits.max_queued_requests)
        peers, overlap = StepChannel(self._world.shard_hosts), not settings.limits.disable_overlap_schedule
        return Leader(
            inbox, scheduler, self.runner, peers, exchange, self.late_compilations, trace or StepTrace(), overlap
        )


def _prove_kernels(proof: Proof, compiling: Future[None], reporter: Reporter) -> None:
    try:
        await_writer(compiling, flashinfer_folder(), reporter)
    except LaunchError:
        raise
    except Exception:
        # A kernel that does not compile fails its trial too, which names the flag that avoids it.
        proof.check_kernels(reporter.tick)
        raise
    proof.check_kernels(reporter.tick)


def _fetch(settings: EngineSettings, folder: Path, draft: DraftCheckpoint | None, reporter: Reporter) -> list[Path]:
    """The folder with each model's weights, the target's first."""
    target = fetch_weights(settings.model.model_path, settings.model.revision, folder, reporter)
    if draft is None:
        return [target]
    return [target, fetch_weights(draft.model_path, None, draft.folder, reporter) if draft.folder else target]
