"""`shoal status`: the shards behind a router, or one shard asked directly."""

import json
from dataclasses import dataclass
from typing import Annotated

import grpc
from google.protobuf.json_format import MessageToDict

from shoal.client import DEFAULT_ADDRESS, Client, ShoalError
from shoal.transport import CHANNEL_OPTIONS
from shoal.v1.common_pb2 import SHARD_STATE_SERVING, SHARD_STATE_UNSPECIFIED, RankStatus, ShardState, ShardStatus
from shoal.v1.inference_pb2 import GetStatusResponse
from shoal.v1.shard_pb2 import GetShardStatusRequest
from shoal.v1.shard_pb2_grpc import ShardServiceStub
from shoal_cli.connection import ANSWER_TIMEOUT_S, Server, check_server, explain
from shoal_cli.terminal import print_table, printable, warn


@dataclass(frozen=True)
class Options:
    """Show the shards of a router, or a shard itself. Exits with 1 unless one of them is serving."""

    server: Server = DEFAULT_ADDRESS
    json: Annotated[bool, "Print JSON instead of tables"] = False

    def __post_init__(self) -> None:
        check_server(self.server)


def _fetch(server: str) -> GetStatusResponse:
    """A shard's answer comes back in the same form as a router's, without the router's own fields."""
    try:
        with Client(server) as client:
            return client.status(timeout_s=ANSWER_TIMEOUT_S)
    except ShoalError as error:
        if error.code != grpc.StatusCode.UNIMPLEMENTED:
            raise
    with grpc.insecure_channel(server, options=CHANNEL_OPTIONS) as channel:
        try:
            shard = ShardServiceStub(channel).GetStatus(GetShardStatusRequest(), timeout=ANSWER_TIMEOUT_S)
        except grpc.RpcError as failure:
            raise ShoalError(failure.code(), failure.details() or "") from None
    shard.address = server
    return GetStatusResponse(shards=[shard])


def _shard_row(shard: ShardStatus) -> list[str]:
    known = shard.state != SHARD_STATE_UNSPECIFIED
    state = ShardState.Name(shard.state).removeprefix("SHARD_STATE_") if known else "UNREACHABLE"
    load = shard.load
    if not load.total_pages:
        return [shard.address, state, "-", "-", "-", "-"]
    used_pages = load.total_pages - load.free_pages - load.cached_pages
    return [
        shard.address,
        state,
        f"{load.running_requests} running, {load.queued_requests} queued",
        f"{load.total_pages * load.page_size:,} tokens: {used_pages / load.total_pages:.0%} in use, "
        f"{load.cached_pages / load.total_pages:.0%} cached",
        f"{load.graph_steps:,} graph, {load.eager_steps:,} eager",
        f"{load.preemptions:,}",
    ]


def _rank_row(shard: ShardStatus, rank: RankStatus) -> list[str]:
    phases = ", ".join(f"{phase.name} {phase.duration_s:.1f} s" for phase in rank.phases)
    return [shard.address, str(rank.rank), rank.host, rank.device, str(rank.pid), phases]


def _show(server: str, status: GetStatusResponse) -> None:
    if status.version:
        print(printable(f"Router {server}, version {status.version}, open streams: {status.open_streams}\n"))
    print_table(["Shard", "State", "Requests", "KV pool", "Steps", "Preempted"], map(_shard_row, status.shards))
    if ranks := [_rank_row(shard, rank) for shard in status.shards for rank in shard.ranks]:
        print()
        print_table(["Shard", "Rank", "Host", "Device", "PID", "Phases"], ranks)
    for shard in status.shards:
        if shard.failure:
            print(printable(f"\n{shard.address}: {shard.failure}"))


def run(options: Options) -> int:
    try:
        status = _fetch(options.server)
    except ShoalError as error:
        warn(explain(options.server, error))
        return 1
    if options.json:
        fields = MessageToDict(status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(json.dumps(fields, indent=2))
    else:
        _show(options.server, status)
    return int(not any(shard.state == SHARD_STATE_SERVING for shard in status.shards))
