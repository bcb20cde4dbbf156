"""Picking one score from the candidates and their pairs, on the fitting runs alone."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import stats

from experiments.choice.experience import Array
from experiments.choice.results import Measured
from experiments.choice.scores import MEANINGS, combined, correlation

CONTENDERS = [*combinations(MEANINGS, 1), *combinations(MEANINGS, 2)]


def partial_spearman(x: Array, y: Array, given: Array) -> float:
    """The correlation of the ranks of x and y, less what a line in those of `given` explains."""
    ranks = stats.rankdata([x, y, given], axis=1)
    x, y, given = ranks - ranks.mean(1, keepdims=True)
    rest = [each - given * (each @ given) / (given @ given) for each in (x, y)]
    return correlation(*(each.round(9) for each in rest))  # the step itself leaves only round-off


def beyond_the_step(pool: Measured, names: Sequence[str]) -> float:
    """A score's ρ with the return, given the step. Across runs there is no step to give."""
    score, returns = combined(pool.columns, names), pool.columns["return"]
    if pool.family == "across":
        return correlation(stats.rankdata(score), stats.rankdata(returns))
    return partial_spearman(score, returns, pool.columns["step"])


def by_family(pools: Sequence[Measured], names: Sequence[str]) -> dict[str, float]:
    """The mean of `beyond_the_step` over each family's pools."""
    return {
        family: float(np.mean([beyond_the_step(p, names) for p in pools if p.family == family]))
        for family in dict.fromkeys(pool.family for pool in pools)
    }


def merit(pools: Sequence[Measured], names: Sequence[str]) -> float:
    """The mean over the families, which count equally."""
    return float(np.mean(list(by_family(pools, names).values())))


def best_contender(pools: Sequence[Measured]) -> tuple[str, ...]:
    """The one of the highest `merit`."""
    return max(CONTENDERS, key=lambda names: merit(pools, names))
