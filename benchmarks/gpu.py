"""Runs the GPU tests and benchmarks, and writes their table as gpu.md and gpu.json.

It runs this checkout's code, installed or not. The table is rewritten after every step, so a run that is cut short
keeps what it measured. Flags that are not listed here go to `shoal serve`.
"""

import argparse
import json
import os
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from floor import floor_s
from table import Report, compare, markdown

ROOT = Path(__file__).resolve().parents[1]
SHOAL = (sys.executable, "-m", "shoal_cli")
CHECKS = {
    "tests": ("-m", "pytest", "-m", "gpu", "--ignore", "tests/kernels", "--continue-on-collection-errors"),
    "kernels": ("-m", "pytest", "tests/kernels"),
    "attention": ("benchmarks/attention.py",),
    "matmul": ("-m", "benchmarks.matmul"),
    "nextn": ("-m", "benchmarks.nextn"),
    "compile": ("benchmarks/torch_compile.py",),
}
# A part that ends in this serves the bfloat16 config with `--quantization fp8`.
FP8 = "-fp8"
MODELS = ("qwen3-8b", "qwen3-0.6b", f"qwen3-8b{FP8}", "deepseek-v2-lite", "qwen3-30b-a3b", "qwen2.5-72b-gptq-int4")
WORKLOADS = ("single", "batch32", "mixed", "prefill")
LAUNCH_TIMEOUT_S = 900
# A rehearsal serves a model's config, by default Qwen3-0.6B's, with these sizes.
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 512}


class PartFailed(Exception):
    """One part of the run went wrong; the others still run."""


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parts = (*CHECKS, "ceilings", *MODELS)
    parser.add_argument("--parts", nargs="+", choices=parts, help="default: all; the ceilings are always measured")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="default: all")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3, help="timed runs of each workload")
    parser.add_argument("--launches", type=int, choices=(1, 2), default=2, help="the second finds the kernels cached")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model and short workloads")
    parser.add_argument(
        "--out", type=Path, default=os.environ.get("OUT") or ROOT / "results", help="default: $OUT, or else results/"
    )
    arguments, serve_flags = parser.parse_known_args()
    if serve_flags and not serve_flags[0].startswith("-"):
        parser.error(f"{serve_flags[0]} is not a flag; name parts with --parts")
    arguments.parts = arguments.parts or (("qwen3-0.6b",) if arguments.rehearse else parts)
    arguments.out = arguments.out.resolve()
    return arguments, serve_flags


def use_checkout() -> None:
    """Makes every child process import Shoal from here."""
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    folders = [str((ROOT / package).parent) for package in wheel["packages"]]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ["PYTHONUNBUFFERED"] = "1"
    os.chdir(ROOT)


def versions(cuda: str | None) -> dict[str, str]:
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


def free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def is_serving(http_port: int) -> bool:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with without_proxy.open(f"http://127.0.0.1:{http_port}/health", timeout=1):
            return True
    except OSError:
        return False


@contextmanager
def serving(flags: list[str], log: Path) -> Iterator[tuple[str, float]]:
    """Yields the gRPC address of a new `shoal serve`, and the seconds from its launch to SERVING."""
    http_port, grpc_port = free_ports()
    command = [*SHOAL, "serve", *flags, "--port", str(http_port), "--grpc-port", str(grpc_port)]
    started_s = time.monotonic()
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as server:
        try:
            while not is_serving(http_port):
                if server.poll() is not None:
                    raise PartFailed(f"`shoal serve` exited with status {server.returncode}")
                if time.monotonic() - started_s > LAUNCH_TIMEOUT_S:
                    raise PartFailed(f"`shoal serve` was not serving after {LAUNCH_TIMEOUT_S} s")
                time.sleep(0.05)
            yield f"127.0.0.1:{grpc_port}", time.monotonic() - started_s
        except PartFailed:
            print(f"The end of {log}:", *log.read_text(errors="replace").splitlines()[-60:], sep="\n")
            raise
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(30)
            server.kill()


