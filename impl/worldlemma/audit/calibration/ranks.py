"""Rank correlations with moving-block bootstrap intervals (the paper's Figures 2 and 4)."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError
from worldlemma.audit.calibration.formulas import Array
from worldlemma.audit.calibration.results import RankCorrelation

BLOCK_LENGTH = 2
RESAMPLES = 1000
FEWEST_FOR_VALUE = 3
FEWEST_FOR_INTERVAL = 3 * BLOCK_LENGTH

Indices = NDArray[np.intp]


def rank_correlation(
    x: ArrayLike,
    y: ArrayLike,
    *,
    method: Literal["spearman", "kendall"] = "spearman",
    seed: int = 0,
) -> RankCorrelation:
    """Spearman's ρ or Kendall's τ-b of two series in time order, with a 95% interval.

    Pairs with a NaN are left out, and infinities rank as extremes. The interval is the
    percentile interval of 1000 resamples in blocks of two, as in the paper. Blocks so short
    understate the uncertainty of series that drift.
    """
    x, y = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if x.ndim != 1 or x.shape != y.shape:
        raise InputError(f"The series must have one shape (N,), not {x.shape} and {y.shape}.")
    known = ~(np.isnan(x) | np.isnan(y))
    x_levels, y_levels = (np.unique(series[known], return_inverse=True)[1] for series in (x, y))
    count = len(x_levels)
    if count < FEWEST_FOR_VALUE:
        reason = f"A correlation needs {FEWEST_FOR_VALUE} pairs of values; this has {count}."
        return RankCorrelation(None, None, count, reason)
    if not (x_levels.any() and y_levels.any()):
        return RankCorrelation(None, None, count, "One of the two series does not vary.")
    statistic = {"spearman": _spearman, "kendall": _kendall}[method]
    value = float(statistic(x_levels, y_levels, np.arange(count)[None])[0])
    if count < FEWEST_FOR_INTERVAL:
        reason = f"An interval needs {FEWEST_FOR_INTERVAL} pairs of values; this has {count}."
        return RankCorrelation(value, None, count, reason)
    drawn = block_resamples(count, np.random.default_rng(seed))
    varied = np.ptp(x_levels[drawn], axis=1) * np.ptp(y_levels[drawn], axis=1) > 0
    low, high = np.percentile(statistic(x_levels, y_levels, drawn[varied]), [2.5, 97.5])
    return RankCorrelation(value, (float(low), float(high)), count, None)


def block_resamples(count: int, generator: np.random.Generator) -> Indices:
    """(RESAMPLES, count): the items that each resample draws, in consecutive blocks."""
    blocks = -(-count // BLOCK_LENGTH)
    starts = generator.integers(count - BLOCK_LENGTH + 1, size=(RESAMPLES, blocks, 1))
    return (starts + np.arange(BLOCK_LENGTH)).reshape(RESAMPLES, -1)[:, :count]


def _spearman(x: Indices, y: Indices, drawn: Indices) -> Array:
    from scipy import stats  # which takes a second and 40 MB, and one checkpoint has no use for

    ranks = (stats.rankdata(series[drawn], axis=1) for series in (x, y))
    return np.asarray(stats.pearsonr(*ranks, axis=1).statistic)


def _kendall(x: Indices, y: Indices, drawn: Indices) -> Array:
    """τ-b of every resample at once. SciPy takes them in turn, 200 times slower on a short run."""
    weights = np.zeros(drawn.shape, np.float32)  # exact for whole numbers of this size
    np.add.at(weights, (np.arange(len(drawn))[:, None], drawn), 1)

    def agreement(a: Indices, b: Indices) -> Array:
        first, second = (np.sign(np.subtract.outer(c, c, dtype=np.float32)) for c in (a, b))
        return np.asarray((weights @ (first * second) * weights).sum(axis=1, dtype=np.float64))

    return np.asarray(agreement(x, y) / np.sqrt(agreement(x, x) * agreement(y, y)))
