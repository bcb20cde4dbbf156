"""The objects that the bisimulation claims speak of, computed slowly and plainly.

The operator of Eq. 12 takes distances x between states, shape (S, S), to

    (T x)(s, t) = max_a [ c_R W_p(|·|)(r_sa, r_ta) + c_T W_p(x)(P_sa, P_ta) ]

where r_sa is the law of the reward and P_sa the law of the next state.
"""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np

from worldlemma_spec.mdp import FiniteMDP, Labels, optimal_values
from worldlemma_spec.outcome import Array
from worldlemma_spec.transport import euclidean_distances, optimal_couplings

__all__ = [
    "EXACT",
    "ModelErrors",
    "aggregation_gap",
    "bisimilar",
    "cell_diameter",
    "cells_are_clusters",
    "law_gaps",
    "model_errors",
    "reference_metric",
    "reference_operator",
    "reward_gaps",
]

EXACT = 1e-9
"""The error that a claim allows in a metric unless told otherwise. `reference_metric` meets it."""


def law_gaps(laws: Array, distances: Array, p: float = 1) -> Array:
    """W_p between `laws[s, a]` and `laws[t, a]`: from shape (S, A, N) to (S, S, A)."""
    return _cost(_couplings(laws, distances**p), distances, p)


def reward_gaps(mdp: FiniteMDP, p: float = 1) -> Array:
    """W_p(|·|)(r_sa, r_ta), shape (S, S, A). For certain rewards, |R(s, a) − R(t, a)|."""
    if mdp.reward_probs is None:
        return np.abs(mdp.rewards[:, None] - mdp.rewards)
    values, probs = mdp.reward_laws
    return law_gaps(probs, euclidean_distances(values), p)


def reference_operator(mdp: FiniteMDP, x: Array, *, c_r: float, c_t: float, p: float = 1) -> Array:
    """T x, for symmetric x with a zero diagonal."""
    by_action = c_r * reward_gaps(mdp, p) + c_t * law_gaps(mdp.transitions, x, p)
    return np.asarray(by_action.max(axis=-1))


def reference_metric(mdp: FiniteMDP, *, c_r: float, c_t: float, p: float = 1) -> Array:
    """The fixed point d = T d, shape (S, S), within `EXACT`.

    Iterating T would solve hundreds of linear programmes. This solves one, holds its couplings
    fixed while it iterates, and repeats until new couplings no longer move d.
    """
    if not 0 <= c_t < 1:
        raise ValueError(f"c_t must be in [0, 1); got {c_t}")
    rewards = c_r * reward_gaps(mdp, p)
    d = np.asarray(rewards.max(axis=-1))
    for _ in range(100):
        couplings = _couplings(mdp.transitions, d**p)
        step = (rewards + c_t * _cost(couplings, d, p)).max(axis=-1)
        if np.abs(step - d).max() <= (1 - c_t) * EXACT / 10:
            return d
        while np.abs(step - d).max() > max((1 - c_t) * EXACT / 1000, 1e-15 * d.max()):
            d, step = step, (rewards + c_t * _cost(couplings, step, p)).max(axis=-1)
    raise ArithmeticError("the reference metric did not converge")


def bisimilar(mdp: FiniteMDP) -> Array:
    """1 where two states are bisimilar and 0 elsewhere, shape (S, S), with no use of a metric.

    Starting from one class, split states whose reward laws differ, or whose chances of
    entering some class differ, until nothing splits.
    """
    same = np.ones((mdp.states, mdp.states))
    while True:
        behaviour = np.concatenate([mdp.reward_laws[1], mdp.transitions @ same], axis=-1)
        refined = np.abs(behaviour[:, None] - behaviour).max(axis=(2, 3)) < 1e-12
        if np.array_equal(refined, same):
            return same
        same = refined.astype(np.float64)


def cell_diameter(d: Array, labels: Labels) -> float:
    """The largest distance between two states of one cell: the paper's 2ε."""
    return float(d[labels[:, None] == labels].max())


def cells_are_clusters(d: Array, labels: Labels) -> bool:
    """The paper's hypothesis: two states share a cell if and only if they are within 2ε."""
    return np.array_equal(d <= cell_diameter(d, labels), labels[:, None] == labels)


def aggregation_gap(mdp: FiniteMDP, abstract: FiniteMDP, labels: Labels) -> Array:
    """|V*(s) − Ṽ*(cell of s)|, shape (S,), where Ṽ* is the optimal value of `abstract`."""
    return np.abs(optimal_values(mdp) - optimal_values(abstract)[labels])


class ModelErrors(NamedTuple):
    """The largest errors of a model over all states and actions."""

    reward: float
    """E_φ = max W_p(|·|)(r_sa, r̂_sa)."""
    transition: float
    """E_θ = max W_p(d)(P_sa, P̂_sa)."""


def model_errors(mdp: FiniteMDP, model: FiniteMDP, d: Array, p: float = 1) -> ModelErrors:
    """E_φ and E_θ of order p, where d is the metric of the true MDP."""
    if mdp.reward_probs is None and model.reward_probs is None:
        reward = float(np.abs(mdp.rewards - model.rewards).max())
    else:
        (values, probs), (model_values, model_probs) = mdp.reward_laws, model.reward_laws
        reward = _largest_gap(probs, model_probs, euclidean_distances(values, model_values), p)
    return ModelErrors(reward, _largest_gap(mdp.transitions, model.transitions, d, p))


def _largest_gap(first: Array, second: Array, distances: Array, p: float) -> float:
    pairs = [(first[index], second[index]) for index in np.ndindex(first.shape[:2])]
    return float(_cost(optimal_couplings(pairs, distances**p), distances, p).max())


def _couplings(laws: Array, cost: Array) -> Array:
    """Optimal couplings of `laws[s, a]` with `laws[t, a]`, shape (S, S, A, N, N)."""
    states, actions, points = laws.shape
    couplings = np.zeros((states, states, actions, points, points))
    couplings[range(states), range(states)] = laws[..., None] * np.eye(points)
    cases = [(s, t, a) for s, t in combinations(range(states), 2) for a in range(actions)]
    if cases:
        plans = optimal_couplings([(laws[s, a], laws[t, a]) for s, t, a in cases], cost)
        for (s, t, a), plan in zip(cases, plans, strict=True):
            couplings[s, t, a], couplings[t, s, a] = plan, plan.T
    return couplings


def _cost(couplings: Array, distances: Array, p: float) -> Array:
    """(Σ_ij ω_ij d_ij^p)^(1/p) for each coupling ω on the last two axes."""
    return np.asarray(np.einsum("...ij,ij", couplings, distances**p) ** (1 / p))
