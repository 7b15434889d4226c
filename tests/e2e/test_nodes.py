"""One group of ranks on two nodes."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager

import grpc
import pytest

from tests.support.checkpoints import write_config
from tests.support.engine import LocalShard, random_prompt, request
from tests.support.models import reference_greedy
from tests.support.namespaces import two_namespaces
from tests.support.ranks import STAND_IN_MODEL, Switches
from tests.support.servers import ShardCommand, assert_gone, free_port, is_healthy, node_flags

pytestmark = pytest.mark.slow

GENERATE = """
from shoal.v1.shard_pb2 import ShardRequest
from tests.support.servers import Endpoint
print(list(Endpoint({address!r}).stream(ShardRequest.FromString({request!r}))))
"""


@pytest.fixture
def switches(tmp_path):
    return Switches(tmp_path)


@contextmanager
def two_nodes(models, flags=((), ()), namespaces=None, env=None):
    address = f"{namespaces[0].address}:20000" if namespaces else f"127.0.0.1:{free_port()}"

    def node(index):
        prefix = namespaces[index].prefix if namespaces else ()
        return ShardCommand(
            models[index], "--tp", 2, *node_flags(index, address), *flags[index], prefix=prefix, env=env
        )

    with node(1) as second, node(0) as first:
        yield first, second


@contextmanager
def serving_stand_ins(switches, *flags, namespaces=None):
    with two_nodes([STAND_IN_MODEL] * 2, [flags] * 2, namespaces, switches.env) as nodes:
        for node in nodes:
            node.wait_until_ready()
        yield nodes


def test_two_machines_give_the_single_rank_tokens_and_agree_on_the_first_cause(small_model):
    model, prompt = small_model("llama"), random_prompt(20)
    greedy, seeded = request(prompt, 16), request(prompt, 16, temperature=1, seed=3)
    expected = [reference_greedy(model, prompt, 16), LocalShard(model).run(seeded)[0].tokens]
    with two_namespaces() as namespaces, two_nodes([model] * 2, namespaces=namespaces) as nodes:
        for node, namespace in zip(nodes, namespaces, strict=True):
            node.wait_until_ready()
            assert node.address.startswith(f"{namespace.address}:")
        scripts = [
            GENERATE.format(address=nodes[0].address, request=each.SerializeToString()) for each in (greedy, seeded)
        ]
        assert [json.loads(namespaces[1].python(script)) for script in scripts] == expected

        family = [*nodes[0].family(), *nodes[1].family()]
        (peer,) = [process for process in nodes[1].descendants() if "shoal_shard.rank.main" in process.cmdline()]
        peer.kill()
        assert [node.exit_status() for node in nodes] == [1, 1]
        for node in nodes:
            assert re.fullmatch(
                rf"Rank 1 .* pid {peer.pid}\) was killed by SIGKILL, in phase 'serving'\.", *node.errors
            )
        assert_gone(family)


def test_a_node_that_is_cut_off_is_named_as_such(switches):
    with two_namespaces() as namespaces, serving_stand_ins(switches, namespaces=namespaces) as nodes:
        namespaces[1].pull_cable()
        assert [node.exit_status() for node in nodes] == [1, 1]
        for node, other in zip(nodes, (1, 0), strict=True):
            assert re.fullmatch(f"Lost the connection to node {other} .*", *node.errors)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("what", ["rank", "supervisor"])
def test_a_death_on_either_node_ends_the_other(switches, what, victim):
    with serving_stand_ins(switches) as nodes:
        assert is_healthy(nodes[1].address)
        stream = nodes[0].shards[0].stream(request([5], 10_000))
        next(stream)
        family, other = [*nodes[0].family(), *nodes[1].family()], nodes[1 - victim]

        os.kill(other.pid(victim) if what == "rank" else nodes[victim].process.pid, signal.SIGKILL)
        started = time.monotonic()
        other.expect("ERROR")
        assert time.monotonic() - started < 2

        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            list(stream)
        assert other.exit_status() == 1
        cause = f"Rank {victim} .* was killed by SIGKILL" if what == "rank" else f"Lost the connection to node {victim}"
        assert re.match(cause, *other.errors)
        assert_gone(family)


def test_a_drain_that_runs_out_of_time_is_no_failure_on_either_node(switches):
    with serving_stand_ins(switches, "--drain-timeout", 0.5) as nodes:
        stream = nodes[0].shards[0].stream(request([5], 10_000))
        next(stream)
        nodes[0].process.terminate()
        assert [node.exit_status() for node in nodes] == [0, 0]


def test_a_node_stopped_during_start_up_ends_the_other(switches):
    switches.on("hold-0-loading")
    with two_nodes([STAND_IN_MODEL] * 2, env=switches.env) as nodes:
        nodes[1].expect("Phase: loading")
        nodes[1].process.terminate()
        assert [node.exit_status() for node in nodes] == [1, 0]
        assert nodes[0].errors == ["Node 1 was stopped during start-up."]


def test_a_node_refuses_a_bad_config_without_waiting_for_the_others(tmp_path):
    model = write_config(tmp_path, STAND_IN_MODEL, num_key_value_heads=0)
    with ShardCommand(model, "--tp", 2, *node_flags(0, f"127.0.0.1:{free_port()}")) as node:
        assert node.exit_status() == 1
        assert re.search(r"config\.json: `num_key_value_heads` is 0", *node.errors)


def test_nodes_that_differ_both_say_how(switches, tmp_path):
    models = STAND_IN_MODEL, write_config(tmp_path / "other", STAND_IN_MODEL, num_hidden_layers=3)
    with two_nodes(models, [(), ("--page-size", 32)], env=switches.env) as nodes:
        assert [node.exit_status() for node in nodes] == [1, 1]
        for node in nodes:
            assert re.match(
                r"Node 1 .* --page-size is 32 there and 16 on node 0; the model's config.json", *node.errors
            )
