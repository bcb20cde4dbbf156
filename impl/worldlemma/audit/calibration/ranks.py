"""Rank correlations with moving-block bootstrap intervals (the paper's Figures 2 and 4).

A resample is held as a row of weights, the number of times that it draws each checkpoint, so all
resamples are ranked at once.
"""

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

_COLUMNS_AT_ONCE = 512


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
    if method not in _STATISTICS:
        raise InputError(f"Unknown method {method!r}. Use spearman or kendall.")
    known = ~(np.isnan(x) | np.isnan(y))
    x_levels, y_levels = (np.unique(series[known], return_inverse=True)[1] for series in (x, y))
    count = len(x_levels)
    if count < FEWEST_FOR_VALUE:
        reason = f"A correlation needs {FEWEST_FOR_VALUE} pairs of values; this has {count}."
        return RankCorrelation(None, None, count, reason)
    if not (x_levels.any() and y_levels.any()):
        return RankCorrelation(None, None, count, "One of the two series does not vary.")
    statistic = _STATISTICS[method]
    value = float(statistic(x_levels, y_levels, np.ones((1, count)))[0])
    if count < FEWEST_FOR_INTERVAL:
        reason = f"An interval needs {FEWEST_FOR_INTERVAL} pairs of values; this has {count}."
        return RankCorrelation(value, None, count, reason)
    resampled = statistic(x_levels, y_levels, block_weights(count, np.random.default_rng(seed)))
    low, high = np.nanpercentile(resampled, [2.5, 97.5])  # NaN where a resample is constant
    return RankCorrelation(value, (float(low), float(high)), count, None)


def block_weights(count: int, generator: np.random.Generator) -> Array:
    """(RESAMPLES, count): how often each resample, made of consecutive blocks, draws each item."""
    blocks = -(-count // BLOCK_LENGTH)
    starts = generator.integers(count - BLOCK_LENGTH + 1, size=(RESAMPLES, blocks, 1))
    drawn = (starts + np.arange(BLOCK_LENGTH)).reshape(RESAMPLES, -1)[:, :count]
    return _totals(drawn, np.ones(drawn.shape), count)


def _totals(bins: NDArray[np.intp], weights: Array, size: int) -> Array:
    """(R, size): each row's weights, summed by bin."""
    rows = len(weights)
    flat = (bins + size * np.arange(rows)[:, None]).ravel()
    totals = np.bincount(flat, weights.ravel(), rows * size)
    return np.asarray(totals, dtype=np.float64).reshape(rows, size)


def _spearman(x: NDArray[np.intp], y: NDArray[np.intp], weights: Array) -> Array:
    def centred_ranks(levels: NDArray[np.intp]) -> Array:
        tied = _totals(levels, weights, len(levels))
        ranks: Array = tied.cumsum(axis=1) - tied / 2 - len(levels) / 2
        return ranks[:, levels]

    a, b = centred_ranks(x), centred_ranks(y)
    return _cosine(*((weights * product).sum(axis=1) for product in (a * b, a * a, b * b)))


def _kendall(x: NDArray[np.intp], y: NDArray[np.intp], weights: Array) -> Array:
    def untied_pairs(levels: NDArray[np.intp]) -> Array:
        tied = _totals(levels, weights, len(levels))
        return np.asarray(len(levels) ** 2 - (tied**2).sum(axis=1))

    agreement = np.zeros(len(weights))
    for start in range(0, len(x), _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        signs = np.sign(x[:, None] - x[part]) * np.sign(y[:, None] - y[part])
        agreement += (weights @ signs.astype(np.float64) * weights[:, part]).sum(axis=1)
    return _cosine(agreement, untied_pairs(x), untied_pairs(y))


def _cosine(product: Array, first_square: Array, second_square: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.clip(product / np.sqrt(first_square * second_square), -1.0, 1.0)


_STATISTICS = {"spearman": _spearman, "kendall": _kendall}
