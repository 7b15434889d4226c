"""The checks of devices and of the links between them: pure functions of what the ranks and probes saw."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from shoal_shard.config.sizes import show_bytes
from shoal_shard.preflight.findings import Finding

_AMPERE, _HOPPER = (8, 0), (9, 0)


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    torch_architectures: tuple[str, ...]  # such as sm_90 and compute_120


@dataclass(frozen=True)
class AllReduce:
    ranks: int
    size_bytes: int
    duration_s: float
    wrong_elements: int
    transports: tuple[str, ...]


def check_card(card: Card, dtype: str, *, plain_kernels: bool, dependent_launch: bool) -> Finding:
    fact = f"{card.name} has compute capability {card.capability[0]}.{card.capability[1]}"
    if card.torch_architectures and not any(_runs(name, card.capability) for name in card.torch_architectures):
        fact += f", and this torch has kernels only for {', '.join(card.torch_architectures)}."
        return Finding("GPU", "error", fact, "Install a build of torch for this card, from pytorch.org.")
    lacking = {}
    if card.capability < _AMPERE and dtype == "bfloat16":
        lacking["bfloat16"] = "--dtype float16"
    if card.capability < _AMPERE and not plain_kernels:
        lacking["the Triton kernels"] = "--plain-kernels"
    needs, remedies = [], []
    if lacking:
        needs.append(f"and 8.0 is needed for {' and '.join(lacking)}")
        remedies.append(f"Use {' '.join(lacking.values())}.")
    if card.capability < _HOPPER and dependent_launch:
        needs.append("and 9.0 (Hopper) is needed for dependent launch")
        remedies.append("Leave out --enable-dependent-launch.")
    if needs:
        return Finding("GPU", "error", f"{', '.join([fact, *needs])}.", " ".join(remedies))
    return Finding("GPU", "ok", f"{fact}.")


def _runs(architecture: str, capability: tuple[int, int]) -> bool:
    """Machine code runs on later cards of its own major version, and PTX on any later card."""
    built = divmod(int(re.sub(r"\D", "", architecture)), 10)
    return built <= capability and (architecture.startswith("compute") or built[0] == capability[0])


def check_peer_copies(copied: int, failures: Sequence[str], *, fall_back: bool) -> Finding:
    if not failures:
        fact = f"{copied} direct copies arrived intact." if copied else "The GPUs offer none, so NCCL uses the host."
        return Finding("Peer access", "ok", fact)
    fact = f"The driver offers direct copies between GPUs, but they fail: {'; '.join(failures)}."
    cure = "The usual cause is PCIe ACS or the IOMMU, which the BIOS can turn off."
    if fall_back:
        return Finding("Peer access", "warning", f"{fact} NCCL will go through the host, which is slower.", cure)
    return Finding("Peer access", "error", fact, f"--enable-p2p-check makes NCCL go through the host instead. {cure}")


def nccl_transports(nccl_log: str) -> tuple[str, ...]:
    """From lines such as `Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0`."""
    return tuple(sorted(set(re.findall(r" via (NET/[A-Za-z][\w ]*?(?=/|$)|P2P|SHM|COLLNET)", nccl_log, re.MULTILINE))))


def check_all_reduce(result: AllReduce, *, nodes: int, infiniband: Sequence[str]) -> Finding:
    """`infiniband` names this host's active adapters."""
    route = " and ".join(result.transports) or "a transport that NCCL did not log here"
    fact = f"{show_bytes(result.size_bytes)} over {result.ranks} ranks took {result.duration_s * 1e3:.1f} ms by {route}"
    if result.wrong_elements:
        remedy = "A link corrupts data. Try --disable-p2p, then NCCL_IB_DISABLE=1, and look for Xid errors in dmesg."
        return Finding("All-reduce", "error", f"{fact}, and {result.wrong_elements:,} sums were wrong.", remedy)
    if nodes > 1 and infiniband and "NET/Socket" in result.transports:
        return Finding(
            "All-reduce",
            "warning",
            f"{fact}: NCCL fell back to sockets although this node has InfiniBand ({', '.join(infiniband)}).",
            "Install libibverbs, give a container /dev/infiniband and --ulimit memlock=-1, and check NCCL_IB_DISABLE "
            "and NCCL_IB_HCA.",
        )
    return Finding("All-reduce", "ok", f"{fact}, and the sum was right.")
