"""The plan's answers for published models, against figures from real machines."""

import json

import pytest

from shoal_cli.main import main
from tests.support.checkpoints import CONFIGS
from tests.support.nvml import GIB


@pytest.fixture
def plan(capsys):
    def run(name, flags):
        main(["plan", "--model-path", str(CONFIGS / name), "--json", *flags.split()])
        return json.loads(capsys.readouterr().out)

    return run


def test_a_72b_int4_model_fits_on_two_shared_cards_with_its_whole_context(plan):
    flags = "--quantization gptq_marlin --mem-fraction-static 0.9 --disable-cuda-graph --tp-size 2"
    answer = plan("qwen2.5-72b-gptq-int4", f"{flags} --free-memory 33063MiB,43604MiB")
    assert answer["fits"] and answer["context_length"] == 32_768


def test_mixtral_on_eight_l4s_has_the_reported_weights_and_at_least_the_reported_pool(plan):
    flags = "--tp 8 --context-length 8192 --max-running-requests 32 --max-num-reqs 32 --disable-cuda-graph"
    answer = plan("mixtral-8x7b", f"{flags} --enable-p2p-check --free-memory 21.65GiB")
    assert [rank["weight_bytes"] for rank in answer["ranks"]] == [pytest.approx(10.90 * GIB, rel=0.01)] * 8
    assert answer["kv_tokens"] >= 463_405


def test_r1_on_eight_80_gb_cards_is_refused_and_sent_to_two_nodes(plan):
    answer = plan("deepseek-r1", "--tp 8 --free-memory 79GiB")
    assert not answer["fits"]
    assert [remedy["flags"] for remedy in answer["remedies"]] == ["--tp 16 --nnodes 2"]


@pytest.mark.parametrize(
    ("name", "flags", "suggestion"),
    [
        ("qwen3-30b-a3b", "--free-memory 44g", "--quantization fp8"),
        ("llama-3.1-8b", "--free-memory 32g --context-length 131072", "--kv-cache-dtype fp8"),
    ],
)
def test_fp8_is_suggested_where_it_would_fit(plan, name, flags, suggestion):
    assert suggestion in [remedy["flags"] for remedy in plan(name, flags)["remedies"]]
    assert plan(name, f"{flags} {suggestion}")["fits"]


def test_the_plan_follows_the_flags_for_experts_and_quantization(plan):
    def weights(flags):
        ranks = plan("qwen3-30b-a3b", f"--tp 8 --quantization fp8 --free-memory 40g {flags}")["ranks"]
        return [rank["weight_bytes"] for rank in ranks]

    by_width, whole = weights(""), weights("--expert-parallel-size 8")
    assert by_width[7] < by_width[0] / 5  # An expert is six blocks wide.
    assert whole == [pytest.approx(sum(by_width) / 8, rel=0.01)] * 8
    assert "contradicts" in plan("deepseek-r1", "--quantization awq --free-memory 80g")["refusal"]
