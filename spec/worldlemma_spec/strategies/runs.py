"""Training runs, and the windows of checkpoints that a calibration sees."""

from __future__ import annotations

from typing import NamedTuple

from hypothesis import strategies as st

from worldlemma_spec.outcome import Array
from worldlemma_spec.strategies.laws import lattice

__all__ = ["TrainingRun", "Window", "calibration_windows", "training_runs"]


class Window(NamedTuple):
    """Each checkpoint's gap, in [0, 1], and right-hand side, in [0, 3]."""

    gaps: Array
    rhs: Array


@st.composite
def calibration_windows(
    draw: st.DrawFn, *, min_size: int = 3, max_size: int = 12, zero_rhs: bool = False
) -> Window:
    """Windows with ties and zero gaps. With `zero_rhs`, a right-hand side is often zero too."""
    size = draw(st.integers(min_size, max_size))
    gaps, rhs = draw(lattice((size,), 0, 8)) / 8, draw(lattice((size,), 1, 12)) / 4
    return Window(gaps, rhs * (draw(lattice((size,), 0, 3)) < 3) if zero_rhs else rhs)


class TrainingRun(NamedTuple):
    """The returns (N,) of N checkpoints, and their κ, TC and LEE as `channels` (3, N)."""

    returns: Array
    channels: Array


@st.composite
def training_runs(draw: st.DrawFn, *, min_size: int = 5, max_size: int = 10) -> TrainingRun:
    """Runs whose returns are not all equal, with channels of very different sizes."""
    size = draw(st.integers(min_size, max_size))
    returns = draw(lattice((size,), -20, 20))
    returns[-1] += returns.min() == returns.max()
    return TrainingRun(
        returns, draw(lattice((3, size), 1, 20)) * 10 ** draw(lattice((3, 1), -2, 3))
    )
