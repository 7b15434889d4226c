"""Whether, and how soon, a launch that has failed is started again. Pure logic."""

FIRST_DELAY_S = 1.0
LONGEST_DELAY_S = 30.0
STEADY_AFTER_S = 60.0


class Restarts:
    def __init__(self, attempts: int) -> None:
        """`attempts` bounds the restarts in a row that fail before they serve."""
        self._attempts = self._attempts_left = attempts
        self._delay_s = FIRST_DELAY_S

    def delay_s(self, served_s: float | None) -> float | None:
        """The wait after a launch that served this long, or never did. None to give up."""
        if served_s is not None:
            self._attempts_left = self._attempts
            if served_s >= STEADY_AFTER_S:
                self._delay_s = FIRST_DELAY_S
        if not self._attempts_left:
            return None
        self._attempts_left -= 1
        delay_s, self._delay_s = self._delay_s, min(2 * self._delay_s, LONGEST_DELAY_S)
        return delay_s
