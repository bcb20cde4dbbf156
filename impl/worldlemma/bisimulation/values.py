"""Exact values of a finite MDP. They are discounted sums, not scaled by 1 - gamma."""

from __future__ import annotations

from typing import Any

import numpy as np

from worldlemma.bisimulation import checks
from worldlemma.bisimulation.checks import Floats, Integers
from worldlemma.bisimulation.mdp import MDP, as_mdp, under_policy
from worldlemma.bisimulation.memory import explaining_memory

_TIE = 1e-13  # action values this close, relative to their terms, differ by rounding alone


@explaining_memory()
def policy_values(P: Any, R: Any = None, *, policy: Any, gamma: float) -> Floats:
    """V^pi (S,), for probabilities (S, A) or actions (S,). `P, R` are as in `as_mdp`."""
    chain = under_policy(as_mdp(P, R), policy)
    gamma = checks.discount(gamma, "gamma")
    return _discounted_sums(chain.transitions[:, 0], chain.rewards[:, 0], gamma)


@explaining_memory()
def optimal_values(P: Any, R: Any = None, *, gamma: float) -> Floats:
    """V* (S,), by policy iteration. `P, R` are as in `as_mdp`."""
    return solve_mdp(as_mdp(P, R), checks.discount(gamma, "gamma"))[0]


@explaining_memory()
def optimal_policy(P: Any, R: Any = None, *, gamma: float) -> Integers:
    """An optimal action (S,) for each state; the first, where several tie."""
    return solve_mdp(as_mdp(P, R), checks.discount(gamma, "gamma"))[1]


def solve_mdp(mdp: MDP, gamma: float) -> tuple[Floats, Integers]:
    """V* and the first optimal action in each state."""
    states, policy = np.arange(len(mdp.rewards)), mdp.rewards.argmax(axis=1)
    tried = set()
    while True:
        tried.add(policy.tobytes())
        paid = mdp.rewards[states, policy]
        values, sizes = _discounted_sums(
            mdp.transitions[states, policy], np.stack([paid, np.abs(paid)], axis=1), gamma
        ).T
        q = mdp.rewards + gamma * mdp.transitions @ values
        slack = _TIE * (np.abs(mdp.rewards) + gamma * mdp.transitions @ sizes)
        best = q + slack >= (q - slack).max(axis=1, keepdims=True)
        policy = np.where(best[states, policy], policy, q.argmax(axis=1))
        if policy.tobytes() in tried:  # unchanged, or going round among ties
            return values.copy(), best.argmax(axis=1)


def _discounted_sums(chain: Floats, rewards: Floats, gamma: float) -> Floats:
    """(I - gamma chain)^-1 rewards. A state's rounding comes only from states that it can reach.

    The transpose is diagonally dominant by columns, so factorising it exchanges no rows.
    """
    from scipy.linalg import lu_factor, lu_solve

    factors = lu_factor(np.eye(len(chain)) - gamma * chain.T)
    return np.asarray(lu_solve(factors, rewards, trans=1), np.float64)
