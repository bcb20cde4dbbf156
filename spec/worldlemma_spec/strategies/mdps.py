"""Finite MDPs, and the policies, partitions and imperfect models that go with them.

Rewards lie in [0, 1]. A failing case shrinks towards two states, one action, certain moves
and zero rewards. `dyadic` is passed on to `masses`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.mdp import FiniteMDP, Labels
from worldlemma_spec.outcome import Array
from worldlemma_spec.strategies.laws import fold, lattice, masses

__all__ = [
    "Duplicated",
    "deterministic_mdps",
    "duplicated_mdps",
    "finite_mdps",
    "garnet_mdps",
    "partitions",
    "perturbed_models",
    "policies",
    "reward_law_mdps",
    "sparse_reward_mdps",
    "state_weights",
]

_DISCOUNTS = (0.5, 0.25, 0.75, 0.9, 0.99)
_SIXTEENTHS = st.integers(0, 16)


def finite_mdps(
    *,
    max_states: int = 5,
    max_actions: int = 3,
    max_gamma: float = 0.9,
    reward_laws: bool = False,
    dyadic: bool = True,
) -> st.SearchStrategy[FiniteMDP]:
    """MDPs of every kind in this module. Rewards are certain unless `reward_laws` is set."""
    garnets = garnet_mdps(
        max_states=max_states, max_actions=max_actions, max_gamma=max_gamma, dyadic=dyadic
    )
    originals = garnet_mdps(
        max_states=max(2, max_states - 2), max_actions=max_actions, max_gamma=max_gamma
    )
    kinds = [
        garnets,
        deterministic_mdps(max_states=max_states, max_actions=max_actions, max_gamma=max_gamma),
        sparse_reward_mdps(garnets),
        duplicated_mdps(originals, max_states=max_states).map(lambda case: case.mdp),
    ]
    return st.one_of([*kinds, reward_law_mdps(garnets)] if reward_laws else kinds)


@st.composite
def garnet_mdps(
    draw: st.DrawFn,
    *,
    max_states: int = 5,
    max_actions: int = 3,
    max_branching: int = 4,
    max_gamma: float = 0.9,
    dyadic: bool = True,
) -> FiniteMDP:
    """Each action leads to at most `max_branching` states, with random chances and rewards."""
    action = st.tuples(masses(max_states, max_support=max_branching, dyadic=dyadic), _SIXTEENTHS)
    actions = draw(st.integers(1, max_actions))
    states = draw(st.lists(st.tuples(*[action] * max_actions), min_size=2, max_size=max_states))
    moves = np.array([[law for law, _ in state[:actions]] for state in states])
    rewards = np.array([[paid / 16 for _, paid in state[:actions]] for state in states])
    gamma = draw(st.sampled_from([g for g in _DISCOUNTS if g < max_gamma] + [max_gamma]))
    return FiniteMDP(fold(moves, len(states)), rewards, gamma)


def deterministic_mdps(
    *, max_states: int = 5, max_actions: int = 3, max_gamma: float = 0.9
) -> st.SearchStrategy[FiniteMDP]:
    """Each action leads to one state: cycles, chains and absorbing states."""
    return garnet_mdps(
        max_states=max_states, max_actions=max_actions, max_branching=1, max_gamma=max_gamma
    )


@st.composite
def sparse_reward_mdps(
    draw: st.DrawFn, base: st.SearchStrategy[FiniteMDP] | None = None
) -> FiniteMDP:
    """MDPs with the moves of `base`, in which one action in one state pays 1 and the rest 0."""
    mdp = draw(garnet_mdps() if base is None else base)
    rewards = np.zeros_like(mdp.rewards)
    rewards.flat[draw(st.integers(0, rewards.size - 1))] = 1
    return FiniteMDP(mdp.transitions, rewards, mdp.gamma)


@st.composite
def reward_law_mdps(draw: st.DrawFn, base: st.SearchStrategy[FiniteMDP] | None = None) -> FiniteMDP:
    """MDPs with the moves of `base`, whose rewards are random on {0, ¼, ½, 1}."""
    mdp = draw(garnet_mdps() if base is None else base)
    probs = draw(_laws((mdp.states, mdp.actions), masses(4, max_support=3)))
    return FiniteMDP.with_reward_laws(mdp.transitions, [0, 0.25, 0.5, 1], probs, mdp.gamma)


class Duplicated(NamedTuple):
    """`mdp` is `original` with some states copied: state s is a copy of `labels[s]`."""

    mdp: FiniteMDP
    labels: Labels
    original: FiniteMDP


@st.composite
def duplicated_mdps(
    draw: st.DrawFn, base: st.SearchStrategy[FiniteMDP] | None = None, *, max_states: int = 6
) -> Duplicated:
    """MDPs with exactly bisimilar states, made by copying states of `base`.

    Each move splits its mass among the copies in its own way, so copies have different
    next-state laws. For nearly bisimilar states, pass the result to `perturbed_models`.
    """
    original = draw(garnet_mdps(max_states=3) if base is None else base)
    room = max(0, max_states - original.states)
    copied = draw(
        st.lists(st.integers(0, original.states - 1), min_size=min(1, room), max_size=room)
    )
    labels = np.array([*range(original.states), *copied])
    transitions = original.transitions[labels][..., labels]
    for state in sorted(set(copied)):
        copies = labels == state
        shares = _laws((len(labels), original.actions), masses(int(copies.sum())))
        transitions[..., copies] *= draw(shares)
    probs = None if original.reward_probs is None else original.reward_probs[labels]
    rewards = original.rewards[labels]
    mdp = replace(original, transitions=transitions, rewards=rewards, reward_probs=probs)
    return Duplicated(mdp, labels, original)


@st.composite
def perturbed_models(draw: st.DrawFn, mdp: FiniteMDP, *, min_error: float = 2**-16) -> FiniteMDP:
    """Imperfect models of `mdp`: (1 − e) times the truth plus e times another MDP.

    Transitions and rewards each have their own e, a power of two from ½ down to `min_error`.
    """
    errors = st.integers(1, int(-np.log2(min_error))).map(lambda power: 2.0**-power)
    shape = mdp.states, mdp.actions

    def mix(truth: Array, others: st.SearchStrategy[Array]) -> Array:
        return truth + draw(errors) * (draw(others) - truth)

    transitions = mix(mdp.transitions, _laws(shape, masses(mdp.states, max_support=2)))
    if mdp.reward_probs is None:
        rewards = mix(mdp.rewards, lattice(shape, 0, 4).map(lambda quarters: quarters / 4))
        return FiniteMDP(transitions, rewards, mdp.gamma)
    values, probs = mdp.reward_laws
    probs = mix(probs, _laws(shape, masses(len(values), max_support=2)))
    return FiniteMDP.with_reward_laws(transitions, values, probs, mdp.gamma)


def policies(mdp: FiniteMDP) -> st.SearchStrategy[Array]:
    """Policies of shape (S, A), deterministic and not."""
    rows = masses(mdp.actions, max_support=1) | masses(mdp.actions)
    return _laws((mdp.states,), rows)


def partitions(states: int) -> st.SearchStrategy[Labels]:
    """The cell of each state, shape (S,), numbered from 0 with no cell empty."""
    cells = lattice((states,), 0, max(0, states - 2))  # fewer cells than states: some must merge
    return cells.map(lambda labels: np.unique(labels, return_inverse=True)[1])


def state_weights(states: int) -> st.SearchStrategy[Array]:
    """Positive weights ξ of shape (S,), from equal to skewed by a factor of 1024."""
    return lattice((states,), 0, 5).map(lambda powers: 4**powers)


def _laws(shape: tuple[int, ...], law: st.SearchStrategy[Array]) -> st.SearchStrategy[Array]:
    """One law for each entry of `shape`, along a last axis."""
    return st.tuples(*[law] * int(np.prod(shape))).map(lambda rows: np.reshape(rows, (*shape, -1)))
