"""Times whole steps of a rank's engine, which is how an option shows its worth. Collectives are left out."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

from shoal_shard.config.settings import EngineSettings
from shoal_shard.engine.runner import Runner
from shoal_shard.proof.replays import request_pages, request_steps
from shoal_shard.rank.startup import Engine
from shoal_shard.scheduler.batch import Batch
from shoal_shard.scheduler.rows import as_ints

_REQUESTS = 1, 8, 32
_PROMPT_TOKENS = 32, 256
_CONTEXT = 1024
_STEPS, _ROUNDS, _ENOUGH_S = 8, 9, 1.0


def small_engine(settings: EngineSettings, max_context: int) -> EngineSettings:
    """Flags for an engine with room for the timed steps and no more, so that it starts quickly."""
    shards = settings.topology.pod_shards
    return settings.with_flags(
        context_length=min(settings.limits.context_within(max_context), _CONTEXT),
        max_running_requests=min(settings.shard_requests(0) or _REQUESTS[-1], _REQUESTS[-1]) * shards,
        max_total_tokens=2 * _CONTEXT + _REQUESTS[-1] * 2 * settings.limits.page_size,
        cuda_graph_bs=_REQUESTS,
        cuda_graph_max_bs=None,
        chunked_prefill_size=settings.limits.chunked_prefill_size or _CONTEXT * shards,
    )


def time_steps(engine: Engine) -> dict[str, float]:
    """Seconds by kind of step."""
    capacity, runner, times_s = engine.plan.capacity, engine.runner, {}
    steps = min(_STEPS, (capacity.context_length - 2) // capacity.most_new_tokens + 1)
    room = steps * capacity.most_new_tokens
    most = min(
        capacity.running_requests, capacity.prefill_tokens, engine.plan.pages // request_pages(capacity, 1, room)
    )
    for requests in sorted({min(count, most) for count in _REQUESTS}):
        admit, decode = request_steps(capacity, [1] * requests, room)
        decodes = [
            replace(decode, kv_lengths=decode.kv_lengths + step * capacity.most_new_tokens) for step in range(steps)
        ]
        times_s[f"decode of {requests}"] = _median_s(runner, admit, decodes)
    for tokens in sorted(
        {min(count, capacity.prefill_tokens, capacity.context_length - 1) for count in _PROMPT_TOKENS}
    ):
        prefill, _ = request_steps(capacity, [tokens])
        times_s[f"prefill of {tokens}"] = _median_s(runner, prefill, [prefill] * _STEPS)
    return times_s


def _median_s(runner: Runner, first: Batch, timed: Sequence[Batch]) -> float:
    """The host runs ahead of the device, as it does when serving."""

    def run(batches: Sequence[Batch]) -> None:
        pending = [runner.launch(each, (each.counts,) * runner.pod_shards, lambda _: as_ints([])) for each in batches]
        pending[-1].wait()

    rounds_s: list[float] = []
    while len(rounds_s) < _ROUNDS and sum(rounds_s) < _ENOUGH_S:
        run([first])
        start = time.perf_counter()
        run(timed)
        rounds_s.append(time.perf_counter() - start)
    return statistics.median(rounds_s) / len(timed)
