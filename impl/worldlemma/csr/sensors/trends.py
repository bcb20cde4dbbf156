"""Kalman filters that know nothing of the system: a level that wanders, and a slope that does.

    d level = slope dt + √q_level dW        d slope = √q_slope dW'        reading = level + N(0, 1)

They need no training and have no preferred place, so they work on states that no model has seen.
Values are in standard deviations of the noise, and time in typical steps. Everything broadcasts.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from worldlemma.csr.arrays import Values, at_least, library
from worldlemma.csr.checks import Array

_DAMPING = 0.03
"""A slope fades at this share of its filter's bandwidth, so that no gap is bridged for ever."""
_JUMP = 16.0
"""A squared error of this many variances is a jump, and the level starts afresh."""


class Trend(NamedTuple):
    """Means and covariances."""

    level: Values
    slope: Values
    level_variance: Values
    covariance: Values
    slope_variance: Values

    def after(self, gap: Values, q_level: Values, q_slope: Values) -> Trend:
        """The prediction `gap` steps ahead."""
        kept = 1 / (1 + _DAMPING * q_slope**0.25 * gap)
        reach, wander = gap * kept, q_slope * gap
        shared = self.covariance + reach * self.slope_variance
        added = gap * (q_level + wander * gap / 3)
        return Trend(
            self.level + reach * self.slope,
            kept * self.slope,
            self.level_variance + reach * (self.covariance + shared) + added,
            kept * shared + wander * gap / 2,
            kept * kept * self.slope_variance + wander,
        )

    def given(self, reading: Values, present: Values) -> Trend:
        """The posterior where the reading is `present`, and elsewhere this prediction."""
        xp, error = library(reading), reading - self.level
        precision = present / xp.maximum(self.level_variance + 1, error * error / _JUMP)
        gain = self.covariance * precision
        return Trend(
            xp.where(present, reading - precision * error, self.level),
            self.slope + gain * error,
            xp.where(present, 1 - precision, self.level_variance),
            xp.where(present, gain, self.covariance),
            at_least(self.slope_variance - gain * self.covariance, 0),
        )


class TrendFit(NamedTuple):
    """The best filter of each channel. Every field has shape (D,)."""

    noise_std: Array
    noise_share: Array
    """Of the prediction error's variance."""
    log_likelihood: Array


def fit_trends(readings: Array, gaps: Array, roughness: Array) -> TrendFit:
    """Maximum likelihood over a grid of filters, for readings (N, T, D) that are NaN if missing.

    `gaps` (N, T) holds the time before each step. `roughness` (D,) is about the noise or above.
    """
    grid = np.meshgrid([0, *np.logspace(-3, 3, 7)], [0, *np.logspace(-8, 4, 13)])
    q_level, q_slope = (each.ravel() for each in grid)
    zeros = np.zeros((len(readings), readings.shape[-1], len(q_level)))
    trend = Trend(zeros, zeros, zeros + 1e12, zeros, zeros + 1e6 * (q_slope > 0))
    squares, logs, shares, counts = np.zeros((4, *zeros.shape[1:]))
    present = ~np.isnan(readings)[..., None]
    scored = present & (present.cumsum(1) > 2)  # two readings fix the level and the slope
    # Shrunk, so that no error counts as a jump: the likelihood must be that of a linear filter.
    unit = 1e3 * roughness
    values = np.nan_to_num(readings / unit)[..., None]
    for t in range(readings.shape[1]):
        trend = trend.after(gaps[:, t, None, None], q_level, q_slope)
        total, counted = trend.level_variance + 1, scored[:, t]
        squares += (counted * (values[:, t] - trend.level) ** 2 / total).sum(0)
        logs += (counted * np.log(total)).sum(0)
        shares += (counted / total).sum(0)
        counts += counted.sum(0)
        trend = trend.given(values[:, t], present[:, t])
    counts = np.maximum(counts, 1)
    variances = np.maximum(squares / counts, 1e-30)
    likelihoods = -(counts * np.log(variances) + logs) / 2
    best = np.arange(len(unit)), likelihoods.argmax(1)
    return TrendFit(np.sqrt(variances[best]) * unit, (shares / counts)[best], likelihoods[best])
