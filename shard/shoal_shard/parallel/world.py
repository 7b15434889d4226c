"""Joins the ranks of a launch into process groups."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal.v1.launch_pb2 import RankLaunch
from shoal_shard.config.settings import Topology
from shoal_shard.config.traits import TRAITS
from shoal_shard.errors import LaunchError
from shoal_shard.parallel.group import Group, Layout

WAITS_FOR_PEERS = True  # A rank whose stack is in this module is not the one to blame for a hang.

# The supervisors keep the deadlines, because they can tell which rank is late. A rank that timed out could not.
_BACKSTOP = timedelta(hours=24)


@dataclass(frozen=True)
class World:
    rank: int
    device: torch.device
    layout: Layout
    hosts: Group  # every rank of the launch, for tensors on the CPU
    shard_hosts: Group  # this shard's ranks, for tensors on the CPU

    def exchange(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers, by rank. No rank returns before all have called."""
        everyone = self.hosts.all_gather(torch.tensor([numbers], dtype=torch.int64))
        return [[int(number) for number in row] for row in everyone.tolist()]

    def on_any_rank(self, holds: bool) -> bool:
        return [1] in self.exchange([int(holds)])

    def exchange_text(self, text: str) -> list[str]:
        """Every rank's text, by rank."""
        own = text.encode()
        lengths = [length for (length,) in self.exchange([len(own)])]
        if not any(lengths):
            return [""] * len(lengths)
        everyone = self.exchange(list(own.ljust(max(lengths))))
        return [bytes(codes[:length]).decode() for codes, length in zip(everyone, lengths, strict=True)]


def choose_device(topology: Topology, rank: int, replica: int) -> torch.device:
    local, on_node, needed = topology.local_ranks, topology.ranks_on_node, topology.gpus_on_node
    if topology.device == "cpu" or (topology.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if needed > torch.cuda.device_count():
        raise LaunchError(
            f"This node has {on_node} ranks, which need {needed} GPUs, but torch sees {torch.cuda.device_count()}. "
            "Check CUDA_VISIBLE_DEVICES and `shoal doctor`, lower --tp, or use --device cpu."
        )
    device = torch.device("cuda", (replica * len(local) + local.index(rank)) // topology.ranks_per_gpu)
    torch.cuda.set_device(device)
    return device


def join_world(topology: Topology, rank: int, device: torch.device, launch: RankLaunch) -> World:
    if topology.ranks == 1:
        return World(rank, device, Layout(), Group(), Group())
    # Left to themselves, gloo and NCCL listen on whatever the host name resolves to.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", launch.interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={launch.interface}")
    # Otherwise NCCL takes each algorithm's buffers when it is first used, which is after free memory has been read.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    if topology.ranks_per_gpu > 1:
        # NCCL refuses two ranks on one card unless it takes them for different hosts.
        os.environ |= {"NCCL_HOSTID": f"{socket.gethostname()}-rank-{rank}", "NCCL_IB_DISABLE": "1"}
    store = dist.TCPStore(  # type: ignore[attr-defined, unused-ignore]
        launch.welcome.store_host,
        launch.welcome.store_port,
        topology.ranks,
        is_master=rank == 0,
        timeout=_BACKSTOP,
        master_listen_fd=launch.store_fd if rank == 0 else None,  # A socket of its own would bind every interface.
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=topology.ranks, timeout=_BACKSTOP)
    libraries = "gloo", TRAITS[device.type].collectives
    hosts, pod = (_split(rank, topology.ranks, topology.ranks, each) for each in libraries)
    shard_hosts, shard = hosts, pod
    if topology.pod_shards > 1:
        shard_hosts, shard = (_split(rank, topology.ranks, topology.shard_ranks, each) for each in libraries)
    # NCCL sets up its buffers at the first collective, which must come before free memory is read.
    for group in (pod, shard):
        group.all_reduce(torch.zeros(1, device=device))
    return World(rank, device, Layout(shard, pod), hosts, shard_hosts)


def _split(rank: int, ranks: int, size: int, library: str) -> Group:
    """Divides the ranks into runs of `size`, and returns this rank's."""
    if size == 1:
        return Group()
    own, _ = dist.new_subgroups_by_enumeration(
        [list(range(first, first + size)) for first in range(0, ranks, size)], timeout=_BACKSTOP, backend=library
    )
    return Group(rank % size, size, own.group_name)
