"""Finite MDPs, from arrays or from a Gymnasium toy-text environment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.bisimulation import checks
from worldlemma.bisimulation.checks import Floats
from worldlemma.bisimulation.memory import explaining_memory
from worldlemma.bisimulation.toy_text import read_table


@dataclass(frozen=True, eq=False)
class RewardLaws:
    """The law of the reward for each state and action."""

    values: Floats
    """(K,): the rewards that can occur."""
    probabilities: Floats
    """(S, A, K): the probability of each."""


@dataclass(frozen=True, eq=False)
class MDP:
    """A finite MDP, as `as_mdp` and `abstract_mdp` return it."""

    transitions: Floats
    """(S, A, S): the probability of each next state."""
    rewards: Floats
    """(S, A): the expected reward."""
    reward_laws: RewardLaws | None = None
    """When present, the metric compares these laws and not just their means."""


@explaining_memory()
def as_mdp(
    P: Any, R: Any = None, *, reward_values: Any = None, keep_reward_laws: bool = False
) -> MDP:
    """Check an MDP and convert it to float64.

    Args:
        P: Transition probabilities (S, A, S). Or, without `R`: an `MDP`, or a Gymnasium
            environment that publishes its table, such as FrozenLake, Taxi or CliffWalking.
        R: Expected rewards (S, A). With `reward_values`, their probabilities (S, A, K).
        reward_values: The K rewards that can occur.
        keep_reward_laws: For an environment, keep each reward's law and not just its mean.

    Raises:
        ValueError: On a wrong shape, NaN, or probabilities that do not sum to one.
    """
    if isinstance(P, MDP) or hasattr(P, "unwrapped"):
        if R is not None or reward_values is not None:
            raise InputError(
                "An MDP or environment brings its own rewards. Leave out R and reward_values, "
                "and pass the other arguments by name."
            )
        if not isinstance(P, MDP):
            mdp = _with_reward_laws(*read_table(P))
            return mdp if keep_reward_laws else MDP(mdp.transitions, mdp.rewards)
        if P.reward_laws is None:
            return _with_mean_rewards(P.transitions, P.rewards)
        return _with_reward_laws(P.transitions, P.reward_laws.probabilities, P.reward_laws.values)
    if R is None:
        raise InputError(
            "R is missing. Pass transitions (S, A, S) with rewards (S, A), "
            "or an environment such as gymnasium.make('FrozenLake-v1')."
        )
    if reward_values is None:
        return _with_mean_rewards(P, R)
    return _with_reward_laws(P, R, reward_values)


def under_policy(mdp: MDP, policy: Any) -> MDP:
    """The one-action MDP whose transitions and rewards are averaged under `policy`.

    The policy is (S, A) probabilities, or (S,) actions.
    """
    states, actions = mdp.rewards.shape
    if np.ndim(policy) == 1:
        chosen = checks.indices(policy, "policy", states)
        if chosen.max() >= actions:
            raise InputError(f"policy takes action {chosen.max()}. Use 0 to {actions - 1}.")
        weights = np.eye(actions)[chosen]
    else:
        weights = checks.probabilities(policy, "policy", "S, A")
        checks.require_shape(weights, "policy", (states, actions), "states by actions")

    def average(table: Floats) -> Floats:
        return np.expand_dims(np.einsum("sa,sa...->s...", weights, table), 1)

    laws = mdp.reward_laws
    return MDP(
        average(mdp.transitions),
        average(mdp.rewards),
        None if laws is None else RewardLaws(laws.values, average(laws.probabilities)),
    )


def _transitions(P: Any) -> Floats:
    array = checks.finite_array(P, "P", "S, A, S")
    if array.shape[0] != array.shape[2]:
        raise InputError(
            f"P has shape {array.shape}. It must be (S, A, S): state, action, next state. "
            "If actions come first, pass P.transpose(1, 0, 2)."
        )
    return checks.probabilities(array, "P", "S, A, S")


def _with_mean_rewards(P: Any, R: Any) -> MDP:
    transitions, rewards = _transitions(P), checks.finite_array(R, "R", "S, A")
    checks.require_shape(rewards, "R", transitions.shape[:2], "states by actions, as in P")
    return MDP(transitions, rewards)


def _with_reward_laws(P: Any, R: Any, reward_values: Any) -> MDP:
    transitions = _transitions(P)
    values = checks.finite_array(reward_values, "reward_values", "K")
    laws = checks.probabilities(R, "R", "S, A, K")
    shape = (*transitions.shape[:2], len(values))
    checks.require_shape(laws, "R", shape, "states by actions by reward values")
    return MDP(transitions, laws @ values, RewardLaws(values, laws))
