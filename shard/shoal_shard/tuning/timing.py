"""When a change counts as faster, and how long tuning may take."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

LEAST_GAIN = 0.03  # less may be noise


@dataclass(frozen=True)
class Timing:
    name: str
    before_s: float
    after_s: float

    @property
    def faster(self) -> bool:
        return self.after_s < self.before_s * (1 - LEAST_GAIN)

    def __str__(self) -> str:
        return f"{self.name}: {self.before_s * 1e6:,.1f} -> {self.after_s * 1e6:,.1f} us"


def is_worth_keeping(timings: Sequence[Timing]) -> bool:
    """An option is on for every step, so it must speed up some and slow down none."""
    slower = any(each.after_s > each.before_s * (1 + LEAST_GAIN) for each in timings)
    return any(each.faster for each in timings) and not slower


@dataclass(frozen=True)
class Deadline:
    at: float  # by `time.monotonic`
    unfinished: list[str] = field(default_factory=list)

    def cuts(self, part: str) -> bool:
        """Whether the time is up, in which case it notes the part."""
        if (late := time.monotonic() > self.at) and part not in self.unfinished:
            self.unfinished.append(part)
        return late

    def halfway(self) -> "Deadline":
        return Deadline((time.monotonic() + self.at) / 2, self.unfinished)
