"""Exact values of a finite MDP. They are discounted sums, not scaled by 1 - gamma."""

from __future__ import annotations

from typing import Any

import numpy as np

from worldlemma.bisimulation import checks
from worldlemma.bisimulation.checks import Floats, Integers
from worldlemma.bisimulation.mdp import MDP, as_mdp, under_policy

_TIE = 1e-13  # action values this close, relative to the largest, differ by rounding alone


def policy_values(P: Any, R: Any = None, *, policy: Any, gamma: float) -> Floats:
    """V^pi (S,), for probabilities (S, A) or actions (S,). `P, R` are as in `as_mdp`."""
    chain = under_policy(as_mdp(P, R), policy)
    return _evaluate(chain, np.zeros(len(chain.rewards), np.int64), checks.discount(gamma, "gamma"))


def optimal_values(P: Any, R: Any = None, *, gamma: float) -> Floats:
    """V* (S,), by policy iteration. `P, R` are as in `as_mdp`."""
    return solve_mdp(as_mdp(P, R), checks.discount(gamma, "gamma"))[0]


def optimal_policy(P: Any, R: Any = None, *, gamma: float) -> Integers:
    """An optimal action (S,) for each state; the first, where several tie."""
    return solve_mdp(as_mdp(P, R), checks.discount(gamma, "gamma"))[1]


def solve_mdp(mdp: MDP, gamma: float) -> tuple[Floats, Integers]:
    """V* and the first optimal action in each state."""
    policy = mdp.rewards.argmax(axis=1)
    tried = set()
    while True:
        tried.add(policy.tobytes())
        values = _evaluate(mdp, policy, gamma)
        q = mdp.rewards + gamma * mdp.transitions @ values
        best = q >= q.max(axis=1, keepdims=True) - _TIE * np.abs(values).max()
        policy = np.where(best[np.arange(len(q)), policy], policy, q.argmax(axis=1))
        if policy.tobytes() in tried:  # unchanged, or going round among ties
            return values, best.argmax(axis=1)


def _evaluate(mdp: MDP, actions: Integers, gamma: float) -> Floats:
    states = np.arange(len(actions))
    system = np.eye(len(actions)) - gamma * mdp.transitions[states, actions]
    return np.asarray(np.linalg.solve(system, mdp.rewards[states, actions]), np.float64)
