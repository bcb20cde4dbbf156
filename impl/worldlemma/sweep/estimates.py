"""Interquartile means and their intervals.

The mean follows Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice": the unit is the run, never the episode. Their bootstrap pools many tasks. On one task
with three seeds, its 95% interval holds the truth three times in four, so ours is a t interval.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

FEWEST_SEEDS = 3
"""Two seeds would give an interval 13 times as wide as their gap, which says nothing."""


def estimate(samples: ArrayLike, *, trim: float = 0.25) -> dict[str, Any]:
    """The trimmed mean over the first axis, with its 95% t interval (Tukey and McLaughlin's).

    With h samples kept, and w the samples clipped to the range of those, the half-width is

        t_{h-1}(0.975) sqrt(Σ (w - mean w)² / (h (h - 1))).

    The default drops the lowest and the highest quarter of the samples, rounded down. The
    interval is None, with the reason, when there are too few samples.

    Example:
        >>> estimate([1.0, 2.0, 3.0, 4.0, 1000.0])["value"]
        3.0
    """
    values = np.asarray(samples, dtype=np.float64)
    value = stats.trim_mean(values, trim, axis=0).tolist()
    if len(values) < FEWEST_SEEDS:
        return {"value": value, "interval": None, "reason": f"needs {FEWEST_SEEDS} seeds"}
    cut, ordered = int(trim * len(values)), np.sort(values, axis=0)
    kept, clipped = len(values) - 2 * cut, values.clip(ordered[cut], ordered[-1 - cut])
    error = np.sqrt(len(values) * clipped.var(axis=0) / (kept * (kept - 1)))
    half = stats.t.ppf(0.975, kept - 1) * error
    return {"value": value, "interval": np.array([value - half, value + half]).tolist()}
