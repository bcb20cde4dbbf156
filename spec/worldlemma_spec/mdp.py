"""Finite Markov decision processes and their exact values.

Shape letters: S states, A actions, V possible rewards. Values are discounted sums,
not scaled by 1 - γ.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from worldlemma_spec.outcome import Array

__all__ = [
    "FiniteMDP",
    "Labels",
    "abstract_mdp",
    "action_values",
    "cell_laws",
    "deterministic_mdp",
    "optimal_policy",
    "optimal_values",
    "policy_chain",
    "policy_values",
    "value_range",
]

Labels = NDArray[np.intp]
"""A partition, shape (S,): the cell of each state, numbered from 0 with no cell empty."""


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """An MDP with finitely many states and actions.

    Attributes:
        transitions: Shape (S, A, S). `transitions[s, a]` is the law of the next state.
        rewards: Shape (S, A). The expected reward for taking action a in state s.
        gamma: The discount, in [0, 1).
        reward_values, reward_probs: Shapes (V,) and (S, A, V) when rewards are random
            (see `with_reward_laws`); None when each reward is certain.
    """

    transitions: Array
    rewards: Array
    gamma: float
    reward_values: Array | None = None
    reward_probs: Array | None = None

    def __post_init__(self) -> None:
        for name in ("transitions", "rewards", "reward_values", "reward_probs"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, np.array(getattr(self, name), np.float64, order="C"))
        if self.rewards.ndim != 2 or self.transitions.shape != (*self.rewards.shape, self.states):
            raise ValueError(
                "transitions must have shape (S, A, S) and rewards (S, A); "
                f"got {self.transitions.shape} and {self.rewards.shape}"
            )
        if not np.isfinite(self.rewards).all():
            raise ValueError("rewards must be finite")
        if not 0 <= self.gamma < 1:
            raise ValueError(f"gamma must be in [0, 1); got {self.gamma}")
        require_laws("transitions", self.transitions)
        if (self.reward_values is None) != (self.reward_probs is None):
            raise ValueError("reward_values and reward_probs must be given together")
        if self.reward_values is not None and self.reward_probs is not None:
            require_laws("reward_probs", self.reward_probs)
            if not np.allclose(self.reward_probs @ self.reward_values, self.rewards):
                raise ValueError("rewards must be the means of the reward laws")

    @classmethod
    def with_reward_laws(
        cls, transitions: ArrayLike, values: ArrayLike, probs: ArrayLike, gamma: float
    ) -> FiniteMDP:
        """An MDP that pays `values[i]` for action a in state s with chance `probs[s, a, i]`."""
        values, probs = np.asarray(values, np.float64), np.asarray(probs, np.float64)
        return cls(np.asarray(transitions, np.float64), probs @ values, gamma, values, probs)

    @property
    def states(self) -> int:
        return int(self.rewards.shape[0])

    @property
    def actions(self) -> int:
        return int(self.rewards.shape[1])

    @property
    def reward_laws(self) -> tuple[Array, Array]:
        """The possible rewards (V,) and their chances (S, A, V); point masses if certain."""
        if self.reward_values is not None and self.reward_probs is not None:
            return self.reward_values, self.reward_probs
        values = np.unique(self.rewards)
        return values, (self.rewards[..., None] == values).astype(np.float64)

    @property
    def reward_span(self) -> float:
        """The largest reward that can occur minus the smallest."""
        values, probs = self.reward_laws
        return float(np.ptp(values[probs.any(axis=(0, 1))]))

    def __repr__(self) -> str:
        """Code that rebuilds the MDP, so that a failing case can be pasted into a test."""
        moves = self.transitions.tolist()
        if self.reward_probs is None:
            return f"FiniteMDP({moves}, {self.rewards.tolist()}, gamma={self.gamma})"
        values, probs = (array.tolist() for array in self.reward_laws)
        return f"FiniteMDP.with_reward_laws({moves}, {values}, {probs}, gamma={self.gamma})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis and IPython would otherwise print the fields."""
        printer.text(repr(self))


