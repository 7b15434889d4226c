"""What goes wrong around a trace. tests/e2e/test_tensor_parallel.py reads the traces of a real launch."""

import logging
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
from torch import profiler

from shoal_shard.engine.backend import CpuBackend
from shoal_shard.rank.trace import StepTrace, TraceConfig


def record(path, launches):
    trace = StepTrace(TraceConfig(path, 2, CpuBackend.profiled, MagicMock()))
    for _ in range(launches):
        with trace.launch():
            pass
    trace.finish()
    assert not trace.full


@pytest.fixture(autouse=True)
def logged(caplog, monkeypatch):
    monkeypatch.setenv("KINETO_LOG_LEVEL", "6")
    caplog.set_level(logging.INFO, "shoal_shard.rank.trace")


@pytest.mark.parametrize(("launches", "files"), [(0, 0), (1, 1)])
def test_a_rank_that_ends_early_writes_the_steps_that_it_has(tmp_path, caplog, launches, files):
    record(tmp_path / "trace.json", launches)
    assert [path.read_text().count('"launch"') for path in tmp_path.iterdir()] == [1] * files
    assert caplog.messages == [f"Wrote a trace of 1 steps to {tmp_path}/trace.json"] * files


@pytest.mark.parametrize(
    ("method", "fault", "cause"),
    [
        ("start", Mock(side_effect=RuntimeError("CUPTI is taken")), "CUPTI is taken"),
        ("export_chrome_trace", lambda _, path: Path(path).write_text('{"traceEvents": ['), "cut short"),
    ],
)
def test_a_profiler_that_fails_costs_one_warning_and_leaves_no_file(
    monkeypatch, tmp_path, caplog, method, fault, cause
):
    monkeypatch.setattr(profiler.profile, method, fault)
    record(tmp_path / "trace.json", 2)
    (message,) = caplog.messages
    assert message.startswith("No trace was written") and cause in message
    assert not list(tmp_path.iterdir())


def test_a_folder_that_has_become_unusable_is_named_with_the_cause(tmp_path, caplog):
    (tmp_path / "traces").touch()
    record(tmp_path / "traces" / "trace.json", 2)
    (message,) = caplog.messages
    assert f"{tmp_path}/traces/trace.json" in message and "File exists" in message
