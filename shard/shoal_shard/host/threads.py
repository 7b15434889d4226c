"""A rank's OpenMP threads. PyTorch's default counts the machine's cores, whatever the container's quota."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from shoal_shard.host.cgroups import cgroup_folders

log = logging.getLogger(__name__)

_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")  # of cgroups v2, and of v1
# OpenMP's threads spin 300,000 times by default before they sleep. That spends a quota, and keeps from the router and
# the supervisor the cores that are free between two steps. This many turns bridge the Python between two kernels.
_SPINS = "3000"
_BINDINGS = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_GPU_DRIVERS = "dev/nvidiactl", "dev/dxg"  # The second is WSL's.


def openmp_variables(ranks_on_node: int, root: Path = Path("/"), device: str = "auto") -> dict[str, str]:
    """For a rank's environment, where they also size NumPy's pool. The user's own win."""
    cores = _physical_cores(root)
    if threads := os.environ.get("OMP_NUM_THREADS"):
        reason = "OMP_NUM_THREADS says so"
    else:
        quota = _quota(root)
        # Rounded down, because every thread waits for one that is throttled or has no core.
        threads = str(max(int(min(len(cores), quota) / ranks_on_node), 1))
        reason = f"a CPU quota of {quota:g}" if quota < len(cores) else f"{len(cores)} usable physical core(s)"
        reason += f", shared by {ranks_on_node} ranks" if ranks_on_node > 1 else ""
    log.info("CPU threads for each rank: %s (%s).", threads, reason)
    variables = {"OMP_NUM_THREADS": threads}
    if not os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}:
        variables["GOMP_SPINCOUNT"] = _SPINS
    # A GPU's rank has no work for them, and its main thread should find a free core wherever there is one.
    on_cpu = device == "cpu" or (device == "auto" and not any((root / name).exists() for name in _GPU_DRIVERS))
    may_bind = on_cpu and hasattr(os, "sched_getaffinity") and not os.environ.keys() & _BINDINGS
    if may_bind and threads.isdecimal() and 1 < int(threads) <= len(cores):
        variables |= {"OMP_PROC_BIND": "close", "OMP_PLACES": _places(cores, int(threads))}
    return variables


@contextmanager
def unbound() -> Iterator[None]:
    """A rank's main thread leaves its place meanwhile, since the threads that it starts would be kept to that too."""
    if "OMP_PLACES" not in os.environ or not hasattr(os, "sched_getaffinity"):
        yield
        return
    place = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    yield
    os.sched_setaffinity(0, place)


def _places(cores: list[list[int]], threads: int) -> str:
    """Each thread gets its own share of the cores. Otherwise Linux wakes two on one core while another process runs,
    and each then spins at every barrier for the one that it keeps from running."""
    shares = (cores[len(cores) * each // threads : len(cores) * (each + 1) // threads] for each in range(threads))
    return ",".join(f"{{{','.join(str(cpu) for core in share for cpu in core)}}}" for share in shares)


def _physical_cores(root: Path) -> list[list[int]]:
    """Each one's CPUs, under this process's affinity. Hyperthreads share their core's vector units."""
    try:
        cpus = sorted(os.sched_getaffinity(0))
    except AttributeError:  # macOS has no affinity.
        return [[cpu] for cpu in range(psutil.cpu_count(logical=False) or 1)]
    cores = defaultdict(list)
    try:
        for cpu in cpus:
            cores[(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()].append(cpu)
    except OSError:  # Some sandboxes hide the topology.
        return [[cpu] for cpu in cpus]
    return [*cores.values()]


def _quota(root: Path) -> float:
    """In cores: the tightest of this process's cgroups."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # It is of the other version, or its quota is "max".
                quota_us, period_us = (int(word) for name in names for word in (folder / name).read_text().split())
                quotas.append(quota_us / period_us)
    return min((quota for quota in quotas if quota > 0), default=math.inf)
