"""Which rows of a log describe the training that went on, when its steps do not only rise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class History:
    """What became of N rows."""

    stands: NDArray[np.bool_]
    """(N,): the rows of the last training, without those that a resume abandoned."""
    restart: int | None
    """The row at which the last training begins, if an earlier one precedes it."""
    resumed: bool
    """Whether that training went back to an earlier step, and on from there."""
    interleaved: bool
    """Whether two trainings seem to have written in turns, so that `stands` mixes them."""


def follow(steps: NDArray[np.int64], reached: int = 0) -> History:
    """Follow the steps of rows given in the order of writing.

    Steps that go back and climb again are a resume, which abandons the rows that it passes over,
    or a new training if they go back to the beginning. Rows from which nothing went on were only
    logged late. They undo nothing, and stand unless their step is 0, which loggers write for none.

    Args:
        reached: The step of the newest checkpoint. Last rows that end far short of it, after
            others that come near it, are not from the training that saved it.
    """
    firsts = np.flatnonzero(np.diff(steps, prepend=-1))
    levels: list[int] = steps[firsts].tolist()  # rows that share a step count as one
    climb: list[int] = []
    late: list[int] = []
    restart, resumed, far, at = None, False, 0, 0
    while at < len(levels):
        high, end = levels[climb[-1]] if climb else 0, at + 1
        if levels[at] >= high:
            climb.append(at)
            at = end
            continue
        while end < len(levels) and levels[end - 1] < levels[end] < high:
            end += 1
        span, rest = levels[end - 1] - levels[at], high - levels[end - 1]
        leaps_back = end < len(levels) and levels[end] >= high and rest > 4 * span
        if not span or leaps_back:
            if levels[at]:
                late += range(at, end)
            far += len(climb) > 10 and levels[at] < levels[climb[-10]]
        elif end < len(levels) or not 2 * levels[end - 1] < reached <= 2 * high:
            anew = levels[at] <= max(1.5 * span / (end - at - 1), levels[climb[0]])
            restart, resumed = (int(firsts[at]), False) if anew else (restart, True)
            while climb and (anew or levels[climb[-1]] >= levels[at]):
                climb.pop()
            late = [index for index in late if not anew and levels[index] < levels[at]]
            climb += range(at, end)
        at = end
    stands = np.zeros(len(levels), bool)
    stands[climb + late] = True
    rows = np.diff(firsts, append=len(steps))
    return History(stands.repeat(rows), restart, resumed, far >= max(5, len(levels) / 10))
