import json
from pathlib import Path

import pytest

from benchmarks.floor import floor_s
from benchmarks.table import PEERS, Report, compare, markdown
from shoal_cli.bench.workloads import fixed

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
H200 = {"matmul_flops_per_s": 731e12, "copy_bytes_per_s": 4.28e12}


@pytest.mark.parametrize(("model", "name"), PEERS)
def test_the_floor_on_the_peers_card_is_the_one_recorded_with_its_figures(model, name):
    lengths = [shape[:2] for shape in fixed(name).shapes]
    tokens = sum(prompt if name == "prefill" else output for prompt, output in lengths)
    rate = tokens / floor_s(json.loads((CONFIGS / model / "config.json").read_text()), lengths, **H200)
    assert float(f"{rate:.3g}") == PEERS[model, name].floor_tokens_per_s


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


@pytest.mark.parametrize(
    ("device", "floor", "line"),
    [
        ("NVIDIA H200", 300, "| qwen3-8b | single | 150 | 300 | 50% | 186 | 66% | 167 | no |"),
        ("NVIDIA H100 80GB HBM3", 200, "| qwen3-8b | single | 150 | 200 | 75% | 186 | 66% | 119 | yes |"),
    ],
)
def test_the_bar_is_a_rate_on_the_peers_card_and_a_share_of_the_floor_on_others(device, floor, line):
    row = compare("qwen3-8b", {"workload": "single", "tokens_per_s": 150}, floor, device)
    text = markdown(Report({"device": device, **H200}, {"torch": "2.13.0"}, [], rows=[row]))
    assert line in text.splitlines()
    assert all(fact in text for fact in (device, "4.28 TB/s", "731 TFLOP/s", "20fcd7f", "not the same run"))
