"""Does a measure predict the gap of checkpoints that it was not fitted on?

Two ways to hold checkpoints out, each scored by mean absolute error in units of the gap:

- later: a line is fitted on a run's window, and predicts its later checkpoints. This is the
  paper's split. It needs a line, because later gaps lie outside the window's range.
- other seeds: a monotone curve is fitted on all other runs, and predicts a whole run. Here the
  step is a strong baseline, since it gives the mean learning curve.

Runs are the units of inference: the checkpoints of one run are not independent.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.optimize import isotonic_regression

Array = NDArray[np.float64]

_MOST_EXACT_RUNS = 14


def later_error(measure: Array, gap: Array, in_window: NDArray[np.bool_]) -> float:
    """Error outside the window of the least-squares line within it. NaN if a value is missing.

    A measure that is constant on the window predicts the window's mean gap.
    """
    if not np.isfinite(measure).all():
        return np.nan
    x, y = measure[in_window], gap[in_window]
    slope = np.cov(x, y)[0, 1] / x.var(ddof=1) if np.ptp(x) > 0 else 0.0
    predicted = y.mean() + slope * (measure[~in_window] - x.mean())
    return float(np.abs(predicted - gap[~in_window]).mean())


def other_seed_errors(measures: Sequence[Array], gaps: Sequence[Array]) -> Array:
    """For each run, the error of the monotone curve that best fits all the other runs."""
    if not np.isfinite(np.concatenate(measures)).all():
        return np.full(len(gaps), np.nan)
    errors = []
    for held, (measure, gap) in enumerate(zip(measures, gaps, strict=True)):
        x, y = (np.concatenate([*runs[:held], *runs[held + 1 :]]) for runs in (measures, gaps))
        errors.append(np.abs(np.interp(measure, *_monotone_fit(x, y)) - gap).mean())
    return np.array(errors)


def _monotone_fit(x: Array, y: Array) -> tuple[Array, Array]:
    """The knots of the least-squares rising or falling curve, whichever is closer."""
    knots, place, counts = np.unique(x, return_inverse=True, return_counts=True)
    means = np.bincount(place, y) / counts
    fits = [isotonic_regression(means, weights=counts, increasing=up).x for up in (True, False)]
    return knots, min(fits, key=lambda fit: counts @ (fit - means) ** 2)


def adjusted_p_values(gains: Array) -> Array:
    """One-sided p-values (M,) that each column of `gains` (runs, M) has a positive mean.

    This is the max-t sign-flip test. If a useless measure's gains are symmetric about zero and
    independent between runs, the chance that any such column gets p <= α is at most α. Columns
    with a missing value get NaN. The smallest p that n runs can give is 2^-n.
    """
    runs, known = len(gains), np.isfinite(gains).all(0)
    if runs <= _MOST_EXACT_RUNS:
        signs = np.array(list(itertools.product((1.0, -1.0), repeat=runs)))
    else:
        signs = np.random.default_rng(0).choice((1.0, -1.0), (2**_MOST_EXACT_RUNS, runs))
        signs[0] = 1
    # A rising function of the t statistic, whose denominator no flip changes.
    sizes = np.linalg.norm(gains[:, known], axis=0)
    scores = signs @ gains[:, known] / np.where(sizes > 0, sizes, 1)
    largest = scores.max(1, initial=-np.inf)
    p_values = np.full(gains.shape[1], np.nan)
    p_values[known] = (largest[:, None] >= scores[0] - 1e-12).mean(0)
    return p_values


def mean_and_margin(values: Sequence[float] | Array) -> tuple[float, float]:
    """The mean, and the half-width of its 95% t interval: NaN for fewer than two values."""
    sample = np.asarray(values, dtype=np.float64)
    if len(sample) < 2:
        return (float(sample[0]) if len(sample) else np.nan), np.nan
    return float(sample.mean()), float(stats.t.ppf(0.975, len(sample) - 1) * stats.sem(sample))
