import asyncio

import grpc
import pytest

from shoal.security import ClusterSecurity
from shoal.v1.common_pb2 import StepMetadata
from shoal_shard.config.settings import EngineSettings
from shoal_shard.host.link import SECRET_VARIABLE
from shoal_shard.rank.pod import PodExchange
from shoal_shard.server.nodes import disagreement, introduce, launch_secret
from shoal_shard.server.pod import PodHub

CLUSTER = ClusterSecurity("token-for-shards")


def exchange(monkeypatch, shown):
    async def scenario():
        hub = PodHub("127.0.0.1", 1, lambda step_id: None, launch_secret(CLUSTER))
        await hub.start()
        try:
            return list(await asyncio.to_thread(PodExchange(hub.address), StepMetadata(decodes=3)))
        finally:
            await hub.stop()

    monkeypatch.setenv(SECRET_VARIABLE, shown)
    return asyncio.run(scenario())


def test_a_leader_with_the_secret_joins_the_exchange(monkeypatch):
    assert exchange(monkeypatch, launch_secret(CLUSTER)) == [StepMetadata(decodes=3)]


@pytest.mark.parametrize("shown", ["", CLUSTER.cluster_token, launch_secret(ClusterSecurity("another"))])
def test_one_without_it_is_refused(monkeypatch, shown):
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        exchange(monkeypatch, shown)


def test_nodes_compare_whether_they_have_a_token_and_never_the_token():
    without, having = (introduce(EngineSettings("m"), b"{}", [], each) for each in (ClusterSecurity(), CLUSTER))
    assert "--cluster-token is given there and not given on node 0" in disagreement(without, having)
    assert CLUSTER.cluster_token not in str(having)
