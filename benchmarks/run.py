"""How each part of a run is measured."""

import hashlib
import json
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp, paired
from benchmarks.clock import OutOfTime, within
from benchmarks.floor import floor_s
from benchmarks.parts import (
    CPU_CHECKPOINT,
    CPU_MODEL,
    CPU_PARTS,
    CPU_SIZES,
    DOCTORED,
    GPU_SIZES,
    REHEARSAL_FLAGS,
    REHEARSAL_SIZES,
    REHEARSED_TESTS,
    SCRIPTS,
    TESTS,
    TUNED,
    VARIANTS,
    Options,
)
from benchmarks.servers import PartFailed, bench, run_script, serving
from benchmarks.table import UNFINISHED, Point, Report, markdown, tables_in
from tests.support.checkpoints import CONFIGS, write_config, write_toy_config

_CODE = "protos", "router", "shard", "kernels", "cli"


class Run:
    def __init__(self, options: Options, scratch: Path) -> None:
        self._options, self._scratch = options, scratch
        # In a process of its own, so that this one never holds any of the card's memory.
        command = [sys.executable, "-m", "benchmarks.ceilings", "cuda" if options.rehearse else options.device]
        measured = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if measured.returncode:
            sys.exit(measured.returncode)
        ceilings = json.loads(measured.stdout.splitlines()[-1])
        self.on_gpu = ceilings.pop("on_gpu")
        self._sizes = REHEARSAL_SIZES if options.rehearse else GPU_SIZES if self.on_gpu else CPU_SIZES
        flags = ["--device", "cuda" if self.on_gpu else "cpu", *options.serve_flags]
        flags += REHEARSAL_FLAGS * options.rehearse
        versions = _versions(ceilings.pop("cuda"))
        setup = _digest(ceilings["device"], versions | {"commit": ""}, flags, options.workloads, options.repeats)
        self.report = self._last_report(setup) or Report(ceilings, versions, flags, self._sizes.scale, setup=setup)

    def _last_report(self, setup: str) -> Report | None:
        """Figures of other code, another card or other options must not end up in one table."""
        saved = self._options.out / "results.json"
        if saved.exists() and not self._options.afresh:
            with suppress(ValueError, TypeError, KeyError):
                if (report := Report.from_json(saved.read_text())).setup == setup:
                    return report
            print(f"{saved} is of other code, hardware or options, so this run starts afresh.")
        for pattern in "*.ledger", "*.tuning.json":
            for stale in self._options.out.glob(pattern):
                stale.unlink()
        return None

    def measure(self, parts: Sequence[str], end_s: float) -> None:
        """Those that no run has finished. If there are none, those that failed, and failing that, all of them again."""
        outcomes = self.report.parts
        due = self.report.unfinished(parts) or [name for name in parts if outcomes[name] != "passed"] or parts
        for name in due:
            if outcomes.get(name) == "passed":
                self._forget_figures(name)
            if outcomes.get(name) != UNFINISHED:
                self.report.parts_s[name] = 0
            outcomes[name] = UNFINISHED
        self._save()
        for name in due:
            if (started_s := time.monotonic()) < end_s:
                print(f"\n== {name}", flush=True)
                outcomes[name] = self._attempt(name, end_s - started_s)
                self.report.parts_s[name] += time.monotonic() - started_s
                self._save()

    def _attempt(self, name: str, left_s: float) -> str:
        # The time of earlier runs counts, or a part that no run has time for would hold up the rest for ever.
        limit_s = 60 * self._sizes.part_minutes - self.report.parts_s[name]
        try:
            with within(min(left_s, limit_s)):
                self._part(name)
        except OutOfTime:
            return UNFINISHED if left_s < limit_s else f"FAILED: not done in {self._sizes.part_minutes:g} minutes"
        except PartFailed as failure:
            return f"FAILED: {failure}"
        except Exception as error:  # The card is too dear to give up on the other parts.
            traceback.print_exc()
            return f"FAILED: {error!r}"
        return "passed"

    def _part(self, name: str) -> None:
        options = self._options
        if name in TESTS:
            from benchmarks.ledger import run_tests  # Only these parts need pytest.

            run_tests(TESTS[name], options.out / f"{name}.ledger", REHEARSED_TESTS if options.rehearse else None)
        elif name == "startup":
            launches = ["--launches", "1"] * options.rehearse
            self._scripts(name, [SCRIPTS[name], *launches, *self._checkpoint(self._sizes.main_model)[2]])
        elif name in SCRIPTS:
            self._scripts(name, [SCRIPTS[name]])
        elif name == "doctor":
            self._scripts(name, *map(self._doctor, DOCTORED))
        elif name == "tune":
            self._scripts(name, *map(self._tune, TUNED))
        elif name == "curve":
            self._curve()
        elif name in CPU_PARTS:
            self._pair(name)
        elif name != "ceilings":
            self._workloads(name)

    def _scripts(self, name: str, *commands: list[str]) -> None:
        results = [run_script(command) for command in commands]
        lines = [line for _, printed in results for line in printed]
        (self._options.out / f"{name}.log").write_text("".join(lines))
        self.report.tables[name] = tables_in(lines)
        for command, (status, _) in zip(commands, results, strict=True):
            if status:
                raise PartFailed(f"`python -m {' '.join(command)}` exited with status {status}")

    def _doctor(self, model: str) -> list[str]:
        _, folder, flags = self._checkpoint(model)
        shallow = write_config(self._scratch / f"shallow-{model}", folder, num_hidden_layers=4)
        return ["shoal_cli", "doctor", "--kernels", *flags, "--model-path", str(shallow)]

    def _tune(self, model: str) -> list[str]:
        effort = ["--time-limit", str(self._sizes.tuning_s), *["--tile-tokens", "2"] * self._options.rehearse]
        return ["shoal_cli", "tune", *effort, *self._checkpoint(model, tuned=True)[2]]

    def _forget_figures(self, name: str) -> None:
        report, (model, _, variant) = self.report, name.partition("+")
        report.rows = [row for row in report.rows if (row.model, row.variant) != (self._label(model), variant)]
        report.launches_s.pop(self._label(name), None)

    def _workloads(self, name: str) -> None:
        options, report = self._options, self.report
        model, _, variant = name.partition("+")
        label, folder, flags = self._checkpoint(model, tuned=variant == "tuned")
        config = json.loads((folder / "config.json").read_text()) | {"dtype": report.ceilings["dtype"]}
        config |= {"quantization_config": {"quant_method": "fp8"}} if variant == "fp8" else {}
        more_flags, workloads = VARIANTS[variant]
        done = {row.workload for row in report.rows if (row.model, row.variant) == (label, variant)}
        due = [each for each in options.workloads if each in workloads and each not in done]
        launches_s = report.launches_s.setdefault(self._label(name), [])
        log = self._new_log(self._label(name))
        launches = 1 if variant or launches_s else options.launches
        for launch in range(1, launches + 1):
            with serving([*flags, *more_flags], log) as (address, _, launch_s):
                print(f"SERVING after {launch_s:.1f} s", flush=True)
                launches_s.append(launch_s)
                self._save()
                for workload in due if launch == launches else ():
                    load = {"workload": workload, "repeats": options.repeats, "scale": self._sizes.scale}
                    result = bench(f"--server={address}", **load)
                    rates = report.ceilings["matmul_flops_per_s"], report.ceilings["copy_bytes_per_s"]
                    tokens = result["runs"][0][f"{result['counts']}_tokens"]
                    report.add(label, variant, result, tokens / floor_s(config, result.pop("lengths"), *rates))
                    self._save()

    def _pair(self, name: str) -> None:
        options, report = self._options, self.report
        if self.on_gpu:
            raise PartFailed("llama.cpp is the peer on the CPU; add --device cpu")
        report.pairs.pop(name, None)
        report.versions["llama.cpp"] = llama_cpp.build()
        report.pairs[name] = paired.compare(name, report.ceilings, options.repeats, report.serve_flags, self._new_log)

    def _curve(self) -> None:
        sizes = self._sizes
        label, _, flags = self._checkpoint(sizes.main_model)
        lengths = {"input_tokens": sizes.curve_prompt_tokens, "output_tokens": sizes.curve_output_tokens}
        self.report.curve_title = f"{label}: {lengths['input_tokens']} tokens in, {lengths['output_tokens']} out"
        self.report.curve = []
        with serving(flags, self._new_log("curve")) as server:
            for streams in sizes.curve_streams:
                load = {"request_rate": "inf", "num_requests": streams, "repeats": self._options.repeats}
                self.report.curve.append(_point(streams, bench(f"--server={server.address}", **load, **lengths)))
                self._save()
        if find_spec("matplotlib"):
            from benchmarks.plot import draw

            draw(asdict(self.report), self._options.out / "curve.svg")
        else:
            print("There is no matplotlib here. Elsewhere, `python -m benchmarks.plot` draws the curve from the JSON.")

    def _label(self, model: str) -> str:
        return f"tiny-{model}" if self._options.rehearse and not model.startswith(CPU_MODEL) else model

    def _checkpoint(self, model: str, tuned: bool = False) -> tuple[str, Path, list[str]]:
        """Its name in the table, its folder, and the flags that serve it."""
        flags = ["--dtype", self.report.ceilings["dtype"], *self.report.serve_flags]
        if self.on_gpu and "--tuning-table" not in flags:  # A table that this machine happens to have plays no part.
            table = self._options.out / f"{model}.tuning.json"
            flags = [*flags, *(["--tuning-table", str(table)] if tuned else ["--disable-tuning-table"])]
        if model == CPU_MODEL:
            from huggingface_hub import snapshot_download

            folder = Path(snapshot_download(CPU_CHECKPOINT, allow_patterns=["*.json", "model.safetensors"]))
            return model, folder, ["--model-path", str(folder), *flags]
        folder = write_toy_config(self._scratch / model, CONFIGS / model) if self._options.rehearse else CONFIGS / model
        return self._label(model), folder, ["--model-path", str(folder), "--load-format", "dummy", *flags]

    def _new_log(self, name: str) -> Path:
        log = self._options.out / f"{name}.log"
        log.unlink(missing_ok=True)
        return log

    def _save(self) -> None:
        draft = self._options.out / "results.json.new"  # The time may run out in the middle of a write.
        draft.write_text(json.dumps(asdict(self.report)) + "\n")
        draft.replace(draft.with_suffix(""))
        (self._options.out / "results.md").write_text(markdown(self.report))


def _point(streams: int, result: dict[str, Any]) -> Point:
    medians = result["ttft_ms"]["p50"], result["inter_token_ms"]["p50"]
    return Point(streams, result["tokens_per_s"], *medians, [run["tokens_per_s"] for run in result["runs"]])


def _digest(*options: object) -> str:
    """The machine with the card may have the files without their history, so a commit would not do."""
    files = sorted(each for folder in _CODE for each in Path(folder).rglob("*") if each.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(repr(options).encode() + b"".join(each.read_bytes() for each in files)).hexdigest()[:16]


def _versions(cuda: str | None) -> dict[str, str]:
    found = {"python": platform.python_version(), "cuda": cuda or ""}
    for package in "torch", "triton", "flashinfer-python", "grpcio":
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    for name, command in (
        ("driver", ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]),
        ("commit", ["git", "describe", "--always", "--dirty"]),
    ):
        with suppress(OSError, subprocess.CalledProcessError):
            found[name] = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return {name: version for name, version in found.items() if version}
