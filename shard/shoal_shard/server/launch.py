"""One life of a node's ranks: start them, watch them, and end them."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from shoal.v1.common_pb2 import SHARD_STATE_DRAINING, SHARD_STATE_FAILED, SHARD_STATE_SERVING, ShardState
from shoal.v1.launch_pb2 import NodeMessage, RankCommand, RankEvent, RankLaunch, RankReport, Welcome
from shoal_shard.checkpoint.config import read_config
from shoal_shard.checkpoint.locate import locate, text_files
from shoal_shard.errors import LaunchError
from shoal_shard.server.front import Front
from shoal_shard.server.network import interface_of, internal_host, listen
from shoal_shard.server.nodes import connect_nodes, introduce
from shoal_shard.server.process import RankProcess
from shoal_shard.server.progress import StartupProgress
from shoal_shard.server.roster import Roster
from shoal_shard.settings import EngineSettings

log = logging.getLogger(__name__)

_WATCH_EVERY_S = 0.1
_T = TypeVar("_T")


class Launch:
    def __init__(self, settings: EngineSettings, fronts: dict[int, Front]) -> None:
        """`fronts` holds this node's endpoints by the rank of their shard's leader."""
        self.served = False
        self._settings = settings
        self._fronts = fronts
        self._roster = Roster(settings.ranks, settings.watchdog_timeout, settings.startup_timeout)
        self._nodes = connect_nodes(settings, self._hear_node)
        self._processes: dict[int, RankProcess] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._progress = StartupProgress()
        self._met = False
        self._failure: str | None = None
        self._drain_asked = False

    async def run(self, on_serving: Callable[[], None], stop: asyncio.Event) -> str | None:
        """Returns why the launch failed, or None if it was asked to stop."""
        try:
            try:
                failure = await self._start_and_watch(on_serving, stop)
            except (LaunchError, OSError) as error:
                failure = error.strerror if isinstance(error, OSError) and not error.filename else None
                failure = failure or str(error)
            self._progress.close()
            if failure:
                self._nodes.tell(NodeMessage(failure=failure))
                log.error("%s", failure)
                await self._enter(SHARD_STATE_FAILED, failure)
            return failure
        finally:
            for task in self._tasks:
                task.cancel()
            for process in self._processes.values():
                process.child.kill()
            await asyncio.gather(self._nodes.close(), *(process.close() for process in self._processes.values()))

    async def _start_and_watch(self, on_serving: Callable[[], None], stop: asyncio.Event) -> str | None:
        settings = self._settings
        host = internal_host(settings)
        with contextlib.ExitStack() as stack:
            launch = RankLaunch(settings_json=settings.to_json(), interface=interface_of(host))
            if settings.ranks > 1 and settings.node_rank == 0:
                store = stack.enter_context(listen(host))
                launch.welcome.CopyFrom(Welcome(store_host=host, store_port=store.getsockname()[1]))
                launch.store_fd = store.fileno()
            # The ranks import torch while the model is looked up and the nodes meet.
            for rank in settings.local_ranks:
                await self._spawn(rank, [launch.store_fd] if rank == 0 and launch.store_fd else [])
        preparing = asyncio.create_task(self._prepare(launch))
        self._tasks.append(preparing)
        return await self._watch(preparing, on_serving, stop)

    async def _spawn(self, rank: int, inherited_fds: list[int]) -> None:
        process = self._processes[rank] = RankProcess(rank, inherited_fds)
        await process.connect()
        self._hear_rank(process.report)
        self._tasks.append(asyncio.create_task(process.listen(partial(self._hear_event, rank))))
        if rank in self._fronts:
            self._fronts[rank].leader = process.send

    async def _prepare(self, launch: RankLaunch) -> None:
        settings = self._settings
        folder = await _in_background(partial(locate, settings.model_path, weights=False, revision=settings.revision))
        read_config(folder)  # Refuses what it can without waiting for torch.
        files = text_files(folder)
        for front in self._fronts.values():
            front.model.files.update(files)
        if settings.nnodes > 1:
            log.info("Waiting for %d nodes to meet at %s", settings.nnodes, settings.dist_init_addr)
        launch.welcome.CopyFrom(await self._nodes.meet(introduce(settings, files["config.json"]), launch.welcome))
        launch.folder, self._met = str(folder), True
        for process in self._processes.values():
            self._hear_rank(process.report)
            process.send(RankCommand(launch=launch))

    async def _watch(
        self, preparing: asyncio.Task[None], on_serving: Callable[[], None], stop: asyncio.Event
    ) -> str | None:
        drain_deadline: float | None = None
        while True:
            before = time.monotonic()
            await asyncio.sleep(_WATCH_EVERY_S)
            now = time.monotonic()
            if now - before > 1 or not self._met:  # The meeting has a deadline of its own.
                self._roster.excuse(now - before)
            if preparing.done():
                preparing.result()
            self._look_at_ranks()
            if self._roster.finished:
                return None
            if failure := await self._diagnose(now):
                return failure
            if (stop.is_set() or self._drain_asked) and drain_deadline is None:
                if not self.served:
                    self._nodes.tell(
                        NodeMessage(failure=f"Node {self._settings.node_rank} was stopped during start-up.")
                    )
                    return None
                drain_deadline = now + self._settings.drain_timeout
                await self._drain()
            elif drain_deadline is not None and now > drain_deadline:
                log.warning("Requests were still open after --drain-timeout %g s", self._settings.drain_timeout)
                return None
            elif self._roster.ready and not self.served:
                self.served = True
                await self._enter(SHARD_STATE_SERVING)
                on_serving()

    def _look_at_ranks(self) -> None:
        for process in self._processes.values():
            if not process.report.stopped and process.is_stopped():
                process.report.stopped = True
                self._hear_rank(process.report)
        for front in self._fronts.values():
            front.ranks = self._roster.statuses
            front.share_load()
        if not self.served:
            self._progress.show(self._roster.reports)

    async def _diagnose(self, now: float) -> str | None:
        verdict = self._roster.verdict(now)
        if verdict is None:
            return self._failure
        process = self._processes.get(verdict.report.status.rank)
        return verdict.describe(await process.current_stack() if process and verdict.stuck else "")

    async def _drain(self) -> None:
        log.info("Draining: open requests have %g s to finish", self._settings.drain_timeout)
        self._nodes.tell(NodeMessage(drain=True))
        await self._enter(SHARD_STATE_DRAINING)
        for front in self._fronts.values():
            if front.leader:
                front.leader(RankCommand(drain=True))

    async def _enter(self, state: ShardState.ValueType, failure: str = "") -> None:
        for front in self._fronts.values():
            await front.enter(state, failure)

    def _hear_event(self, rank: int, event: RankEvent) -> None:
        if event.HasField("report"):
            self._hear_rank(event.report)
        else:
            self._fronts[rank].deliver(event)

    def _hear_rank(self, report: RankReport) -> None:
        self._roster.update(report, time.monotonic())
        if self._met:
            self._nodes.tell(NodeMessage(report=report))

    def _hear_node(self, message: NodeMessage) -> None:
        if message.HasField("report"):
            self._roster.update(message.report, time.monotonic())
        self._drain_asked |= message.drain
        self._failure = self._failure or message.failure or None


def _in_background(work: Callable[[], _T]) -> asyncio.Future[_T]:
    """As `asyncio.to_thread`, but a download that hangs does not keep the process from exiting."""
    result: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        result.set_running_or_notify_cancel()
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)
