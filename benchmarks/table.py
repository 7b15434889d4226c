"""What a run has measured, as data and as Markdown."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from benchmarks.targets import FP8_SPEED_UP, LLAMA_CPP_RATIOS, PEER_SOURCE, PUBLISHED, target_tokens_per_s

Table = list[list[str]]  # the header, then the rows
UNFINISHED = "did not finish"


@dataclass(frozen=True)
class Row:
    model: str
    variant: str  # empty for the default flags
    workload: str
    tokens_per_s: float
    floor_tokens_per_s: float
    share_of_floor: float
    target_tokens_per_s: float | None
    peer_tokens_per_s: float | None
    peer_share_of_floor: float | None
    bench: dict[str, Any]  # all that `shoal bench` measured


@dataclass(frozen=True)
class Point:
    """One server under one number of streams."""

    server: str
    streams: int
    tokens_per_s: float
    ttft_ms: float  # the median, as is the next
    inter_token_ms: float
    runs_tokens_per_s: list[float]


@dataclass
class Report:
    """Grows as the parts of a run finish."""

    ceilings: dict[str, Any]
    versions: dict[str, str]
    serve_flags: list[str]
    scale: float = 1
    peer_source: str = PEER_SOURCE
    setup: str = ""  # a digest of the code and the options, which a run must share to go on from this one
    parts: dict[str, str] = field(default_factory=dict)  # "passed", UNFINISHED, or what went wrong
    parts_s: dict[str, float] = field(default_factory=dict)
    launches_s: dict[str, list[float]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    curve_title: str = ""
    curve: list[Point] = field(default_factory=list)
    tables: dict[str, list[Table]] = field(default_factory=dict)  # those that each script printed

    @classmethod
    def from_json(cls, text: str) -> "Report":
        report = cls(**(saved := json.loads(text)))
        report.rows, report.curve = [Row(**each) for each in saved["rows"]], [Point(**each) for each in saved["curve"]]
        return report

    def unfinished(self, parts: Sequence[str]) -> list[str]:
        return [name for name in parts if self.parts.get(name, UNFINISHED) == UNFINISHED]

    def add(self, model: str, variant: str, bench: dict[str, Any], floor_tokens_per_s: float) -> None:
        workload, rate = bench["workload"], bench["tokens_per_s"]
        target = target_tokens_per_s(model, workload, floor_tokens_per_s, self.ceilings["device"])
        published = PUBLISHED.get((model, workload))
        if variant == "fp8":
            plain = (row for row in self.rows if (row.model, row.variant, row.workload) == (model, "", workload))
            target = next((FP8_SPEED_UP * row.tokens_per_s for row in plain if workload == "single"), None)
            published = None
        peer = (published.peer, published.peer / published.floor) if published else (None, None)
        self.rows.append(
            Row(model, variant, workload, rate, floor_tokens_per_s, rate / floor_tokens_per_s, target, *peer, bench)
        )


def print_header(*names: str) -> None:
    """Starts a table in a script's output, where a run will find it."""
    print(f"\n{_drawn([list(names)])}")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def tables_in(lines: Iterable[str]) -> list[Table]:
    """The Markdown tables among a script's output."""
    runs = (run for is_table, run in groupby(lines, lambda line: line.startswith("|")) if is_table)
    return [
        [[cell.strip() for cell in line.strip().strip("|").split("|")] for line in run if line.strip("|-: \n")]
        for run in runs
    ]


def markdown(report: Report) -> str:
    ceilings = report.ceilings
    facts = [
        f"Ceilings: copy {ceilings['copy_bytes_per_s'] / 1e9:,.1f} GB/s, "
        f"{ceilings['dtype']} matmul {ceilings['matmul_flops_per_s'] / 1e12:.3g} TFLOP/s",
        f"Versions: {', '.join(f'{name} {version}' for name, version in report.versions.items())}",
        f"Server flags: `{' '.join(report.serve_flags)}`",
        *(
            f"Launch to SERVING, {model}: {', then '.join(f'{time_s:.1f} s' for time_s in times_s)}"
            for model, times_s in report.launches_s.items()
        ),
        *(f"Part {name}, {report.parts_s.get(name, 0):.0f} s: {outcome}" for name, outcome in report.parts.items()),
    ]
    blocks = [f"# Shoal on {ceilings['device']}", "\n".join(f"- {fact}" for fact in facts)]
    if report.rows:
        header = ["Model", "Workload", "Tokens/s", "Floor", "Share", "Target", "Met", "Peer", "Peer's share"]
        notes = [
            "Rates are output tokens (input tokens for `prefill`) at a gRPC client of the router, in the median run."
        ]
        notes += [f"Lengths and request counts are scaled by {report.scale:g}."] * (report.scale != 1)
        notes += [f"The peer is {report.peer_source}."] * any(row.peer_tokens_per_s for row in report.rows)
        blocks += ["## Workloads", _drawn([header, *map(_row_cells, report.rows)]), "\n".join(notes)]
    if report.curve:
        blocks += [f"## {report.curve_title}", _drawn(_curve_table(report.curve))]
    for name, tables in report.tables.items():
        blocks += [f"## {name}", *map(_drawn, tables)]
    return "\n\n".join(blocks) + "\n"


def _row_cells(row: Row) -> list[str]:
    name = "+".join(filter(None, (row.model, row.variant)))
    ours = [_rate(row.tokens_per_s), _rate(row.floor_tokens_per_s), f"{row.share_of_floor:.0%}"]
    peers = [_rate(row.peer_tokens_per_s), f"{row.peer_share_of_floor:.0%}"] if row.peer_tokens_per_s else ["-", "-"]
    return [name, row.workload, *ours, *_verdict(row.tokens_per_s, row.target_tokens_per_s), *peers]


def _curve_table(curve: Sequence[Point]) -> Table:
    table = [["Server", "Streams", "Tokens/s", "TTFT ms", "Inter-token ms", "Times llama.cpp", "Target", "Met"]]
    peers = {point.streams: point.tokens_per_s for point in curve if point.server != "Shoal"}
    for point in sorted(curve, key=lambda point: point.server != "Shoal"):
        compared = ["-"] * 3
        if point.server == "Shoal" and point.streams in peers:
            ratio = point.tokens_per_s / peers[point.streams]
            compared = [f"{ratio:.2f}", *_verdict(ratio, LLAMA_CPP_RATIOS.get(point.streams))]
        measured = map(_rate, (point.tokens_per_s, point.ttft_ms, point.inter_token_ms))
        table.append([point.server, str(point.streams), *measured, *compared])
    return table


def _verdict(measured: float, target: float | None) -> list[str]:
    return ["-", "-"] if target is None else [_rate(target), "yes" if measured >= target else "no"]


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _drawn(table: Table) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
