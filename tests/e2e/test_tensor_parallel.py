"""Splitting a model over ranks changes no token."""

import json
import re
from collections import Counter, defaultdict

import pytest

from shoal_shard.checkpoint.locate import locate
from tests.support.engine import Answer, LocalShard, collect, random_prompt, request
from tests.support.models import reference_greedy
from tests.support.ranks import Switches
from tests.support.servers import ShardCommand, assert_gone, listeners, node_flags

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 16
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 7}
LIMITS = {"dtype": "float32", "context_length": 128, "chunked_prefill_size": 16, "max_running_requests": 2}
FLAGS = [f"--{name}={value}" for name, value in LIMITS.items()]


@pytest.mark.parametrize(
    ("family", "ranks", "graphs"), [("llama", 2, True), (SMOL, 3, False), ("qwen2", 4, False)], ids=["2", "3", "4"]
)
def test_ranks_give_the_single_rank_tokens_on_loopback_and_drain(small_model, tmp_path, family, ranks, graphs):
    model, prompt = locate(SMOL, weights=True) if family == SMOL else small_model(family), random_prompt(21)
    # Recording graphs has already imported what the profiler needs, so this is the cheap launch to trace.
    recording = ["--record-cpu-graphs", "--profile-dir", tmp_path / "traces", "--profile-steps", 3] * graphs
    with ShardCommand(model, "--tp", ranks, *FLAGS, *recording) as command:
        greedy = reference_greedy(model, prompt, NEW_TOKENS)
        (seeded,) = LocalShard(model, **LIMITS).run(request(prompt, NEW_TOKENS, **SEEDED))
        assert seeded.tokens != greedy

        command.wait_until_ready()
        (shard,) = command.shards
        assert list(shard.stream(request(prompt, NEW_TOKENS))) == greedy
        assert shard.status().load.graph_steps > 0 or not graphs
        for rank in shard.status().ranks:
            assert {"starting", "planning", "loading", "warm-up"} < {phase.name for phase in rank.phases}

        family = command.family()
        assert len(listeners(family)) >= 2 + ranks  # the endpoint, torch's store, and gloo in every rank
        assert {host for host, _ in listeners(family)} == {"127.0.0.1"}

        stream = shard.stream(request(prompt, NEW_TOKENS, **SEEDED))
        first = next(stream)
        command.process.terminate()
        assert [first, *stream] == seeded.tokens
        assert command.exit_status() == 0
        assert not command.errors
        assert_gone(family)

        traces = sorted(tmp_path.glob("traces/*"))
        assert sorted(re.findall(r"Wrote a trace of 3 steps to (.+)", command.output)) == list(map(str, traces))
        peer = {"launch": 3, "wait": 2}
        leader = dict.fromkeys(("schedule", "agree", "launch", "wait", "commit"), 3)
        assert list(map(phases_in, traces)) == [leader, peer] * graphs


def phases_in(trace):
    events = json.loads(trace.read_text())["traceEvents"]
    names = (event["name"] for event in events if event.get("cat") == "user_annotation")
    return Counter(name for name in names if not name.startswith("gloo:"))


def test_more_ranks_than_heads_are_refused_before_the_nodes_meet(small_model, tmp_path):
    # Stand-ins would serve any layout, and the other node never comes. So the refusal is the supervisor's.
    layout = "--tp", 6, *node_flags(0, "127.0.0.1:1")
    with ShardCommand(small_model("qwen3"), *layout, env=Switches(tmp_path).env) as command:
        assert command.exit_status() == 1
        assert re.search("4 attention heads cannot be split over 6 ranks.* 1 to 4 ranks", *command.errors)


def test_on_one_node_a_rank_refuses_flags_that_contradict_the_config(small_model):
    with ShardCommand(small_model("qwen3"), "--quantization", "awq") as command:
        assert command.exit_status() == 1
        assert re.search("--quantization awq contradicts the checkpoint", *command.errors)
        assert "Traceback" not in command.output


@pytest.mark.gpu
def test_two_ranks_on_one_card_score_as_one_rank_does_over_nccl_and_under_graphs(small_model):
    model, prompt = small_model("mistral"), random_prompt(21)
    flags = "--device", "cuda", "--dtype", "float16", "--max-total-tokens", 1024, *FLAGS

    def answer(message, *layout):
        answers = defaultdict(Answer)
        with ShardCommand(model, *flags, *layout) as command:
            command.wait_until_ready()
            for each in command.shards[0].messages(message):
                collect(answers, each)
            return answers[0], command.status()

    split, status = answer(request(prompt, NEW_TOKENS, logprobs=True), "--tp", 2, "--ranks-per-gpu", 2)
    assert [rank.device for rank in status.ranks] == ["cuda:0", "cuda:0"]
    assert status.load.graph_steps >= NEW_TOKENS - 1
    # A near-tie can flip in 16 bits, so the one rank scores the same tokens and does not choose its own.
    whole, _ = answer(request(prompt + split.tokens, 1, prompt_logprobs=True))
    expected = [score.logprob for score in whole.prompt_scores[-NEW_TOKENS:]]
    assert [score.logprob for score in split.scores] == pytest.approx(expected, abs=0.1)
