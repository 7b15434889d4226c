"""NCCL's log, the only place where it tells which transport it chose and why a call failed.

A rank that hangs or crashes cannot read its own, so the file belongs to the process that starts the rank.
"""

import os
import tempfile
from collections import deque
from pathlib import Path

_INHERITED = "/proc/self/fd/"
_WARNING = "NCCL WARN "
_KEPT_WARNINGS = 5


class NcclLog:
    """Give a child `fd` and `variables`. A log that the user has asked for is left alone, and this one stays empty."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        self.fd = self._file.fileno()
        self.latest_warnings: deque[str] = deque(maxlen=_KEPT_WARNINGS)
        taken = "NCCL_DEBUG_FILE" in os.environ or os.environ.get("NCCL_DEBUG", "VERSION").upper() != "VERSION"
        ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": f"{_INHERITED}{self.fd}"}
        self.variables = {} if taken else ours

    def new_warnings(self) -> list[str]:
        """Those since the last call, less repeats of the latest."""
        warnings = []
        for line in self._file:
            if not line.endswith(b"\n"):  # NCCL is still writing it.
                self._file.seek(-len(line), os.SEEK_CUR)
                break
            _, found, warning = line.decode(errors="replace").rstrip().partition(_WARNING)
            if found and warning not in self.latest_warnings:
                self.latest_warnings.append(warning)
                warnings.append(warning)
        return warnings

    def close(self) -> None:
        self._file.close()


def read_own_log() -> str:
    """In the child."""
    name = os.environ.get("NCCL_DEBUG_FILE", "")
    return Path(name).read_text(errors="replace") if name.startswith(_INHERITED) else ""
