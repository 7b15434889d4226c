"""How much of the host's memory this process may still take."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# For each version of cgroups: the limit, the usage, and the prefix of the page cache's entries in memory.stat.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = ("memory.max", "memory.current", "")


def host_free_bytes(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def _cgroup_room(root: Path) -> Iterator[int]:
    """What is left under the limit of this process's cgroup, and under that of each above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = PurePosixPath(path.lstrip("/"))
        # A container may see its own cgroup at the top of the mount, whatever its path is called.
        for group in (own, *own.parents):
            if (room := _room(mount / group, *(_V1 if controllers else _V2))) is not None:
                yield room


def _room(folder: Path, limit_file: str, usage_file: str, prefix: str) -> int | None:
    try:
        limit_bytes, used_bytes = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # There is no such group, or its limit is "max".
        return None
    # Cached files, such as a checkpoint that was just read, give way when memory is needed.
    cached_bytes = sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return max(limit_bytes - max(used_bytes - cached_bytes, 0), 0)
