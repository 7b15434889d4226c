import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.table import tables_in

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def rehearse(out, *flags):
    options = "--rehearse", "--launches=1", "--repeats=1", f"--out={out}"
    status = subprocess.call([sys.executable, "-m", "benchmarks", *options, *flags], cwd=ROOT)
    return status, json.loads((out / "results.json").read_text())


def test_a_rehearsal_launches_a_server_and_writes_the_table(tmp_path):
    status, report = rehearse(tmp_path, "--parts=qwen3-0.6b", "--workloads=prefill")
    assert (status, report["parts"]) == (0, {"qwen3-0.6b": "passed"})
    (row,) = report["rows"]
    assert row["tokens_per_s"] == pytest.approx(80 / row["bench"]["runs"][0]["duration_s"])
    table = (tmp_path / "results.md").read_text()
    assert "Launch to SERVING, tiny-qwen3-0.6b" in table
    ((_, cells),) = tables_in(table.splitlines())
    assert cells[:2] == ["tiny-qwen3-0.6b", "prefill"]
    assert float(cells[2].replace(",", "")) == pytest.approx(row["tokens_per_s"], abs=0.5)


def test_a_server_that_does_not_start_fails_its_part_and_the_run(tmp_path):
    status, report = rehearse(tmp_path, "--parts", "qwen3-0.6b", "ceilings", "--no-such-flag")
    assert (status, report["rows"]) == (1, [])
    assert "`shoal serve` exited" in report["parts"]["qwen3-0.6b"]
    assert "--no-such-flag" in (tmp_path / "tiny-qwen3-0.6b.log").read_text()
    assert report["parts"]["ceilings"] == "passed"


def test_smollm2_answers_grpcurl_as_transformers_does(tmp_path):
    status, report = rehearse(tmp_path, "--parts=answer")
    ((_, (weights, client, _, _, text, equal)),) = report["tables"]["answer"]
    assert (status, weights, client, equal) == (0, "trained", "grpcurl", "yes")
    assert "Paris" in text
