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
# Every card gets the same tiles, so the largest heads are compiled for the card with the least room.
BUILDS = {80: ["qwen3-8b"], 89: ["qwen3-8b", "256-float16"], 90: ["qwen3-8b"]}


def report(capability):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.launches", str(capability), *BUILDS[capability]],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_during_warm_up_and_fits_the_card(capability):
    found = report(capability)
    assert found["missed"] == [], "call these from tests/kernels/launches.py"
    assert found["late"] == [], "these would compile on a user's request"
    for binary in found["binaries"]:
        assert binary["cubin_bytes"] > 0, binary
        assert binary["shared_bytes"] <= SHARED_BYTES[capability], binary