class Run:
    def __init__(self, arguments: argparse.Namespace, serve_flags: list[str], scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        command = [sys.executable, "benchmarks/ceilings.py", *(["--cpu"] if arguments.rehearse else [])]
        # In a process of its own, so that this one never holds any of the card's memory.
        measured = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        if measured.returncode:
            sys.exit(measured.returncode)
        ceilings = json.loads(measured.stdout.splitlines()[-1])
        flags = ["--load-format", "dummy", "--dtype", "bfloat16", *serve_flags]
        self.report = Report(ceilings, versions(ceilings.pop("cuda")), flags)

    def save(self) -> None:
        (self.arguments.out / "gpu.json").write_text(json.dumps(asdict(self.report)) + "\n")
        (self.arguments.out / "gpu.md").write_text(markdown(self.report))

    def part(self, name: str) -> None:
        print(f"\n== {name}", flush=True)
        self.report.parts[name] = "did not finish"
        self.save()
        try:
            if name in MODELS:
                self.model(name)
            elif name in CHECKS and (status := subprocess.call([sys.executable, *CHECKS[name]])):
                raise PartFailed(f"`python {' '.join(CHECKS[name])}` exited with status {status}")
            self.report.parts[name] = "passed"
        except PartFailed as failure:
            self.report.parts[name] = f"FAILED: {failure}"
        self.save()

    def model(self, name: str) -> None:
        folder = ROOT / "tests/data/configs" / name.removesuffix(FP8)
        config = json.loads((folder / "config.json").read_text())
        flags = [*self.report.serve_flags, *(["--quantization", "fp8"] if name.endswith(FP8) else [])]
        quantized = {"quantization_config": {"quant_method": "fp8"}} if name.endswith(FP8) else {}
        if self.arguments.rehearse:
            name, folder = f"tiny-{name}", self.scratch
            config |= TINY | {"bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 512}
            (folder / "config.json").write_text(json.dumps(config))
        log = self.arguments.out / f"{name}.log"
        log.unlink(missing_ok=True)
        for launch in range(1, self.arguments.launches + 1):
            with serving(["--model-path", str(folder), *flags], log) as (address, launch_s):
                print(f"SERVING after {launch_s:.1f} s", flush=True)
                self.report.launches_s.setdefault(name, []).append(launch_s)
                self.save()
                for workload in self.arguments.workloads if launch == self.arguments.launches else ():
                    self.workload(name, config | quantized, address, workload)

    def workload(self, model: str, config: dict[str, Any], address: str, name: str) -> None:
        output, scale = self.scratch / "bench.json", 0.05 if self.arguments.rehearse else 1
        flags = {
            "server": address,
            "workload": name,
            "repeats": self.arguments.repeats,
            "scale": scale,
            "output": output,
        }
        if status := subprocess.call([*SHOAL, "bench", *(f"--{flag}={value}" for flag, value in flags.items())]):
            raise PartFailed(f"`shoal bench --workload {name}` exited with status {status}")
        (result,) = json.loads(output.read_text())["results"]
        lengths, ceilings = result.pop("lengths"), self.report.ceilings
        shortest_s = floor_s(config, lengths, ceilings["matmul_flops_per_s"], ceilings["copy_bytes_per_s"])
        tokens = result["runs"][0][f"{result['counts']}_tokens"]
        self.report.rows.append(compare(model, result, tokens / shortest_s, ceilings["device"]))
        self.save()


def main() -> int:
    arguments, serve_flags = parse_arguments()
    use_checkout()
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # `timeout` sends SIGTERM; exiting by exception stops the server on the way out.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(arguments, serve_flags, Path(scratch))
        for name in arguments.parts:
            run.part(name)
    print(f"\n{markdown(run.report)}\nWritten to {arguments.out / 'gpu.md'} and gpu.json.")
    return int(any(outcome != "passed" for outcome in run.report.parts.values()))


if __name__ == "__main__":
    sys.exit(main())
