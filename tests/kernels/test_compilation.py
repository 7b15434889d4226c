"""Every Triton kernel builds for each supported card, with the arguments that its launch code really passes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

# The most shared memory that one program may have, from the CUDA programming guide.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# Every card gets the same tiles, so the largest go to the card with the least room. Each card takes float8 its own way.
BUILDS = {
    80: ["qwen3-8b-fp8-cache", "r1-tp16-linear", "mixtral-tp8-experts"],
    89: ["256-float16", "r1-tp16-attention", "r1-tp16-experts", "72b-tp2-linear"],
    90: ["qwen3-8b-attention", "r1-attention-fp8-cache", "r1-tp16-linear", "qwen3-30b-experts", "72b-tp2-linear"],
}
# Shared memory is laid out before the assembler runs, so its optimizer would only cost time.
QUICK = {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}


def report(capability):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.launches", str(capability), "qwen3-8b-tokens", *BUILDS[capability]],
        env=os.environ | {"TRITON_INTERPRET": "0"} | QUICK,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_every_kernel_compiles_during_warm_up_and_fits_the_card():
    reports = {capability: report(capability) for capability in SHARED_BYTES}
    missed = set.intersection(*(set(found["missed"]) for found in reports.values()))
    assert not missed, "call these from tests/kernels/launches.py"
    for capability, found in reports.items():
        assert found["late"] == [], f"these would compile on a user's request, on sm_{capability}"
        for binary in found["binaries"]:
            assert binary["cubin_bytes"] > 0, (capability, binary)
            assert binary["shared_bytes"] <= SHARED_BYTES[capability], (capability, binary)
