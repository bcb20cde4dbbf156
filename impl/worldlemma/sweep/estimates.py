"""Interquartile means and their bootstrap intervals.

They follow Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical
Precipice": the unit that is resampled is the run, never the episode.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

FEWEST_SEEDS = 3
"""Two seeds would give their own range as an interval, which is right half the time."""
_RESAMPLES = 4000


def estimate(samples: ArrayLike, *, trim: float = 0.25) -> dict[str, Any]:
    """The trimmed mean over the first axis, with a 95% percentile bootstrap interval.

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
    draws = np.random.default_rng(0).integers(len(values), size=(len(values), _RESAMPLES))
    resampled = stats.trim_mean(values[draws], trim, axis=0)
    return {"value": value, "interval": np.quantile(resampled, [0.025, 0.975], axis=0).tolist()}
