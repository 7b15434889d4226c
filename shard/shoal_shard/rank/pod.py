"""A leader's side of the exchange in which a pod agrees on each step's counts."""

import os
import queue
from collections.abc import Callable, Sequence

import grpc

from shoal.security import bearer
from shoal.transport import CHANNEL_OPTIONS
from shoal.v1.common_pb2 import StepMetadata
from shoal.v1.pod_pb2_grpc import PodServiceStub
from shoal_shard.host.link import SECRET_VARIABLE

WAITS_FOR_PEERS = True  # A rank whose stack is in this module is not the one to blame for a hang.


# Takes this shard's metadata and returns every shard's. The supervisors keep the deadline.
Exchange = Callable[[StepMetadata], Sequence[StepMetadata]]


def alone(own: StepMetadata) -> Sequence[StepMetadata]:
    return (own,)


class PodExchange:
    def __init__(self, address: str) -> None:
        self._channel = grpc.insecure_channel(address, options=CHANNEL_OPTIONS)
        self._outgoing: queue.SimpleQueue[StepMetadata] = queue.SimpleQueue()
        self._answers = PodServiceStub(self._channel).Exchange(
            iter(self._outgoing.get, None),
            wait_for_ready=True,
            metadata=bearer(os.environ.get(SECRET_VARIABLE) or None),
        )

    def __call__(self, own: StepMetadata) -> Sequence[StepMetadata]:
        """gRPC's threads find the GIL free, because the step loop is the one that waits here."""
        self._outgoing.put(own)
        return next(self._answers).shards
