"""NCCL, with gloo doing the work."""

import os
import zlib

import torch
import torch.distributed as dist

from tests.support.card.device import Cards
from tests.support.card.faults import CardFault, call_site

WAIT = torch.ops._c10d_functional.wait_tensor.default
_new_subgroups = dist.new_subgroups_by_enumeration
_groups = set()  # the names of those that were asked of NCCL


def new_subgroups_by_enumeration(*arguments, backend=None, **options):
    own, every = _new_subgroups(*arguments, backend="gloo" if backend == "nccl" else backend, **options)
    if backend == "nccl":
        _groups.add(own.group_name)
        place = torch.tensor([zlib.crc32(os.environ.get("NCCL_HOSTID", "").encode()), Cards.active.device().card])
        places = [torch.empty_like(place) for _ in range(own.size())]
        dist.all_gather(places, place, own)
        if len({tuple(each.tolist()) for each in places}) < own.size():
            raise CardFault("NCCL error: Duplicate GPU detected")
    return own, every


def check_group(name, device):
    """Gloo would take a card's tensors too, but through the host, so no graph could hold it."""
    if isinstance(name, str) and (name in _groups) != bool(device):
        raise CardFault(f"a collective has a tensor that its group's back end does not serve, at {call_site()}")
    if device and device is not Cards.active.device():
        raise CardFault(f"a collective has a tensor on {device.name}, which is not the current device")


def at_once(collective):
    return lambda *arguments: WAIT(collective(*arguments))
