import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
pytestmark = pytest.mark.slow


def rehearse(out, *flags):
    command = [sys.executable, SCRIPT, "--rehearse", "--launches=1", "--repeats=1", "--out=.", *flags]
    return subprocess.call(command, cwd=out), json.loads((out / "gpu.json").read_text())


def test_a_rehearsal_launches_a_server_and_writes_the_table(tmp_path):
    status, report = rehearse(tmp_path, "--workloads=prefill", "--max-running-requests=2")
    assert (status, report["parts"]) == (0, {"qwen3-0.6b": "passed"})
    (row,) = report["rows"]
    assert row["tokens_per_s"] == pytest.approx(2 * 200 / row["bench"]["runs"][0]["duration_s"])
    table = (tmp_path / "gpu.md").read_text()
    assert "Launch to SERVING, tiny-qwen3-0.6b" in table
    assert f"| tiny-qwen3-0.6b | prefill | {row['tokens_per_s']:,.0f} |" in table


def test_a_server_that_does_not_start_fails_its_part_and_the_run(tmp_path):
    status, report = rehearse(tmp_path, "--no-such-flag")
    assert (status, report["rows"]) == (1, [])
    assert "`shoal serve` exited" in report["parts"]["qwen3-0.6b"]
    assert "--no-such-flag" in (tmp_path / "tiny-qwen3-0.6b.log").read_text()
