"""The gap, the scaling and the scale factors β, one function for each.

Sections and equations are the auditing paper's. `gap` and `rhs` have shape (N,), one entry for
each checkpoint; the RHS is the sum of the scaled channels. The paper puts an ε in denominators,
which turns an infinite β into gap/ε. Nothing here does.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError

Array = NDArray[np.float64]

TIE = 1e-12
"""Scores this close, relatively, differ by round-off alone and count as equal."""


def as_vector(values: ArrayLike, name: str) -> Array:
    """`values` as a float64 array of shape (N,), with N ≥ 1."""
    try:
        vector = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a list of numbers: {error}.") from error
    if vector.ndim != 1 or not vector.size:
        raise InputError(f"{name} must have shape (N,) with N ≥ 1, not {vector.shape}.")
    return vector


def as_pairs(gap: ArrayLike, rhs: ArrayLike) -> tuple[Array, Array]:
    """Gaps and right-hand sides, checked to be finite and of one length."""
    gap, rhs = as_vector(gap, "gap"), as_vector(rhs, "rhs")
    if len(gap) != len(rhs):
        raise InputError(f"There are {len(gap)} gaps but {len(rhs)} right-hand sides.")
    if not (np.isfinite(gap).all() and np.isfinite(rhs).all() and (rhs >= 0).all()):
        raise InputError("Gaps must be finite, and right-hand sides finite and not negative.")
    return gap, rhs


def performance_gap(returns: ArrayLike, reference: ArrayLike | None = None) -> Array | None:
    """Range-normalised regret, (J_max − J) / (J_max − J_min) (Eq. 1). None for flat returns.

    The extremes are those of `reference`, by default `returns` itself. Returns beyond them give
    gaps below 0 or above 1.

    >>> performance_gap([7, 0], reference=[1, 6])
    array([-0.2,  1.2])
    """
    reference = as_vector(returns if reference is None else reference, "returns")
    if not np.isfinite(reference).all():
        raise InputError("Returns must be finite. Leave out the checkpoints that have none.")
    best, worst = float(reference.max()), float(reference.min())
    if best == worst:
        return None
    return (best - np.asarray(returns, dtype=np.float64)) / (best - worst)


def percentile_range(values: ArrayLike) -> tuple[float, float] | None:
    """The 5th and 95th percentiles of the finite values, interpolated. None if there are none."""
    values = as_vector(values, "values")
    finite = values[np.isfinite(values)]
    if not finite.size:
        return None
    low, high = np.percentile(finite, [5, 95])
    return float(low), float(high)


def robust_scale(values: ArrayLike, reference: ArrayLike | None = None) -> Array:
    """clip((x − p5) / (p95 − p5), 0, 1), with the percentiles of `reference` (Sec. A.6.2).

    `reference` is `values` by default. Infinities clip to 0 and 1. A channel with no range
    scales to 0 throughout.
    """
    low, high = percentile_range(values if reference is None else reference) or (0.0, 0.0)
    values = np.asarray(values, dtype=np.float64)
    if low == high:
        return np.zeros_like(values)
    scaled: Array = np.clip((values - low) / (high - low), 0.0, 1.0)
    return scaled


def coverage_scores(gap: ArrayLike, rhs: ArrayLike) -> Array:
    """The smallest β ≥ 0 that covers each checkpoint: 0 if gap ≤ 0, else gap/RHS, maybe ∞."""
    gap, rhs = as_pairs(gap, rhs)
    with np.errstate(divide="ignore", over="ignore"):
        scores: Array = np.divide(gap, np.abs(rhs), out=np.zeros_like(gap), where=gap > 0)
    return scores


def beta_star(gap: ArrayLike, rhs: ArrayLike) -> float:
    """The smallest β that covers every checkpoint (Table 2)."""
    return float(coverage_scores(gap, rhs).max())


def beta_quantile(gap: ArrayLike, rhs: ArrayLike, share: float) -> float:
    """The smallest β that covers `share` of the checkpoints: the ⌈share · N⌉-th score (Table 2)."""
    scores = np.sort(coverage_scores(gap, rhs))
    return float(scores[_rank(share, len(scores)) - 1])


def conformal_beta(gap: ArrayLike, rhs: ArrayLike, level: float) -> float:
    """The split-conformal β: the ⌈level · (N + 1)⌉-th score, or ∞ if there are too few.

    It covers a new checkpoint with probability `level` only if that checkpoint is exchangeable
    with these, which training seldom allows. Not in the paper.
    """
    scores = np.sort(coverage_scores(gap, rhs))
    rank = _rank(level, len(scores) + 1)
    return float(scores[rank - 1]) if rank <= len(scores) else math.inf


def conformal_level(count: int) -> float:
    """The highest level at which `count` checkpoints give a finite conformal β: N / (N + 1)."""
    return count / (count + 1)


def beta_fit(gap: ArrayLike, rhs: ArrayLike) -> float | None:
    """The least-squares slope through the origin (Table 2). None if every RHS is 0."""
    gap, rhs = as_pairs(gap, rhs)
    return float(rhs @ gap / (rhs @ rhs)) if rhs @ rhs else None


def r_squared(gap: ArrayLike, rhs: ArrayLike, *, centered: bool = True) -> float | None:
    """1 − SSE/SST of `beta_fit`, with SST about the mean gap or about zero. None if undefined.

    Centered, it is negative when the mean gap is the better predictor.
    """
    gap, rhs = as_pairs(gap, rhs)
    slope = beta_fit(gap, rhs)
    total = np.sum((gap - gap.mean() if centered else gap) ** 2)
    if slope is None or total == 0 or (centered and np.ptp(gap) == 0):
        return None
    return float(1 - np.sum((gap - slope * rhs) ** 2) / total)


def coverage(gap: ArrayLike, rhs: ArrayLike, beta: float) -> float:
    """The share of checkpoints with gap ≤ β · RHS. An infinite β covers all, and says nothing."""
    return float(np.mean(coverage_scores(gap, rhs) <= beta * (1 + TIE)))


def bound(rhs: ArrayLike, beta: float) -> Array:
    """β · RHS, in units of the gap. An infinite β gives ∞ even where the RHS is 0."""
    rhs = as_vector(rhs, "rhs")
    return np.full_like(rhs, math.inf) if math.isinf(beta) else beta * rhs


def _rank(share: float, count: int) -> int:
    if not 0 < share <= 1:
        raise InputError(f"A share or level must lie in (0, 1], not {share}.")
    return max(1, math.ceil(round(share * count, 9)))  # 0.07 * 100 is just above 7