def deterministic_mdp(next_states: ArrayLike, rewards: ArrayLike, gamma: float) -> FiniteMDP:
    """The MDP in which action a takes state s to `next_states[s][a]`."""
    next_states = np.asarray(next_states, dtype=np.intp)
    return FiniteMDP(np.eye(len(next_states))[next_states], np.asarray(rewards), gamma)


def policy_chain(mdp: FiniteMDP, policy: ArrayLike) -> FiniteMDP:
    """The one-action MDP whose transitions and rewards are averaged under the policy.

    `policy[s, a]` is the chance of action a in state s. Only mean rewards are kept.
    """
    policy = np.asarray(policy, dtype=np.float64)
    if policy.shape != mdp.rewards.shape:
        raise ValueError(f"policy must have shape {mdp.rewards.shape}; got {policy.shape}")
    require_laws("policy", policy)
    return replace(
        mdp,
        transitions=np.einsum("sa,sat->st", policy, mdp.transitions)[:, None],
        rewards=np.einsum("sa,sa->s", policy, mdp.rewards)[:, None],
        reward_values=None,
        reward_probs=None,
    )


def policy_values(mdp: FiniteMDP, policy: ArrayLike) -> Array:
    """V^π = (I - γ P^π)⁻¹ R^π, shape (S,). `policy[s, a]` is a probability."""
    chain = policy_chain(mdp, policy)
    flow = np.eye(mdp.states) - mdp.gamma * chain.transitions[:, 0]
    return np.asarray(np.linalg.solve(flow, chain.rewards[:, 0]), dtype=np.float64)


def action_values(mdp: FiniteMDP, values: Array) -> Array:
    """Q(s, a) = R(s, a) + γ Σ_t P(t | s, a) V(t), shape (S, A)."""
    return mdp.rewards + mdp.gamma * mdp.transitions @ values


def optimal_policy(mdp: FiniteMDP) -> Array:
    """An optimal policy as one-hot rows, shape (S, A), by policy iteration."""
    policy = np.eye(mdp.actions)[mdp.rewards.argmax(axis=1)]
    while True:
        q = action_values(mdp, policy_values(mdp, policy))
        # Switching only for a gain above rounding error keeps ties from cycling.
        rounding = 1e-14 * np.abs(q).max() / (1 - mdp.gamma)
        improvable = q.max(axis=1) > (q * policy).sum(axis=1) + rounding
        if not improvable.any():
            return np.asarray(policy, dtype=np.float64)
        policy[improvable] = np.eye(mdp.actions)[q[improvable].argmax(axis=1)]


def optimal_values(mdp: FiniteMDP) -> Array:
    """V*(s) = max_a [R(s, a) + γ Σ_t P(t | s, a) V*(t)], shape (S,), exact to rounding."""
    return policy_values(mdp, optimal_policy(mdp))


def value_range(*mdps: FiniteMDP) -> float:
    """The trivial bound on any difference of values in these MDPs: (r_max − r_min) / (1 − γ)."""
    rewards = np.concatenate([mdp.rewards.ravel() for mdp in mdps])
    return float(np.ptp(rewards)) / (1 - mdps[0].gamma)


def cell_laws(labels: Labels, weights: ArrayLike) -> Array:
    """The weights ξ (S,), normalised within each cell: shape (cells, S)."""
    inside = np.eye(labels.max() + 1)[labels].T * np.asarray(weights, np.float64)
    return np.asarray(inside / inside.sum(axis=1, keepdims=True))


def abstract_mdp(mdp: FiniteMDP, labels: Labels, weights: ArrayLike) -> FiniteMDP:
    """The MDP on cells, with ξ-averaged rewards and transitions (CSR-ADM, Eq. 45, 46)."""
    average, cell_of = cell_laws(labels, weights), np.eye(labels.max() + 1)[labels]
    transitions = np.einsum("cs,sat,tk->cak", average, mdp.transitions, cell_of)
    return FiniteMDP(transitions, average @ mdp.rewards, mdp.gamma)


def require_laws(name: str, probs: Array) -> None:
    """Raise ValueError unless the last axis holds probabilities."""
    if not ((probs >= 0).all() and np.allclose(probs.sum(axis=-1), 1, rtol=0, atol=1e-9)):
        raise ValueError(f"each row of {name} must be non-negative and sum to one")
