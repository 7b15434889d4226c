"""Draws a run's throughput against its latency: `python -m benchmarks.plot results/results.json curve.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def draw(report: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    places = [(point["inter_token_ms"], point["tokens_per_s"]) for point in report["curve"]]
    axes.plot(*zip(*places, strict=True), marker="o", label="Numbers are streams")
    for point, place in zip(report["curve"], places, strict=True):
        axes.annotate(point["streams"], place, xytext=(6, -10), textcoords="offset points")
    axes.set_title(f"{report['curve_title']}\n{report['ceilings']['device']}", fontsize="medium")
    axes.set(xlabel="Median time between a stream's tokens (ms)", ylabel="Output tokens/s of all streams")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # With text as text and no date or random ids, the file is small and changes only when the figures do.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shoal"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
