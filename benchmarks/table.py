"""Sets measured rates beside their floors and the peer's figures, and writes the whole as Markdown."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

BAR = 0.9
PEER_SOURCE = "mini-sglang commit 20fcd7f, called in process with no network or detokenizing, on one H200"


class Peer(NamedTuple):
    tokens_per_s: float
    floor_tokens_per_s: float  # On the peer's card, which measured 731 TFLOP/s and 4.28 TB/s.


PEERS = {
    ("qwen3-8b", "single"): Peer(186, 282),
    ("qwen3-8b", "batch32"): Peer(4_110, 5_870),
    ("qwen3-8b", "mixed"): Peer(8_020, 12_900),
    ("qwen3-8b", "prefill"): Peer(37_100, 48_500),
    ("qwen3-0.6b", "single"): Peer(550, 3_470),
    ("qwen3-0.6b", "batch32"): Peer(9_400, 35_300),
    ("qwen3-0.6b", "mixed"): Peer(15_400, 35_600),
    ("qwen3-0.6b", "prefill"): Peer(274_000, 546_000),
}


@dataclass(frozen=True)
class Row:
    model: str
    workload: str
    tokens_per_s: float
    floor_tokens_per_s: float
    share_of_floor: float
    peer_tokens_per_s: float | None
    peer_share_of_floor: float | None
    bar_tokens_per_s: float | None
    bench: dict[str, Any]  # All that `shoal bench` measured.


@dataclass
class Report:
    """Grows as the parts of a run finish."""

    ceilings: dict[str, Any]
    versions: dict[str, str]
    serve_flags: list[str]
    peer_source: str = f"{PEER_SOURCE}; not the same run"
    parts: dict[str, str] = field(default_factory=dict)  # "passed", or what went wrong.
    launches_s: dict[str, list[float]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


def compare(model: str, bench: dict[str, Any], floor_tokens_per_s: float, device: str) -> Row:
    workload, rate = bench["workload"], bench["tokens_per_s"]
    measured = model, workload, rate, floor_tokens_per_s, rate / floor_tokens_per_s
    if (peer := PEERS.get((model, workload))) is None:
        return Row(*measured, None, None, None, bench)
    peer_share = peer.tokens_per_s / peer.floor_tokens_per_s
    # Rates do not carry from one kind of card to another, but shares of the floor do.
    to_match = peer.tokens_per_s if device == "NVIDIA H200" else peer_share * floor_tokens_per_s
    return Row(*measured, peer.tokens_per_s, peer_share, BAR * to_match, bench)


def cells(row: Row) -> list[str]:
    ours = [f"{row.tokens_per_s:,.0f}", f"{row.floor_tokens_per_s:,.0f}", f"{row.share_of_floor:.0%}"]
    if row.bar_tokens_per_s is None:
        return [row.model, row.workload, *ours, "-", "-", "-", "-"]
    peers = [f"{row.peer_tokens_per_s:,.0f}", f"{row.peer_share_of_floor:.0%}", f"{row.bar_tokens_per_s:,.0f}"]
    return [row.model, row.workload, *ours, *peers, "yes" if row.tokens_per_s >= row.bar_tokens_per_s else "no"]


def markdown(report: Report) -> str:
    ceilings = report.ceilings
    lines = [
        f"# Shoal on one {ceilings['device']}",
        "",
        f"- Ceilings: copy {ceilings['copy_bytes_per_s'] / 1e12:.3g} TB/s, "
        f"bfloat16 matmul {ceilings['matmul_flops_per_s'] / 1e12:.3g} TFLOP/s",
        f"- Versions: {', '.join(f'{name} {version}' for name, version in report.versions.items())}",
        f"- Server flags: `{' '.join(report.serve_flags)}`",
        *(
            f"- Launch to SERVING, {model}: {', then '.join(f'{time_s:.1f} s' for time_s in times_s)}"
            for model, times_s in report.launches_s.items()
        ),
        *(f"- Part {name}: {outcome}" for name, outcome in report.parts.items()),
    ]
    if report.rows:
        header = ["Model", "Workload", "Tokens/s", "Floor", "Share", "Peer", "Peer's share", f"{BAR:.0%} bar", "Met"]
        table = [header, ["---"] * 2 + ["---:"] * 7, *map(cells, report.rows)]
        lines += [
            "",
            *(f"| {' | '.join(row)} |" for row in table),
            "",
            "Rates are output tokens (input tokens for `prefill`) at a gRPC client of the router, in the median run.",
            f"The peer is {report.peer_source}.",
            f"The bar is {BAR:.0%} of the peer's rate on an H200, and of its share of the floor on any other card.",
        ]
    return "\n".join(lines) + "\n"
