"""How many OpenMP threads a rank gets. PyTorch's default counts the machine's cores, whatever the container's quota."""

import logging
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from shoal_shard.host.cgroups import cgroup_folders

log = logging.getLogger(__name__)

_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")  # of cgroups v2, and of v1
# OpenMP's threads spin 300,000 times by default before they sleep. That spends a quota, and keeps from the router and
# the supervisor the cores that are free between two steps. This many turns bridge the Python between two kernels.
_SPINS = "3000"


def openmp_variables(ranks_on_node: int, root: Path = Path("/")) -> dict[str, str]:
    """For a rank's environment, where they also size NumPy's pool. The user's own win."""
    if threads := os.environ.get("OMP_NUM_THREADS"):
        reason = "OMP_NUM_THREADS says so"
    else:
        cores, quota = _physical_cores(root), _quota(root)
        # Rounded down, because every thread waits for one that is throttled or has no core.
        threads = str(max(int(min(cores, quota) / ranks_on_node), 1))
        reason = f"a CPU quota of {quota:g}" if quota < cores else f"{cores} usable physical core(s)"
        reason += f", shared by {ranks_on_node} ranks" if ranks_on_node > 1 else ""
    log.info("CPU threads for each rank: %s (%s).", threads, reason)
    spins = {} if os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} else {"GOMP_SPINCOUNT": _SPINS}
    return {"OMP_NUM_THREADS": threads} | spins


def _physical_cores(root: Path) -> int:
    """Under this process's CPU affinity. A core's hyperthreads share its vector units, so they count as one."""
    try:
        cpus = [root / f"sys/devices/system/cpu/cpu{number}" for number in os.sched_getaffinity(0)]
    except AttributeError:  # macOS has no affinity.
        return psutil.cpu_count(logical=False) or 1
    try:
        return len({(cpu / "topology/thread_siblings_list").read_text() for cpu in cpus})
    except OSError:  # Some sandboxes hide the topology.
        return len(cpus)


def _quota(root: Path) -> float:
    """In cores: the tightest of this process's cgroups."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        for names in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # It is of the other version, or its quota is "max".
                quota_us, period_us = (int(word) for name in names for word in (folder / name).read_text().split())
                quotas.append(quota_us / period_us)
    return min((quota for quota in quotas if quota > 0), default=math.inf)
