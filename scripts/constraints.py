"""Rewrites constraints.txt with the versions installed here of everything that pyproject.toml needs.

A package that is not installed, such as FlashInfer on a machine with no GPU, keeps the pin that it has.
"""

import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[1]
HEADER = "# The versions that `make run` and `make test` install. `make constraints` rewrites this file.\n"


def declared() -> list[Requirement]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    return [need for group in groups for need in map(Requirement, group) if need.name != project["name"]]


def needed(roots: list[Requirement], installed: dict[str, metadata.Distribution]) -> set[str]:
    """The installed packages that `roots` require, directly or not."""
    seen: set[Requirement] = set()
    pending = list(roots)
    while pending:
        need = pending.pop()
        package = installed.get(canonicalize_name(need.name))
        if need in seen or package is None:
            continue
        seen.add(need)
        for child in map(Requirement, package.requires or ()):
            if not child.marker or any(child.marker.evaluate({"extra": extra}) for extra in ("", *need.extras)):
                pending.append(child)
    return {canonicalize_name(need.name) for need in seen}


def main() -> None:
    path = ROOT / "constraints.txt"
    lines = [line for line in path.read_text().splitlines() if line and not line.startswith("#")]
    old = dict(line.split("==") for line in lines)
    installed: dict[str, metadata.Distribution] = {
        canonicalize_name(package.name): package for package in metadata.distributions()
    }
    pins = {name: version for name, version in old.items() if name not in installed}
    for name in needed(declared(), installed):
        # Without its local part ("+cpu"), one pin fits every build of a release.
        pins[name] = Version(installed[name].version).public
    path.write_text(HEADER + "".join(f"{name}=={version}\n" for name, version in sorted(pins.items())))
    print(f"Wrote {len(pins)} pins to {path}.")
    if unpinned := sorted({canonicalize_name(need.name) for need in declared()} - pins.keys()):
        sys.exit(f"Neither installed nor pinned: {', '.join(unpinned)}. Install them and run this again.")


if __name__ == "__main__":
    main()
