import json
from dataclasses import asdict
from pathlib import Path

import pytest

from benchmarks.floor import floor_s, limit_s
from benchmarks.table import Cell, Pair, Report, markdown, tables_in
from benchmarks.targets import PUBLISHED
from shoal_cli.bench.workloads import fixed

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
H200 = {"matmul_flops_per_s": 731e12, "copy_bytes_per_s": 4.28e12}
SMOLLM2, SMOLLM2_PARAMETERS = json.loads((CONFIGS / "smollm2-135m/config.json").read_text()), 134_515_008


@pytest.mark.parametrize(("model", "name"), PUBLISHED)
def test_the_floor_on_the_peers_card_is_the_one_recorded_with_its_figures(model, name):
    lengths = [shape[:2] for shape in fixed(name).shapes]
    tokens = sum(prompt if name == "prefill" else output for prompt, output in lengths)
    rate = tokens / floor_s(json.loads((CONFIGS / model / "config.json").read_text()), lengths, **H200)
    assert float(f"{rate:.3g}") == PUBLISHED[model, name].floor


def step_bytes(model, requests):
    """What the first decode step reads, after prompts of no length."""
    config = json.loads((CONFIGS / model / "config.json").read_text())
    return floor_s(config, [(0, 2)] * requests, matmul_flops_per_s=1, copy_bytes_per_s=1)


@pytest.mark.parametrize(
    ("model", "published_bytes", "embedding"),
    [
        ("deepseek-v2-lite", 2 * 15_706_484_224, 102_400 * 2048),
        ("qwen3-30b-a3b", 2 * 30_532_122_624, 151_936 * 2048),
        ("qwen2.5-72b-gptq-int4", 41.6e9, 152_064 * 8192),
    ],
)
def test_a_large_batch_reads_the_whole_checkpoint_but_its_embedding(model, published_bytes, embedding):
    assert step_bytes(model, 200) == pytest.approx(published_bytes - 2 * embedding, rel=0.005)


def test_one_request_reads_only_the_experts_that_it_chooses():
    active_parameters = 3.3e9  # from the model's card, with the embedding
    assert step_bytes("qwen3-30b-a3b", 1) == pytest.approx(2 * (active_parameters - 151_936 * 2048), rel=0.02)


def test_a_float32_step_reads_four_bytes_of_every_parameter():
    assert floor_s(SMOLLM2 | {"dtype": "float32"}, [(0, 2)], 1, 1) == pytest.approx(4 * SMOLLM2_PARAMETERS, rel=0.001)


@pytest.mark.parametrize(("streams", "per_parameter_s"), [(1, 2), (16, 16 * 2 / 4)])
def test_a_cpus_step_takes_the_longer_of_its_reading_and_its_arithmetic(streams, per_parameter_s):
    step_s = limit_s(SMOLLM2, [(0, 2)] * streams, flops_per_s=4, bytes_per_s=1)
    assert step_s == pytest.approx(per_parameter_s * SMOLLM2_PARAMETERS, rel=0.001)


def report_on(device):
    return Report({"device": device, "dtype": "bfloat16", **H200}, {"torch": "2.13.0"}, [])


@pytest.mark.parametrize(
    ("device", "floor", "line"),
    [
        ("NVIDIA H200", 300, "| qwen3-8b | single | 180 | 300 | 60% | 245 | no | 186 | 66% |"),
        ("NVIDIA H100 80GB HBM3", 200, "| qwen3-8b | single | 180 | 200 | 90% | 174 | yes | 186 | 66% |"),
    ],
)
def test_the_target_is_a_rate_on_the_peers_card_and_a_share_of_the_floor_on_others(device, floor, line):
    report = report_on(device)
    report.add("qwen3-8b", "", {"workload": "single", "tokens_per_s": 180}, floor)
    text = markdown(report)
    assert line in text.splitlines()
    assert all(fact in text for fact in (device, "4,280.0 GB/s", "731 TFLOP/s", "20fcd7f", "not the same run"))


def test_fp8_is_held_to_the_same_runs_bfloat16_and_experts_to_their_floor():
    report = report_on("NVIDIA H200")
    for model, variant, rate in ("qwen3-8b", "", 200), ("qwen3-8b", "fp8", 290), ("qwen3-30b-a3b", "", 290):
        report.add(model, variant, {"workload": "single", "tokens_per_s": rate}, 600)
    lines = markdown(report).splitlines()
    assert "| qwen3-8b+fp8 | single | 290 | 600 | 48% | 300 | no | - | - |" in lines
    assert "| qwen3-30b-a3b | single | 290 | 600 | 48% | 270 | yes | - | - |" in lines


def test_a_cell_holds_the_medians_ratio_to_its_bar_and_survives_a_restart():
    report = report_on("a CPU")
    report.ceilings |= {"peak_ops_per_s": {"float": 2e11, "int8": 4e11}}
    cells = [Cell([10, 60, 70], [50, 50, 500], 80), Cell([280], [200], 400), Cell([900], [300], 1000)]
    report.pairs["smollm2-135m+int4"] = Pair(cells, {"bfloat16": 20.1, "float32": 20}, ["April", "April"], 30e9)
    report.pairs["granite-3.1-1b"] = Pair(cells, {"bfloat16": 12}, ["April", "May"], 40e9)
    text = markdown(Report.from_json(json.dumps(asdict(report))))
    assert text.splitlines()[-5:-3] == [
        "| smollm2-135m | int4 / Q4_0 | 60.0 / 50.0 = 1.20, meets 1.1; 75% | 280 / 200 = 1.40, MISSES 1.5; 70% "
        "| 900 / 300 = 3.00, meets 1.5; 90% | 30 | 20.10 (+0.50%) | 20.00 | yes |",
        "| granite-3.1-1b | bfloat16 / BF16 | 60.0 / 50.0 = 1.20, meets 1; 75% | 280 / 200 = 1.40, meets 1; 70% "
        "| 900 / 300 = 3.00; 90% | 40 | 12.00 | - | no |",
    ]


def test_tables_are_picked_out_of_a_scripts_output():
    output = "compiling\n| A | B |\n|---|--:|\n| 1 | -2 ms |\n\n| C |\n|---|\n| 3 |\n"
    assert tables_in(output.splitlines(keepends=True)) == [[["A", "B"], ["1", "-2 ms"]], [["C"], ["3"]]]
