"""What a check found."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from shoal_shard.errors import LaunchError

log = logging.getLogger(__name__)

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    fact: str
    remedy: str = ""

    def __post_init__(self) -> None:
        if self.level != "ok" and not self.remedy:
            raise ValueError(f"the {self.level} about {self.check} has no remedy")

    def __str__(self) -> str:
        return f"{self.check}: {self.fact} {self.remedy}".rstrip()


def enforce(findings: Iterable[Finding], *, show_all: bool = False) -> None:
    """Logs the warnings, and stops the launch with all of the errors."""
    errors = []
    for finding in findings:
        if finding.level == "warning":
            log.warning("%s", finding)
        elif finding.level == "error":
            errors.append(f"  {finding}")
        elif show_all:
            log.info("%s", finding)
    if errors:
        raise LaunchError("\n".join(["The start-up checks failed:", *errors]))
