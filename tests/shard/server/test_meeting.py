import asyncio
import time

import grpc
import pytest

from shoal.v1.launch_pb2 import Hello, NodeMessage, Welcome
from shoal.v1.launch_pb2_grpc import NodeServiceServicer, add_NodeServiceServicer_to_server
from shoal_shard.config.settings import EngineSettings
from shoal_shard.errors import LaunchError
from shoal_shard.host.network import published_host
from shoal_shard.server.nodes import connect_nodes, disagreement, introduce
from tests.support.scripted_router import listening
from tests.support.servers import free_port


def settings(node, address="127.0.0.1:1", model="m", **changes):
    return EngineSettings(model, **{"tp": 3, "nnodes": 3, "node_rank": node, "dist_init_addr": address} | changes)


def meet(ranks, **changes):
    """What each node is left with: node 0's welcome, or why the meeting failed."""

    async def attend(own):
        nodes = connect_nodes(own.topology, lambda message: None)
        hello = introduce(own, b"{}", [f"shard-{own.topology.node_rank}"])
        try:
            return await nodes.meet(hello, Welcome(store_host="127.0.0.1", launch_id=str(own.topology.node_rank)))
        except LaunchError as error:
            nodes.tell(NodeMessage(failure=str(error)))
            return str(error)
        finally:
            await nodes.close()

    async def everyone():
        address = f"127.0.0.1:{free_port()}"
        return await asyncio.gather(*(attend(settings(rank, address, **changes)) for rank in ranks))

    return asyncio.run(everyone())


def test_nodes_meet_in_any_order_and_learn_every_address():
    expected = Welcome(store_host="127.0.0.1", launch_id="0", shard_addresses=["shard-0", "shard-1", "shard-2"])
    assert meet([2, 1, 0]) == [expected] * 3


def test_a_node_that_never_arrives_is_named_on_those_that_did():
    for problem in meet([0, 1], dist_timeout=3):
        assert "but node 2 never arrived" in problem


def test_a_missing_node_0_is_named():
    assert "node 0 never answered at 127.0.0.1:" in meet([1], dist_timeout=1)[0]


def test_two_nodes_with_one_number_fail_the_meeting():
    for problem in meet([0, 1, 1]):
        assert "came as --node-rank 1. Give each node its own." in problem


def test_a_busy_node_learns_that_its_token_was_refused():
    class Refusing(NodeServiceServicer):
        def Join(self, messages, context):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "")

    async def attend(address):
        nodes = connect_nodes(settings(1, address).topology, lambda message: None, "another")
        meeting = asyncio.create_task(nodes.meet(Hello(), Welcome()))
        while not meeting.done():
            time.sleep(0.002)  # Node 0 has threads of its own, and answers before this loop's next turn.
            await asyncio.sleep(0)
        await nodes.close()
        return str(meeting.exception())

    with listening(Refusing(), add_NodeServiceServicer_to_server) as address:
        for _ in range(8):
            assert asyncio.run(attend(address)).startswith(f"Node 0 at {address} refused this node.")


def test_paths_and_the_layout_of_config_json_may_differ():
    ours = introduce(settings(0, model="/a"), b'{"a": 1, "b": 2}', [])
    assert disagreement(ours, introduce(settings(1, model="/b", dist_timeout=9), b'{"b":2,"a":1}', [])) is None


@pytest.mark.parametrize("fact", ["Shoal's version", "torch's version", "the model's config.json", "--dtype"])
def test_a_difference_is_named_with_both_values(fact):
    ours = introduce(settings(0), b"{}", [])
    theirs = Hello(node_rank=2, host="b", facts={**ours.facts, fact: "other"})
    assert disagreement(ours, theirs) == (
        f"Node 2 (b) differs from node 0: {fact} is other there and {ours.facts[fact]} on node 0. Start them alike."
    )


@pytest.mark.parametrize(("host", "expected"), [("0.0.0.0", "127.0.0.1"), ("[::]", "127.0.0.1"), ("a.b", "a.b")])
def test_a_shard_on_every_interface_publishes_the_one_that_reaches_node_0(host, expected):
    assert published_host(settings(1).topology, host) == expected
