"""What a start may take from an earlier one's warm-up and from transformers' earlier answers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal_shard.engine.runner import Runner
from shoal_shard.errors import LaunchError
from shoal_shard.host.record import ask_transformers
from shoal_shard.rank import startup
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.models import reference_greedy

SIZES = {"context_length": 64, "max_running_requests": 4, "chunked_prefill_size": 32}
WHOLE, SHORT = 64, 16  # the longest context that a warm-up reaches


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setattr("shoal_shard.host.record.cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def model(small_model, tmp_path):
    return shutil.copytree(small_model("llama"), tmp_path / "model")


@pytest.fixture
def start(monkeypatch):
    """Gives the shard, the longest context of its warm-up, and the buckets that it has captured."""
    launch, capture = Runner.launch, Runner.capture

    def run(folder, device="cpu", **flags):
        lengths, buckets = [], []

        def watched_launch(runner, batch, *arguments):
            lengths.extend([] if runner.stages.logits.is_meta else batch.kv_lengths.tolist())
            return launch(runner, batch, *arguments)

        def watched_capture(runner, bucket, how):
            buckets.extend([] if runner.stages.logits.is_meta else [bucket])
            capture(runner, bucket, how)

        with monkeypatch.context() as patch:
            patch.setattr(Runner, "launch", watched_launch)
            patch.setattr(Runner, "capture", watched_capture)
            return LocalShard(folder, device, **SIZES | flags), max(lengths), buckets

    return run


def test_a_second_start_runs_short_steps_captures_every_graph_and_serves_the_whole_context(model, start):
    (_, first, captured), (shard, second, captured_again) = start(model), start(model)
    assert (first, second) == (WHOLE, SHORT) and captured == captured_again == [4, 2, 1]
    prompt = random_prompt(56)
    assert shard.run(request(prompt, 8))[0].tokens == reference_greedy(model, prompt, 8)


def test_the_watchdog_still_hears_of_the_slowest_step(model, monkeypatch):
    real = startup.warm_up
    for measured_s in 40.0, 0.1:
        monkeypatch.setattr(startup, "warm_up", lambda *given, measured_s=measured_s: real(*given) and measured_s)
        assert LocalShard(model, **SIZES).engine.slowest_step_s == 40


def test_the_largest_steps_run_again_when_anything_that_they_depend_on_changes(model, start, monkeypatch):
    start(model)
    for flags in {"chunked_prefill_size": 24}, {"dtype": "bfloat16"}, {"max_total_tokens": 128}:
        assert start(model, **flags)[1] == WHOLE
    os.utime(next(model.glob("*.safetensors")), ns=(1, 1))
    assert start(model)[1] == WHOLE
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.003}))
    assert start(model)[1] == WHOLE
    for name in "shoal_shard.host.record.source_digest", "shoal_kernels.cpu.processor.name":
        monkeypatch.setattr(name, lambda *_: "another")
        assert start(model)[1] == WHOLE
    assert start(model)[1] == SHORT


def test_a_short_warm_up_still_finds_damaged_weights(model, start):
    start(model)
    for path in model.glob("*.safetensors"):
        before = path.stat()
        weights = {name: torch.full_like(weight, torch.nan) for name, weight in load_file(path).items()}
        save_file(weights, path, {"format": "pt"})
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert path.stat().st_size == before.st_size
    with pytest.raises(LaunchError, match="not finite in warm-up"):
        start(model)


def test_a_warm_up_that_fails_is_not_kept(model, records, monkeypatch):
    monkeypatch.setattr(startup, "warm_up", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        LocalShard(model, **SIZES)
    assert not (records / "warm-ups").exists()


def test_damaged_or_unwritable_records_only_cost_time(model, start, records, caplog):
    start(model)
    for path in records.glob("*/*.json"):
        path.write_text("[")
    assert start(model)[1] == WHOLE and "is damaged" in caplog.text
    assert start(model)[1] == SHORT
    shutil.rmtree(records)
    records.touch()
    assert start(model)[1] == start(model)[1] == WHOLE and "cannot be written" in caplog.text


@pytest.mark.gpu
def test_a_gpu_runs_its_largest_steps_in_every_start(model, start):
    assert [start(model, "cuda", max_total_tokens=256)[1] for _ in range(2)] == [WHOLE, WHOLE]


def test_an_answer_is_asked_for_again_if_it_was_altered_or_transformers_has_changed(records, monkeypatch):
    asked = []

    def double(number):
        asked.append(number)
        return (2 * number,)

    assert [ask_transformers(double, 21) for _ in range(2)] == [[42], [42]] and asked == [21]
    (path,) = records.glob("*/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"outcome": [43]}, indent=1))
    assert ask_transformers(double, 21) == [42] and ask_transformers(double, 1) == [2]
    monkeypatch.setattr("shoal_shard.host.record.package_version", lambda _: "99")
    assert ask_transformers(double, 21) == [42] and asked == [21, 21, 1, 21]


@pytest.mark.slow
def test_a_second_start_does_not_import_transformers(model):
    script = f"""if True:
        import sys
        from pathlib import Path
        from tests.support.engine import LocalShard
        LocalShard(Path({str(model)!r}), **{SIZES})
        print("transformers" in sys.modules)"""
    for _ in range(2):
        said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert said == "False\n"
