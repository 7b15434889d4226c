"""Turns traces into rates and percentiles."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shoal_cli.bench.targets import Trace
from shoal_cli.bench.workloads import Workload
from shoal_cli.terminal import print_table

PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Run:
    """One timed pass over a workload. Failed requests add to its duration, and to none of its other figures."""

    duration_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    tokens_per_s: float
    ttft_ms: dict[str, float]
    inter_token_ms: dict[str, float]
    client_busy: float  # The share of one core that the busiest client process used.
    errors: dict[str, int]  # How many requests failed with each message.


@dataclass(frozen=True)
class Result:
    """The figures of the run with the median rate, and every run."""

    workload: str
    counts: Literal["input", "output"]
    tokens_per_s: float
    ttft_ms: dict[str, float]
    inter_token_ms: dict[str, float]
    failed_requests: int  # Over all runs.
    runs: list[Run]
    lengths: list[tuple[int, int]]  # Each request's prompt and output.


def inter_token_s(trace: Trace) -> list[float]:
    """One time for each token after the first message: a message of n tokens gives each a nth of the wait for it."""
    tokens = np.array(trace.arrival_tokens[1:], dtype=int)
    times_s: list[float] = np.repeat(np.diff(trace.arrivals_s) / tokens, tokens).tolist()
    return times_s


def percentiles_ms(times_s: list[float]) -> dict[str, float]:
    if not times_s:
        return {}
    values_s = np.percentile(times_s, PERCENTILES)
    return {f"p{rank}": 1e3 * float(value_s) for rank, value_s in zip(PERCENTILES, values_s, strict=True)}


def measure(workload: Workload, traces: list[Trace], client_cpu_s: float) -> Run:
    duration_s = max(trace.ended_s for trace in traces) - min(trace.sent_s for trace in traces)
    good = [trace for trace in traces if not trace.error]
    tokens = {"input": sum(trace.input_tokens for trace in good), "output": sum(trace.output_tokens for trace in good)}
    return Run(
        duration_s=duration_s,
        input_tokens=tokens["input"],
        output_tokens=tokens["output"],
        cached_tokens=sum(trace.cached_tokens for trace in good),
        tokens_per_s=tokens[workload.counts] / duration_s,
        ttft_ms=percentiles_ms([trace.arrivals_s[0] - trace.sent_s for trace in good]),
        inter_token_ms=percentiles_ms([time_s for trace in good for time_s in inter_token_s(trace)]),
        client_busy=client_cpu_s / duration_s,
        errors=dict(Counter(trace.error for trace in traces if trace.error)),
    )


def summarize(workload: Workload, runs: list[Run]) -> Result:
    median = sorted(runs, key=lambda run: run.tokens_per_s)[(len(runs) - 1) // 2]
    return Result(
        workload=workload.name,
        counts=workload.counts,
        tokens_per_s=median.tokens_per_s,
        ttft_ms=median.ttft_ms,
        inter_token_ms=median.inter_token_ms,
        failed_requests=sum(sum(run.errors.values()) for run in runs),
        runs=runs,
        lengths=[(shape.prompt_tokens, shape.output_tokens) for shape in workload.shapes],
    )


def print_results(results: list[Result]) -> None:
    ranks = " / ".join(f"p{rank}" for rank in PERCENTILES)
    header = ["Workload", "Requests", "Tokens/s", f"TTFT ms\n{ranks}", f"Inter-token ms\n{ranks}", "Failed"]
    print_table(header, map(_row, results))


def _row(result: Result) -> list[str]:
    return [
        result.workload,
        str(len(result.lengths)),
        f"{result.tokens_per_s:,.1f} {result.counts}",
        " / ".join(f"{time_ms:.1f}" for time_ms in result.ttft_ms.values()) or "-",
        " / ".join(f"{time_ms:.2f}" for time_ms in result.inter_token_ms.values()) or "-",
        str(result.failed_requests),
    ]
