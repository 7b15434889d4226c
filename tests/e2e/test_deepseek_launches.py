"""The launch lines that DeepSeek operators use, on two nodes, with only the sizes reduced."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from shoal import ShoalError
from shoal_cli.main import main
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.servers import Command, Server, free_port, wait_for

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
TREE_LINE = """
    --model-path {model} --tp {tp} --dist-init-addr {head} --nnodes 2 --node-rank {node}
    --trust-remote-code --context-length {context} --host 0.0.0.0 --port 8080 --enable-torch-compile
    --torch-compile-max-bs 16 --speculative-algo NEXTN --speculative-draft {draft}
    --speculative-num-steps 2 --speculative-eagle-topk 4 --speculative-num-draft-tokens 4 --disable-radix
"""
POD_LINE = """
    --served-model-name auto --port 11086 --model-path {model} --tp {tp} --dist-init-addr {head}
    --nnodes 2 --node-rank {node} --trust-remote-code --disable-radix-cache --max-running-requests 130
    --cuda-graph-bs 1 4 8 16 32 64 96 128 --cuda-graph-max-bs 130 --speculative-algo NEXTN
    --speculative-draft {draft} --speculative-num-steps 3 --speculative-eagle-topk 1
    --speculative-num-draft-tokens 4 --enable-dp-attention --dp {dp}
"""
ON_THIS_MACHINE = ("--host", "127.0.0.1", "--port", 0, "--grpc-port", 0, "--device", "cpu", "--restart-attempts", 0)
ON_THIS_MACHINE += ("--dtype", "float32")
ON_ONE_CARD = ("--device", "cuda", "--ranks-per-gpu", 2, "--dtype", "float32", "--free-memory", "8GiB")
CASES = [(random_prompt(10 + 5 * n), {"temperature": n % 2 * 0.9, "seed": n}) for n in range(12)]
NEW_TOKENS = 40


@contextmanager
def two_nodes(line, drafted, *more, dp=1, envs=(None, None)):
    sizes = {"model": drafted.target, "draft": drafted.exported, "tp": 4, "dp": dp, "context": 256}
    head = f"127.0.0.1:{free_port()}"
    first, second = ([*line.format(node=node, head=head, **sizes).split(), *ON_THIS_MACHINE, *more] for node in (0, 1))
    with Command("serve", *second, env=envs[1]) as other, Server(drafted.target, *first, env=envs[0]) as server:
        wait_for(lambda: sum(bool(shard.load.total_pages) for shard in server.client.status().shards) == dp)
        yield server, other


def check_answers(server, drafted):
    """Against one rank without drafts for the tokens, and one rank with them for the acceptance."""
    messages = [request(prompt, NEW_TOKENS, **sampling) for prompt, sampling in CASES]
    plain = LocalShard(drafted.target).run(*messages)
    with ThreadPoolExecutor(len(CASES)) as pool:
        streams = list(pool.map(lambda case: list(server.start(case[0], NEW_TOKENS, **case[1])), CASES))
    assert [[token for each in stream for token in each.token_ids] for stream in streams] == [a.tokens for a in plain]
    return messages, [stream[-1].usage.accepted_drafts for stream in streams]


@pytest.mark.slow
def test_a_nextn_tree_over_two_nodes_gives_the_plain_tokens(drafted):
    with two_nodes(TREE_LINE, drafted) as (server, _):
        _, accepted = check_answers(server, drafted)
        assert 0.15 < sum(accepted) / (len(CASES) * NEW_TOKENS) < 0.65
        assert server.output.count("--enable-torch-compile") == 1


@pytest.mark.slow
@pytest.mark.parametrize("dp", [2, 4])
def test_a_pod_with_nextn_over_two_nodes_gives_the_plain_tokens_and_accepts_as_much(drafted, dp):
    with two_nodes(POD_LINE, drafted, dp=dp) as (server, other):
        messages, accepted = check_answers(server, drafted)
        one_rank = LocalShard(drafted.target, **drafted.flags("NEXTN")).run(*messages)
        assert accepted == [sum(answer.accepted) for answer in one_rank]
        shards = server.client.status().shards
        assert all(shard.load.accepted_drafts and shard.load.graph_steps for shard in shards)
        assert all([each.shard for each in shard.last_step] == list(range(dp)) for shard in shards)

        # With nothing to do, the leaders meet twice a second and no more.
        def last_step_id():
            server.tokens([5, 6], 1)
            return server.client.status().shards[0].last_step[0].step_id

        start, first = time.monotonic(), last_step_id()
        time.sleep(2)
        assert last_step_id() - first < 2 * (time.monotonic() - start) + 6

        stream = server.start([5, 6], 400)
        next(stream)
        victim = next(process for process in other.descendants() if "rank 2" in process.cmdline())
        victim.kill()
        for node in (server, other):
            assert node.exit_status() == 1
            assert f"shard {dp // 2}" in node.errors[0] and "SIGKILL" in node.errors[0]
        with pytest.raises(ShoalError) as failure:
            list(stream)
        assert failure.value.code == grpc.StatusCode.UNAVAILABLE


@pytest.mark.gpu
@pytest.mark.real_gpu("NCCL itself; test_incidents_on_cards.py simulates the rest")
@pytest.mark.slow
def test_a_pod_with_nextn_runs_over_nccl_with_graphs_on_one_card(drafted):
    with two_nodes(POD_LINE, drafted, *ON_ONE_CARD, dp=2) as (server, _):
        _, accepted = check_answers(server, drafted)
        assert sum(accepted) > len(CASES)
        assert all(each.load.graph_steps and not each.load.late_compilations for each in server.client.status().shards)


@pytest.mark.parametrize("line", [TREE_LINE, POD_LINE], ids=["tree", "pod"])
def test_both_lines_are_planned_at_full_size_for_sixteen_h20s(line, capsys):
    sizes = {"model": CONFIGS / "deepseek-r1", "draft": CONFIGS / "deepseek-r1-nextn", "tp": 16, "dp": 4}
    flags = line.format(node=0, head="head:20000", context=131072, **sizes).split()
    assert main(["plan", *flags, "--free-memory", "94GiB", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["fits"] and plan["kv_tokens"] >= 131072 and len(plan["ranks"]) == 16
    # The draft is one layer of 256 FP8 experts, and shares the target's embedding and head.
    experts_bytes = 256 * 3 * 7168 * 2048 // 16
    assert all(experts_bytes < rank["draft_weight_bytes"] < 1.3 * experts_bytes for rank in plan["ranks"])
    assert all(rank["kv_bytes"] == plan["kv_tokens"] * 62 * 576 * 2 for rank in plan["ranks"])
