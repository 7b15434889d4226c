"""Measures Shoal on this machine's GPU, or else on its CPU, and writes the table as results.md and results.json.

Run it as `python -m benchmarks` from a checkout, installed or not. The table is rewritten after every measurement, and
the same command goes on from where the last one ended. Flags that are not listed here go to `shoal serve`.
"""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from benchmarks.parts import ALL_PARTS, CPU_CHECKPOINT, CPU_PARTS, GPU_PARTS, HOST_SCRIPTS, WORKLOADS, Options
from benchmarks.table import markdown

ROOT = Path(__file__).resolve().parents[1]
WINDING_UP_S = 5


def parse_arguments() -> tuple[Options, list[str], float]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=ALL_PARTS,
        metavar="PART",
        default=(),
        help=f"default on a GPU: {' '.join(GPU_PARTS)}; on the CPU: {' '.join(CPU_PARTS)}",
    )
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--minutes", type=float, default=math.inf, help="end within this time; default: no limit")
    parser.add_argument("--afresh", action="store_true", help="do not go on from the last run")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="default: all")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3, help="timed runs of each workload")
    parser.add_argument("--launches", type=int, choices=(1, 2), default=2, help="the second finds the kernels cached")
    parser.add_argument("--rehearse", action="store_true", help="a GPU's parts on the simulated card, at toy sizes")
    parser.add_argument(
        "--out", type=Path, default=os.environ.get("OUT") or ROOT / "results", help="default: $OUT, or else results/"
    )
    given, serve_flags = parser.parse_known_args()
    if serve_flags and not serve_flags[0].startswith("-"):
        parser.error(f"{serve_flags[0]} is not a flag; name parts with --parts")
    if not given.minutes > 0:
        parser.error(f"--minutes must be above 0, got {given.minutes:g}")
    sizes = tuple(given.workloads), given.repeats, given.launches
    options = Options(given.device, given.rehearse, given.afresh, *sizes, given.out.resolve(), tuple(serve_flags))
    return options, given.parts, given.minutes


def use_checkout() -> None:
    """Makes this process and its children import Shoal from here."""
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    folders = [str((ROOT / package).parent) for package in wheel["packages"]]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ["PYTHONUNBUFFERED"] = "1"
    os.chdir(ROOT)


def use_simulated_card(scratch: Path, parts: list[str]) -> None:
    """For every child process. The rehearsal's one download comes first, so that it can show that no part needs any."""
    from huggingface_hub import constants, snapshot_download

    from tests.support.card import Machine

    if not parts or "answer" in parts:
        snapshot_download(CPU_CHECKPOINT, allow_patterns=["*.json", "model.safetensors"])
    os.environ |= Machine(str(scratch)).environment()
    os.environ |= {"XDG_CACHE_HOME": str(scratch), "HF_HOME": constants.HF_HOME}
    # Inductor would compile for the CPU that holds the tensors, and small ones gain nothing from a second thread.
    os.environ |= {"TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1"}


def main() -> int:
    started_s = time.monotonic()
    options, parts, minutes = parse_arguments()
    use_checkout()
    from benchmarks.run import Run  # It imports Shoal.

    # `timeout` sends SIGTERM; exiting by exception stops the server on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if options.rehearse:
            use_simulated_card(Path(scratch), parts)
        run = Run(options, Path(scratch))
        if run.on_gpu:
            os.environ["HF_HUB_OFFLINE"] = "1"
        whole_table = options.device == "auto" and not options.rehearse
        parts = parts or ([*GPU_PARTS, *HOST_SCRIPTS * whole_table] if run.on_gpu else list(CPU_PARTS))
        run.measure(parts, started_s + 60 * minutes - WINDING_UP_S)
    print(f"\n{markdown(run.report)}\nWritten to {options.out / 'results.md'} and results.json.")
    if left := run.report.unfinished(parts):
        print(f"The time is up. The same command goes on with: {' '.join(left)}")
    return int(any(run.report.parts[name] != "passed" for name in parts))


if __name__ == "__main__":
    sys.exit(main())
