"""MDPs with an encoder and a latent model, and MDPs that are Lipschitz in a metric."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.abstraction import Abstraction
from worldlemma_spec.mdp import FiniteMDP
from worldlemma_spec.outcome import Array
from worldlemma_spec.strategies.laws import lattice, masses
from worldlemma_spec.strategies.mdps import (
    duplicated_mdps,
    garnet_mdps,
    partitions,
    perturbed_models,
    state_weights,
)
from worldlemma_spec.transport import euclidean_distances

__all__ = [
    "MetricMDP",
    "abstractions",
    "close_abstractions",
    "distinct_points",
    "exact_abstractions",
    "lipschitz_mdps",
]


@st.composite
def distinct_points(draw: st.DrawFn, count: int, *, max_dimension: int = 2) -> Array:
    """Points of shape (count, D) that differ by at least ¼ in their first coordinate."""
    points = draw(lattice((count, draw(st.integers(1, max_dimension))), 0, 7)) / 4
    points[:, 0] = np.cumsum(points[:, 0] + 0.25)
    return points[draw(st.permutations(range(count)))]


@st.composite
def abstractions(draw: st.DrawFn, *, max_states: int = 5, max_gamma: float = 0.99) -> Abstraction:
    """MDPs with a choice of actions, seen through an encoder that merges states.

    The model is a weighted mean over each cell, and is sometimes perturbed as a learned one is.
    Most such cases lose so much that their bounds are trivial, so a third, and the simplest, are
    `close_abstractions`.
    """
    if max_states >= 4 and draw(st.integers(0, 2)) == 0:
        return draw(close_abstractions(max_states=max_states, max_gamma=max_gamma))
    mdp = draw(garnet_mdps(max_states=max_states, max_gamma=max_gamma).filter(_has_a_choice))
    labels = draw(partitions(mdp.states))
    points = draw(distinct_points(int(labels.max()) + 1))
    case = Abstraction.averaged(mdp, labels, points, draw(state_weights(mdp.states)))
    if draw(st.booleans()):
        return replace(case, model=draw(perturbed_models(case.model, min_error=2**-3)))
    return case


@st.composite
def exact_abstractions(draw: st.DrawFn) -> Abstraction:
    """Encoders that merge only copies of one state, with the model that has no error."""
    mdp, labels, original = draw(duplicated_mdps())
    return Abstraction(mdp, labels, draw(distinct_points(original.states)), original)


@st.composite
def close_abstractions(
    draw: st.DrawFn, *, max_states: int = 6, max_gamma: float = 0.99
) -> Abstraction:
    """Encoders that lose a little value, and whose bounds beat the trivial one.

    Each state has two copies, which share a latent, and each action has two. Either copy of a
    state earns a small bonus for its own copy of the action, so no latent policy earns both.
    """
    small = draw(garnet_mdps(max_states=max_states // 2, max_actions=2, max_gamma=max_gamma))
    bonus = draw(st.sampled_from([2.0**-6, 2.0**-9]))
    rewards = small.rewards.repeat(2, 0).repeat(2, 1) / 2
    rewards[-2:] += 0.5  # so that the range of values dwarfs the bonus in the simplest case too
    rewards += bonus * np.kron(np.ones_like(small.rewards), np.eye(2))
    moves = small.transitions.repeat(2, 0).repeat(2, 1).repeat(2, 2) / 2
    mdp = FiniteMDP(moves, rewards, small.gamma)
    labels = np.arange(mdp.states) // 2
    points = draw(distinct_points(small.states))
    return Abstraction.averaged(mdp, labels, points, draw(state_weights(mdp.states)))


class MetricMDP(NamedTuple):
    """An MDP, and the distances (S, S) between its states."""

    mdp: FiniteMDP
    distances: Array


@st.composite
def lipschitz_mdps(draw: st.DrawFn, *, max_states: int = 4) -> MetricMDP:
    """MDPs with γ L_P < 1: a kernel that ignores the state, blended with a little of any other."""
    mdp = draw(garnet_mdps(max_states=max_states, max_actions=2))
    distances = euclidean_distances(draw(distinct_points(mdp.states)))
    steepest = distances.max() / distances[distances > 0].min()  # no kernel's L_P is larger
    blend = min(1, draw(st.sampled_from([0.5, 0.9, 0.99])) / (mdp.gamma * steepest))
    transitions = blend * mdp.transitions + (1 - blend) * draw(masses(mdp.states))
    return MetricMDP(replace(mdp, transitions=transitions), distances)


def _has_a_choice(mdp: FiniteMDP) -> bool:
    return mdp.actions > 1
