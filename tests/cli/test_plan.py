import json
import re
import subprocess
import sys

import pytest

from shoal_cli.main import main
from tests.support.checkpoints import ABSENT, CONFIGS, write_config
from tests.support.nvml import GIB, MIB, FakeCard, fake_nvml

LLAMA = CONFIGS / "llama-3.1-8b"


@pytest.fixture
def plan(capsys):
    def run(model, flags):
        status = main(["plan", "--model-path", str(model), "--json", *flags.split()])
        answer = json.loads(capsys.readouterr().out)
        assert status == (0 if answer["fits"] else 1)
        return answer

    return run


def test_json_gives_each_ranks_share_of_an_absent_gpu(plan):
    answer = plan(LLAMA, "--tp-size 2 --free-memory 33063MiB,43604MiB --host 0.0.0.0 --port 1234 --trust-remote-code")
    assert answer["fits"] and [rank["free_bytes"] for rank in answer["ranks"]] == [33063 * MIB, 43604 * MIB]
    for rank in answer["ranks"]:
        assert rank["weight_bytes"] == pytest.approx(8_030_261_248, rel=0.01)
        assert rank["kv_bytes"] == answer["kv_tokens"] * 131_072 / 2
        assert rank["draft_weight_bytes"] == 0 and rank["graph_bytes"] > 0 and rank["activation_bytes"] > 0
        assert rank["peak_bytes"] == pytest.approx(0.9 * 33063 * MIB, abs=MIB)


def test_int8_makes_a_small_models_plan_smaller_on_the_cpu(plan):
    flags = "--free-memory 100g --device cpu --dtype bfloat16 --context-length 1024 --max-total-tokens 1024"
    plain, packed = (plan(CONFIGS / "qwen3-0.6b", flags + more)["ranks"][0] for more in ("", " --quantization int8"))
    assert plain["peak_bytes"] - packed["peak_bytes"] > 0.9 * (plain["weight_bytes"] - packed["weight_bytes"]) > 0


def test_device_cpu_plans_in_float32_with_a_modest_pool(plan, monkeypatch):
    monkeypatch.setattr("shoal_kernels.cpu.processor.multiplies_bfloat16", lambda: False)
    (rank,) = plan(LLAMA, "--free-memory 100g --device cpu")["ranks"]
    assert rank["weight_bytes"] == pytest.approx(4 * 8_030_261_248, rel=0.01)
    assert rank["kv_bytes"] == 2 * GIB and 0 < rank["graph_bytes"] < 100 * MIB  # the tapes' pool
    (eager,) = plan(LLAMA, "--free-memory 100g --device cpu --disable-cuda-graph")["ranks"]
    assert (eager["kv_bytes"], eager["graph_bytes"]) == (2 * GIB, 0)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--context-length 32768 --free-memory 23.6g", {"--context-length", "--max-running-requests", "--tp"}),
        ("--free-memory 2300MiB --tp 8", {"--nnodes"}),
        ("--free-memory 17.5g --context-length 2048", {"--chunked-prefill-size", "--mem-fraction-static"}),
        ("--free-memory 80g --context-length 2048 --max-total-tokens 1000", {"--max-total-tokens"}),
    ],
)
def test_every_suggested_change_fits_when_it_is_typed(plan, flags, expected):
    refused = plan(LLAMA, flags)
    suggestions = [remedy["flags"] for remedy in refused["remedies"]]
    assert not refused["fits"] and expected <= set(" ".join(suggestions).split())
    for suggestion in suggestions:
        assert plan(LLAMA, f"{flags} {suggestion} --dist-init-addr 127.0.0.1:1")["fits"]


def test_a_refusal_draws_each_rank_and_says_who_holds_the_rest(monkeypatch, capsys):
    fake_nvml(monkeypatch, FakeCard("GPU-a", 40 * GIB), FakeCard("GPU-b", 8 * GIB, processes=((2**22, 72 * GIB),)))
    assert main(["plan", "--model-path", str(LLAMA), "--tp", "2"]) == 1
    output = capsys.readouterr().out
    assert len(re.findall(r"^  \[W+", output, re.MULTILINE)) == 2
    assert re.search(r"Rank 1 \(cuda:1, NVIDIA A800\): 8.00 GiB free.* short\n.*\n.*\n.*others: .*72.00 GiB", output)
    assert "rank 1 is" in output and "--tp 4" in output


def test_an_impossible_launch_still_answers_in_json(plan):
    assert "beyond the model's 131,072" in plan(LLAMA, "--free-memory 80g --context-length 200000")["refusal"]


@pytest.mark.slow
def test_planning_imports_nothing_heavy_but_torch(tmp_path):
    write_config(tmp_path, CONFIGS / "qwen2.5-72b-gptq-int4", quantization_config=ABSENT)
    script = f"""
import sys
from shoal_cli.main import main
assert main(["plan", "--model-path", {str(tmp_path)!r}, "--tp", "16", "--free-memory", "24g"]) == 0
print(sorted({{"transformers", "torch._dynamo", "huggingface_hub", "aiohttp", "flashinfer"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("\n[]\n")


@pytest.mark.parametrize("command", ["plan", "doctor"])
def test_every_flag_of_serve_is_taken(capsys, command):
    def flags(name):
        with pytest.raises(SystemExit):
            main([name, "--help"])
        return set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))

    assert {"--tp", "--port"} < flags("serve") <= flags(command)
