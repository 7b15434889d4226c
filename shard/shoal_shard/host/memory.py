"""How much of the host's memory this process may still take."""

from pathlib import Path

import psutil

from shoal_shard.host.cgroups import cgroup_folders

# For each version of cgroups: the limit, the usage, and the prefix of the page cache's entries in memory.stat.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = ("memory.max", "memory.current", "")


def host_free_bytes(root: Path = Path("/")) -> int:
    rooms = (_room(folder, *files) for folder in cgroup_folders("memory", root) for files in (_V1, _V2))
    return min([psutil.virtual_memory().available, *(room for room in rooms if room is not None)])


def _room(folder: Path, limit_file: str, usage_file: str, prefix: str) -> int | None:
    try:
        limit_bytes, used_bytes = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
        stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # There is no such group in this version, or its limit is "max".
        return None
    # Cached files, such as a checkpoint that was just read, give way when memory is needed.
    cached_bytes = sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return max(limit_bytes - max(used_bytes - cached_bytes, 0), 0)
