"""The paper's controls (Sec. 3.5): leaving a channel out, and shuffling the pairs."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from worldlemma.audit.calibration.formulas import (
    TIE,
    Array,
    as_pairs,
    as_vector,
    beta_star,
    bound,
    coverage,
)
from worldlemma.audit.calibration.results import Ablation

_NULL_POINTS = 60


def leave_one_out(
    gap: ArrayLike, scaled: Mapping[str, ArrayLike], beta: float
) -> dict[str, Ablation]:
    """The bound without each scaled channel in turn: at the fixed `beta`, and calibrated again."""
    gap = as_vector(gap, "gap")
    ablations = {}
    for left_out in scaled:
        rhs = np.zeros_like(gap)
        for name, values in scaled.items():
            if name != left_out:
                rhs += as_pairs(gap, values)[1]
        again = beta_star(gap, rhs)
        ablations[left_out] = Ablation(
            coverage(gap, rhs, beta), again, float(bound(rhs, again).mean())
        )
    return ablations


def permutation_p(gap: ArrayLike, rhs: ArrayLike) -> float:
    """The share of all N! pairings whose β* is at most the observed one, ties included.

    The paper samples 1000 shuffles; this is exact. It is a p-value only for exchangeable pairs:
    two series that share nothing but a trend usually pass.

    >>> round(1 / permutation_p([0.25, 0.5, 1.0], [1, 2, 4]))
    6
    """
    gap, rhs = as_pairs(gap, rhs)
    return _share_at_most(gap, rhs, beta_star(gap, rhs))


def permutation_null(gap: Array, rhs: Array) -> list[tuple[float, float]]:
    """The distribution function of β* over all pairings, at values that span its finite part."""
    if not (rhs > 0).any():
        return []
    observed = beta_star(gap, rhs)
    lowest, highest = gap.max() / rhs.max(), gap.max() / rhs[rhs > 0].min()
    values = set(np.geomspace(lowest, highest, _NULL_POINTS).tolist()) | {observed} - {math.inf}
    return [(value, _share_at_most(gap, rhs, value)) for value in sorted(values)]


def _share_at_most(gap: Array, rhs: Array, beta: float) -> float:
    """Π (c_i − i) / N!, where the i-th largest gap is covered by c_i of the right-hand sides.

    Each gap's choices include those of every larger gap, so i of them are already taken.
    """
    if math.isinf(beta) or gap.max() <= 0:
        return 1.0
    needed = np.sort(gap)[::-1] / (beta * (1 + TIE))
    choices = len(rhs) - np.searchsorted(np.sort(rhs), needed)
    taken = np.arange(len(rhs))
    return float(np.prod(np.maximum(choices - taken, 0) / (len(rhs) - taken)))
