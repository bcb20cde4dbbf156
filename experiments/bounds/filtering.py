"""The value lost by merging the states that a trained filter holds close (CSR-ADM, Theorem 2).

A random MDP has four states, each in two copies whose rewards differ by up to 0.04. The filter
sees the eight as noisy one-hot vectors, in which the copies are no closer than any other pair.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from worldlemma import CausalStateFilter, bisimulation
from worldlemma_spec.mdp import FiniteMDP, Labels, abstract_mdp, optimal_values
from worldlemma_spec.outcome import Array
from worldlemma_spec.transport import euclidean_distances

GAMMA = 0.9
WEIGHTS = {"c_r": 0.1, "c_t": 0.9}
"""The filter's defaults."""
_CLASSES, _ACTIONS, _STEPS, _NOISE_STD = 4, 2, 50, 0.15
_STATES = 2 * _CLASSES


@dataclass(frozen=True)
class Trained:
    """What was learned of `mdp`: a model by counting, and distances and cells by the filter."""

    mdp: FiniteMDP
    model: FiniteMDP
    distances: Array
    labels: Labels

    @property
    def values(self) -> Array:
        """The optimal value of each state's cell, in the model."""
        return optimal_values(abstract_mdp(self.model, self.labels, 1))[self.labels]


def _random_mdp(random: np.random.Generator) -> FiniteMDP:
    one_hot = np.eye(_CLASSES)
    likely = np.stack([random.permutation(_CLASSES) for _ in range(_ACTIONS)], 1)
    moves = 0.8 * one_hot[likely] + 0.2 / _CLASSES
    rewards = random.permutation(np.linspace(0, 0.96, likely.size)).reshape(likely.shape)
    rewards = rewards.repeat(2, 0) + random.uniform(0, 0.04, (_STATES, _ACTIONS))
    return FiniteMDP(moves.repeat(2, 0).repeat(2, 2) / 2, rewards, GAMMA)


def _play(
    mdp: FiniteMDP, episodes: int, random: np.random.Generator
) -> tuple[Array, NDArray[np.int64], NDArray[np.int64]]:
    """Observations, random actions and the true states, each (episodes, steps, ...)."""
    actions = random.integers(_ACTIONS, size=(episodes, _STEPS))
    visited = [random.integers(_STATES, size=episodes)]
    for action in actions.T[:-1]:
        visited.append(random.multinomial(1, mdp.transitions[visited[-1], action]).argmax(1))
    states = np.stack(visited, 1)
    return random.normal(np.eye(_STATES)[states], _NOISE_STD), actions, states


def train(seed: int, *, episodes: int = 400, updates: int | None = None) -> Trained:
    """Fit the filter, and cut the states into four cells by their mean codes on fresh episodes."""
    random = np.random.default_rng(seed)
    mdp = _random_mdp(random)
    observations, actions, states = _play(mdp, episodes, random)
    causal = CausalStateFilter(_STATES, _ACTIONS, noise_std=_NOISE_STD, seed=seed)
    causal.fit(observations, actions, mdp.rewards[states, actions], updates=updates)
    counts = np.zeros_like(mdp.transitions)
    np.add.at(counts, (states[:, :-1], actions[:, :-1], states[:, 1:]), 1)
    model = FiniteMDP(counts / counts.sum(-1, keepdims=True), mdp.rewards, GAMMA)

    observations, actions, states = _play(mdp, 40, random)
    codes = np.asarray(causal.causal_states(observations, actions))
    distances = euclidean_distances([codes[states == state].mean(0) for state in range(_STATES)])
    cuts = (bisimulation.aggregate(distances, width) for width in np.unique(distances))
    return Trained(mdp, model, distances, next(cut for cut in cuts if cut.max() < _CLASSES))


def measure(trained: Trained) -> dict[str, float]:
    """The true error of the cells' values, and each bound on it that the product offers."""
    true, model = (
        bisimulation.as_mdp(each.transitions, each.rewards) for each in (trained.mdp, trained.model)
    )
    labels, values = trained.labels, trained.values
    theorem = bisimulation.learned_aggregation_bound(
        true, model, labels, gamma=GAMMA, learned_distances=trained.distances, **WEIGHTS
    )
    abstract = bisimulation.abstract_mdp(model, labels=labels)
    once, thrice = (
        bisimulation.certify_values(true, values, gamma=GAMMA, backups=count) for count in (1, 3)
    )
    return {
        "True error": float(np.abs(optimal_values(trained.mdp) - values).max()),
        "Trivial": once.trivial,
        "Theorem 2, corrected": theorem.bound,
        "e / (1 − γ)": bisimulation.policy_gap_bound(
            true, abstract, labels, gamma=GAMMA
        ).value_bound,
        "Certificate": once.bound,
        "Certificate, 3 backups": thrice.bound,
    }
