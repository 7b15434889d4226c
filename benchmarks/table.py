"""What a run has measured, as data and as Markdown."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median
from typing import Any

from benchmarks.parts import PAIRED_LOADS, PEER_FILE_TYPES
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
    streams: int
    tokens_per_s: float
    ttft_ms: float  # the median, as is the next
    inter_token_ms: float
    runs_tokens_per_s: list[float]


@dataclass(frozen=True)
class Cell:
    """Tokens/s under one load: of each server's runs, and at the machine's limit."""

    shoal: list[float]
    peer: list[float]
    limit: float


@dataclass(frozen=True)
class Pair:
    """Shoal and llama.cpp, with one model in one format."""

    cells: list[Cell]
    perplexities: dict[str, float]  # Shoal's, by --dtype
    greedy_texts: list[str]  # Shoal's, then the peer's
    read_bytes_per_s: float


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
    pairs: dict[str, Pair] = field(default_factory=dict)
    curve_title: str = ""
    curve: list[Point] = field(default_factory=list)
    tables: dict[str, list[Table]] = field(default_factory=dict)  # those that each script printed

    @classmethod
    def from_json(cls, text: str) -> "Report":
        report = cls(**(saved := json.loads(text)))
        report.rows, report.curve = [Row(**each) for each in saved["rows"]], [Point(**each) for each in saved["curve"]]
        for name, pair in saved["pairs"].items():
            report.pairs[name] = Pair(**pair | {"cells": [Cell(**each) for each in pair["cells"]]})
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
    if report.pairs:
        loads = map(str.capitalize, PAIRED_LOADS)
        header = ["Model", "Weights", *loads, "Memory GB/s", "Perplexity", "In float32", "Same text"]
        rows = [_pair_cells(*each) for each in report.pairs.items()]
        peaks = " or ".join(f"{rate / 1e9:,.0f} GOP/s in {kind}" for kind, rate in ceilings["peak_ops_per_s"].items())
        note = (
            "A cell has Shoal's tokens/s, llama.cpp's, their ratio against its bar, and Shoal's share of the limit.\n"
            f"The limits come from the row's rate of reading memory, and from {peaks}."
        )
        blocks += ["## Against llama.cpp", _drawn([header, *rows]), note]
    if report.curve:
        header = ["Streams", "Tokens/s", "TTFT ms", "Inter-token ms"]
        rows = [[str(at.streams), *map(_rate, (at.tokens_per_s, at.ttft_ms, at.inter_token_ms))] for at in report.curve]
        blocks += [f"## {report.curve_title}", _drawn([header, *rows])]
    for name, tables in report.tables.items():
        blocks += [f"## {name}", *map(_drawn, tables)]
    return "\n\n".join(blocks) + "\n"


def _row_cells(row: Row) -> list[str]:
    name = "+".join(filter(None, (row.model, row.variant)))
    ours = [_rate(row.tokens_per_s), _rate(row.floor_tokens_per_s), f"{row.share_of_floor:.0%}"]
    peers = [_rate(row.peer_tokens_per_s), f"{row.peer_share_of_floor:.0%}"] if row.peer_tokens_per_s else ["-", "-"]
    return [name, row.workload, *ours, *_verdict(row.tokens_per_s, row.target_tokens_per_s), *peers]


def _pair_cells(name: str, pair: Pair) -> list[str]:
    model, _, variant = name.partition("+")
    weights = f"{variant or 'bfloat16'} / {PEER_FILE_TYPES[variant]}"
    compared = [_compared(*each) for each in zip(pair.cells, LLAMA_CPP_RATIOS[model], strict=True)]
    served, exact = pair.perplexities["bfloat16"], pair.perplexities.get("float32")
    perplexities = [f"{served:.2f} ({served / exact - 1:+.2%})", f"{exact:.2f}"] if exact else [f"{served:.2f}", "-"]
    same = "yes" if len(set(pair.greedy_texts)) == 1 else "no"
    return [model, weights, *compared, f"{pair.read_bytes_per_s / 1e9:.0f}", *perplexities, same]


def _compared(cell: Cell, bar: float | None) -> str:
    shoal, peer = median(cell.shoal), median(cell.peer)
    verdict = "" if bar is None else f", {'meets' if shoal / peer >= bar else 'MISSES'} {bar:g}"
    return f"{_rate(shoal)} / {_rate(peer)} = {shoal / peer:.2f}{verdict}; {shoal / cell.limit:.0%}"


def _verdict(measured: float, target: float | None) -> list[str]:
    return ["-", "-"] if target is None else [_rate(target), "yes" if measured >= target else "no"]


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _drawn(table: Table) -> str:
    header, *rows = table
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
