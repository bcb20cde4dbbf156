"""The Wasserstein distance between two discrete laws, with every answer checked."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from worldlemma.bisimulation import checks
from worldlemma.bisimulation.checks import Floats
from worldlemma.bisimulation.couplings import transport_distances
from worldlemma.bisimulation.memory import explaining_memory
from worldlemma.bisimulation.simplex import EPSILON

_POT_ITERATIONS = 10_000_000
_RELATIVE_GAP = 1e-10


@explaining_memory()
def wasserstein(a: Any, b: Any, distances: Any, p: float = 1) -> float:
    """W_p(a, b) = (min over couplings of E[distance^p])^(1/p), to ten digits.

    POT solves the problem. It can return a wrong value without failing: when it runs out of
    iterations, or when the costs span many orders of magnitude. So its plan is accepted only
    with the right marginals and no duality gap. Otherwise this package's own simplex, which is
    slower on large problems but exact at any range of costs, solves it again.

    Args:
        a, b: Probabilities, of shapes (n,) and (m,).
        distances: The ground distances (n, m), not raised to the power p.
        p: The order, at least 1.

    Example:
        A quarter of the mass moves a distance of 2:

        >>> round(wasserstein([1.0], [0.75, 0.25], [[0.0, 2.0]], p=2), 6)
        1.0
    """
    a, b = checks.probabilities(a, "a", "n"), checks.probabilities(b, "b", "m")
    ground, p = checks.nonnegative(distances, "distances", "n, m"), checks.at_least(p, "p", 1)
    checks.require_shape(ground, "distances", (len(a), len(b)), "points of a by points of b")
    a, b, ground = a[a > 0], b[b > 0], ground[np.ix_(a > 0, b > 0)]
    longest = float(ground.max())
    if longest == 0:
        return 0.0
    cost = _certified_cost(a, b, (ground / longest) ** p)
    if cost is not None:
        return float(longest * cost ** (1 / p))
    laws = np.zeros((2, max(ground.shape)))
    laws[0, : len(a)], laws[1, : len(b)] = a, b
    return float(transport_distances(laws, np.array([0]), np.array([1]), ground, p)[0])


def _certified_cost(a: Floats, b: Floats, costs: Floats) -> float | None:
    """POT's least cost for costs in [0, 1], or None unless duality confirms it."""
    import ot  # late, because POT imports torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # whatever it warns of fails the checks below
        plan, log = ot.emd(a, b, costs, numItermax=_POT_ITERATIONS, log=True)
    misplaced = np.abs(plan.sum(axis=1) - a).sum() + np.abs(plan.sum(axis=0) - b).sum()
    primal = float((plan * costs).sum())
    u = log["u"]
    v = (costs - u[:, None]).min(axis=0)  # feasible by construction, whatever POT's v was
    rounding = 4 * EPSILON * (1 + a @ np.abs(u) + b @ np.abs(v))
    doubt = abs(primal - a @ u - b @ v) + misplaced + rounding
    solved = log["result_code"] == 1 and plan.min() >= 0 and doubt <= _RELATIVE_GAP * primal
    return primal if solved else None
