import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest

from shoal.v1.common_pb2 import StepMetadata
from shoal.v1.pod_pb2_grpc import PodServiceStub
from shoal_shard.server.pod import PodHub
from shoal_shard.server.watchdog import OpenExchange


@asynccontextmanager
async def pod(shards):
    wakes = []
    hub = PodHub("127.0.0.1", shards, wakes.append)
    await hub.start()
    try:
        async with asyncio.timeout(60), grpc.aio.insecure_channel(hub.address) as channel:
            yield hub, [PodServiceStub(channel).Exchange() for _ in range(shards)], wakes
    finally:
        await hub.stop()


def test_every_leader_gets_every_count_and_only_a_pod_that_had_no_work_is_woken():
    async def scenario():
        async with pod(3) as (hub, leaders, wakes):
            for step_id, work in enumerate([{"decodes": 2}, {"chunks": 1}, {}, {}, {"decodes": 1}, {}]):
                sent = [StepMetadata(step_id=step_id, shard=shard, **work if shard == 1 else {}) for shard in range(3)]
                await leaders[2].write(sent[2])
                while hub.open is None:
                    await asyncio.sleep(0.001)
                assert hub.open == OpenExchange(step_id, (0, 1))
                assert wakes == [each for each in (0, 3, 4) if each <= step_id]
                for shard in 1, 0:
                    await leaders[shard].write(sent[shard])
                assert [list((await leader.read()).shards) for leader in leaders] == [sent] * 3
                assert hub.open is None

    asyncio.run(scenario())


@pytest.mark.parametrize("wrong", [{"step_id": 1}, {"shard": 2}, {"shard": -1}])
def test_metadata_for_another_step_or_shard_is_refused(wrong):
    async def scenario():
        async with pod(2) as (hub, leaders, _):
            await leaders[0].write(StepMetadata(**wrong))
            assert await leaders[0].code() == grpc.StatusCode.FAILED_PRECONDITION
            assert hub.open is None

    asyncio.run(scenario())
