import json
import subprocess
import sys
from unittest.mock import Mock

import pytest

from shoal.v1 import shard_pb2_grpc
from shoal.v1.common_pb2 import ShardStatus
from shoal_cli.status import Options, run
from tests.support.scripted_router import ScriptedRouter, listening, refusing

PHASES = [{"name": "loading", "duration_s": 2.54}, {"name": "warm-up", "duration_s": 11}]
SERVING = ShardStatus(
    address="[::1]:7001",
    state="SHARD_STATE_SERVING",
    load={
        "running_requests": 3,
        "queued_requests": 9,
        "total_pages": 200,
        "free_pages": 50,
        "cached_pages": 30,
        "page_size": 16,
    },
    ranks=[{"rank": 0, "host": "node-a", "device": "cuda:0", "pid": 4242, "phases": PHASES}],
)
FAILED = ShardStatus(address="b:7002", state="SHARD_STATE_FAILED", failure="rank 1 died of SIGSEGV\n  x[/i]\x1b[2J")
UNREACHABLE = ShardStatus(address="c:7003", failure="connection refused")


def status_of(*shards, **options):
    router = ScriptedRouter()
    router.status.shards.extend(shards)
    with listening(router) as address:
        return run(Options(server=address, **options))


def test_the_tables_show_state_load_pool_phases_and_failure(capsys):
    assert status_of(SERVING, FAILED, UNREACHABLE) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "[::1]:7001 SERVING 3 running, 9 queued 3,200 tokens: 60% in use, 15% cached" in shown
    assert "[::1]:7001 0 node-a cuda:0 4242 loading 2.5 s, warm-up 11.0 s" in shown
    assert "b:7002 FAILED" in shown and "c:7003 UNREACHABLE" in shown
    assert "b:7002: rank 1 died of SIGSEGV x[/i]\\x1b[2J" in shown


@pytest.mark.parametrize("shards", [[], [FAILED, UNREACHABLE], [ShardStatus(state="SHARD_STATE_STARTING")]])
def test_it_fails_when_no_shard_serves(shards):
    assert status_of(*shards) == 1


def test_json_has_the_protos_field_names_and_its_zeros(capsys):
    assert status_of(SERVING, json=True) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["open_streams"], status["shards"][0]["load"]["free_pages"]) == (0, 50)
    assert status["shards"][0]["ranks"][0]["phases"] == PHASES


def test_a_shard_can_be_asked_directly(capsys):
    class Shard(shard_pb2_grpc.ShardServiceServicer):
        def GetStatus(self, request, context):
            return SERVING

    with listening(Shard(), shard_pb2_grpc.add_ShardServiceServicer_to_server) as address:
        assert run(Options(server=address, json=True)) == 0
    (shard,) = json.loads(capsys.readouterr().out)["shards"]
    assert (shard["address"], shard["state"]) == (address, "SHARD_STATE_SERVING")


def test_without_a_server_it_fails_and_names_the_address(capsys):
    with refusing() as address:
        assert run(Options(server=address, json=True)) == 1
    output = capsys.readouterr()
    assert not output.out and f"Nothing is serving at {address}" in output.err


def test_the_client_commands_load_neither_torch_nor_transformers():
    code = "import sys, shoal_cli.bench.command, shoal_cli.chat, shoal_cli.status; print(*sys.modules)"
    assert not {"torch", "transformers"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_watching_outlasts_a_change_and_ends_at_ctrl_c(capsys, monkeypatch):
    router = ScriptedRouter()

    def wait(seconds):
        if router.status.shards:
            raise KeyboardInterrupt
        router.status.shards.append(SERVING)

    monkeypatch.setattr("shoal_cli.status.time", Mock(sleep=wait))
    with listening(router) as address:
        assert run(Options(server=address, watch=True, json=True)) == 0
    assert [len(json.loads(line)["shards"]) for line in capsys.readouterr().out.splitlines()] == [0, 1]


def test_a_shard_that_the_router_leaves_out_is_explained_and_does_not_count(capsys):
    router = ScriptedRouter()
    router.status.shards.append(SERVING)
    router.status.left_out[SERVING.address] = "its model differs"
    with listening(router) as address:
        assert run(Options(server=address)) == 1
    assert "gets no requests: its model differs" in capsys.readouterr().out
