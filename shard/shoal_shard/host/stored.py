"""What the files that one start leaves for later ones have in common."""

import hashlib
import os
import uuid
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType


def cache_folder() -> Path:
    """Holds everything that is compiled or measured once and kept between starts."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")) / "shoal"  # noqa: PTH111 (no home)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


@cache
def source_digest(package: ModuleType) -> str:
    """Unlike the version, it follows an edit of a checkout."""
    (folder,) = map(Path, package.__path__)
    sources = sorted(path for pattern in ("*.py", "*.[ch]") for path in folder.rglob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def package_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def write_whole(path: Path, text: str) -> None:
    """A reader finds the old file or the new one, even if ranks write at once or the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    try:
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
