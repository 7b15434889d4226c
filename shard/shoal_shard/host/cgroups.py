"""Where the limits of this process's container are written, under cgroups v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """That of this process's cgroup and of each above it, since all their limits apply. Some may not exist."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = PurePosixPath(path.lstrip("/"))
        # A container may see its own cgroup at the top of the mount, whatever its path is called.
        yield from (mount / group for group in (own, *own.parents))
