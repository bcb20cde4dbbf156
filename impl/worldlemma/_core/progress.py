"""How long computations report their progress."""

import sys
import time
from collections.abc import Callable
from datetime import timedelta

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 1.0, 15.0

Progress = Callable[[str, float, float], None]
"""Called with what is being done, the work finished so far, and the work in all."""


def silent(label: str, done: float, total: float) -> None:
    """Report nothing."""


class ProgressLines:
    """Spaced lines on stderr. The time remaining assumes the mean pace since the count began."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None
        self._next_line = self._done = 0.0

    def __call__(self, label: str, done: float, total: float) -> None:
        now = time.monotonic()
        if self._first is None or done < self._done:
            self._first, self._next_line = (now, done), now + _SECONDS_TO_FIRST_LINE
        self._done = done
        started, done_before = self._first
        if now >= self._next_line and done > done_before:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            left = timedelta(seconds=round((now - started) * (total - done) / (done - done_before)))
            print(f"{label}: {done / total:.0%}, {left} remaining", file=sys.stderr, flush=True)
