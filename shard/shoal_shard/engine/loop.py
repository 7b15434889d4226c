"""The step loops: a leader's, and a peer's."""

from collections.abc import Callable

from shoal.v1.common_pb2 import ShardLoad
from shoal.v1.launch_pb2 import RankEvent
from shoal_shard.engine.runner import Runner
from shoal_shard.engine.transfer import PendingOutcome
from shoal_shard.link import RankLink
from shoal_shard.parallel.steps import StepChannel
from shoal_shard.scheduler.inbox import Inbox
from shoal_shard.scheduler.scheduler import Scheduled, Scheduler

_HEARTBEAT_S = 0.5
_COMMANDS_PER_STEP = 256  # A flood of messages must not keep the running requests from their next step.


class Leader:
    def __init__(self, inbox: Inbox, scheduler: Scheduler, runner: Runner, peers: StepChannel, overlap: bool) -> None:
        self.inbox = inbox
        self._scheduler = scheduler
        self._runner = runner
        self._peers = peers
        self._overlap = overlap
        self._unread: tuple[Scheduled, PendingOutcome] | None = None
        self._graph_steps = 0
        self._eager_steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._unread or self._scheduler.running or self._scheduler.queue)

    def serve(self, link: RankLink, tick: Callable[[], None]) -> None:
        """Runs until it has been drained."""
        while self.busy or not self.inbox.draining:
            self._read_commands(link)
            link.send(self.step())
            tick()
        self._peers.end()

    def step(self) -> RankEvent:
        """Enqueues the next step, and only then waits for the tokens of the one before it."""
        launched = None
        if scheduled := self._scheduler.schedule():
            pod = (scheduled.batch.counts,)
            self._peers.send(scheduled.batch, pod)
            launched = scheduled, self._runner.launch(scheduled.batch, pod)
            self._graph_steps += launched[1].from_graph
            self._eager_steps += not launched[1].from_graph
        elif not self._unread:
            self._peers.heartbeat()
        due, self._unread = (self._unread, launched) if self._overlap else (launched, None)
        if due:
            self.inbox.forget(self._scheduler.commit(due[0], due[1].wait()))
        messages = {stream: outbox.take() for stream, outbox in self.inbox.outboxes.items() if outbox}
        return RankEvent(load=self._load(), messages=messages)

    def _read_commands(self, link: RankLink) -> None:
        for count in range(_COMMANDS_PER_STEP):
            command = link.receive(0 if count or self.busy else _HEARTBEAT_S)
            if command is None:
                return
            if command.drain:
                self.inbox.draining = True
            elif command.close:
                self.inbox.close(command.stream)
            else:
                self.inbox.receive(command.stream, command.work)

    def _load(self) -> ShardLoad:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return ShardLoad(
            running_requests=len(scheduler.running),
            queued_requests=len(scheduler.queue),
            total_pages=pool.total_pages,
            free_pages=pool.free_pages,
            cached_pages=pool.cached_pages,
            page_size=pool.page_size,
            preemptions=scheduler.preemptions,
            graph_steps=self._graph_steps,
            eager_steps=self._eager_steps,
        )


def follow(leader: StepChannel, runner: Runner, tick: Callable[[], None]) -> None:
    """A peer repeats its leader's steps. It waits for them too, so that a fault on its device is raised here."""
    unread = None
    for step in leader.receive():
        due, unread = unread, runner.launch(*step) if step else None
        if due:
            due.wait()
        tick()
