"""Optimal transport between discrete laws, by its linear programme.

This is the reference that fast solvers are held against, so it only writes the
programme down and hands it to SciPy. It costs a few milliseconds a call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.laws import DiscreteLaw
from worldlemma_spec.outcome import Array

__all__ = [
    "euclidean_distances",
    "kantorovich_dual",
    "law_distance",
    "optimal_couplings",
    "potential_dual",
    "total_variation",
    "wasserstein",
]


def wasserstein(a: ArrayLike, b: ArrayLike, distances: ArrayLike, *, p: float = 1) -> float:
    """W_p(a, b) = (min over couplings ω of Σ_ij ω_ij d_ij^p)^(1/p).

    Args:
        a, b: Masses that sum to one, shapes (N,) and (M,).
        distances: The ground distances d_ij, shape (N, M), not yet raised to the power p.
    """
    cost = np.asarray(distances, dtype=np.float64) ** p
    (coupling,) = optimal_couplings([(a, b)], cost)
    return float((coupling * cost).sum() ** (1 / p))


def law_distance(first: DiscreteLaw, second: DiscreteLaw, *, p: float = 1) -> float:
    """W_p between two laws on ℝ^D, under the Euclidean distance."""
    distances = euclidean_distances(first.points, second.points)
    return wasserstein(first.masses, second.masses, distances, p=p)


def optimal_couplings(pairs: Sequence[tuple[ArrayLike, ArrayLike]], cost: Array) -> Array:
    """For each pair of laws (a, b), a cheapest ω ≥ 0 with row sums a and column sums b.

    The problems are independent, so one programme that minimises their total cost solves
    them all. `cost` has shape (N, M), and the result (len(pairs), N, M).
    """
    from scipy import sparse

    n, m = cost.shape
    solution = _minimise(
        np.tile(cost.ravel() / (np.abs(cost).max() or 1), len(pairs)),
        A_eq=sparse.kron(sparse.identity(len(pairs)), _marginals(n, m), format="csc"),
        b_eq=np.concatenate([np.asarray(law, np.float64) for pair in pairs for law in pair]),
    )
    return np.maximum(solution, 0).reshape(len(pairs), n, m)


def kantorovich_dual(a: ArrayLike, b: ArrayLike, distances: ArrayLike) -> float:
    """max Σ_i f_i (a_i - b_i) over f with f_i - f_j ≤ d_ij, for two laws on the same N points."""
    surplus = np.asarray(a, np.float64) - np.asarray(b, np.float64)
    unit = np.eye(len(surplus))
    potential = _minimise(
        -surplus,
        A_ub=(unit[:, None] - unit).reshape(-1, len(surplus)),
        b_ub=np.asarray(distances, np.float64).ravel(),
        bounds=[(0, 0)] + [(None, None)] * (len(surplus) - 1),  # f matters up to a constant
    )
    return float(potential @ surplus)


def potential_dual(a: ArrayLike, b: ArrayLike, cost: Array) -> float:
    """max Σ_i f_i a_i + Σ_j g_j b_j over potentials with f_i + g_j ≤ cost_ij."""
    masses = np.concatenate([np.asarray(a, np.float64), np.asarray(b, np.float64)])
    potentials = _minimise(
        -masses,
        A_ub=_marginals(*cost.shape).T,
        b_ub=cost.ravel(),
        bounds=[(0, 0)] + [(None, None)] * (len(masses) - 1),
    )
    return float(potentials @ masses)


def total_variation(a: ArrayLike, b: ArrayLike) -> float:
    """TV(a, b) = ½ Σ_i |a_i - b_i|, for two laws on the same points."""
    return float(np.abs(np.asarray(a, np.float64) - np.asarray(b, np.float64)).sum() / 2)


def euclidean_distances(x: ArrayLike, y: ArrayLike | None = None) -> Array:
    """|x_i - y_j| for points of shape (N,) or (N, D). `y` defaults to `x`."""
    x = np.asarray(x, np.float64)
    y = x if y is None else np.asarray(y, np.float64)
    gaps = x.reshape(len(x), 1, -1) - y.reshape(1, len(y), -1)
    return np.asarray(np.linalg.norm(gaps, axis=-1), dtype=np.float64)


def _marginals(n: int, m: int) -> Array:
    """The matrix that takes a flattened (n, m) coupling to its row sums and column sums."""
    return np.vstack([np.kron(np.eye(n), np.ones(m)), np.kron(np.ones(n), np.eye(m))])


def _minimise(objective: Array, **constraints: Any) -> Array:
    from scipy.optimize import linprog

    tightest = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = linprog(objective, **constraints, method="highs-ds", options=tightest)
    if not result.success:
        raise ValueError(f"the transport programme was not solved: {result.message}")
    return np.asarray(result.x, dtype=np.float64)
