"""A finite POMDP, on which learned distances can be compared with the exact metric.

Six states are seen as noisy one-hot vectors. Beside them runs a distractor: a sticky chain of
three states, just as visible, that neither the actions nor the rewards have anything to do with.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import spearmanr

from worldlemma.bisimulation import bisimulation_metric
from worldlemma.csr import CausalStateFilter

Array = NDArray[Any]

STATES, ACTIONS, DISTRACTIONS = 6, 2, 3
NOISE_STD = 0.2
_STEPS = 50


def random_mdp(generator: np.random.Generator) -> tuple[Array, Array]:
    """Transitions (S, A, S), each with a likely and an unlikely outcome, and rewards (S, A)."""
    one_hot = np.eye(STATES)
    likely = np.stack([generator.permutation(STATES) for _ in range(ACTIONS)], 1)
    unlikely = generator.integers(STATES, size=(STATES, ACTIONS))
    return 0.8 * one_hot[likely] + 0.2 * one_hot[unlikely], generator.random((STATES, ACTIONS))


def _walk(transitions: Array, actions: Array, generator: np.random.Generator) -> Array:
    """The states (N, T) that the actions (N, T) lead through."""
    states = [generator.integers(len(transitions), size=len(actions))]
    for action in actions.T[:-1]:
        states.append(generator.multinomial(1, transitions[states[-1], action]).argmax(1))
    return np.stack(states, 1)


def _experience(transitions: Array, episodes: int, generator: np.random.Generator) -> list[Array]:
    actions = generator.integers(ACTIONS, size=(episodes, _STEPS))
    sticky = 0.85 * np.eye(DISTRACTIONS) + 0.15 / DISTRACTIONS
    states = _walk(transitions, actions, generator)
    distractions = _walk(sticky[:, None], 0 * actions, generator)
    clean = np.concatenate([np.eye(STATES)[states], np.eye(DISTRACTIONS)[distractions]], -1)
    return [generator.normal(clean, NOISE_STD), actions, states, distractions]


def measure(seed: int, *, episodes: int = 400, updates: int | None = None) -> dict[str, float]:
    """Compare distances between the mean codes of each (state, distractor) on fresh episodes.

    `rank_correlation` is over pairs whose states differ: the rest are at distance zero, and would
    flatter it. `distractor_share` is the mean distance of that rest over that of these pairs.
    """
    generator = np.random.default_rng(seed)
    transitions, rewards = random_mdp(generator)
    observations, actions, states, _ = _experience(transitions, episodes, generator)
    model = CausalStateFilter(  # without the selection, so that the metric alone is on trial
        STATES + DISTRACTIONS,
        ACTIONS,
        noise_std=NOISE_STD,
        seed=seed,
        drop_distractors=False,
        recall_cues=False,
    )
    model.fit(observations, actions, rewards[states, actions], updates=updates)

    observations, actions, states, distractions = _experience(transitions, 100, generator)
    cells = states * DISTRACTIONS + distractions
    left, right = np.triu_indices(STATES * DISTRACTIONS, 1)
    exact = bisimulation_metric(transitions, rewards)[left // DISTRACTIONS, right // DISTRACTIONS]
    differ = left // DISTRACTIONS != right // DISTRACTIONS

    def compare(points: Array) -> tuple[float, float, float]:
        means = np.array([points[cells == cell].mean(0) for cell in range(STATES * DISTRACTIONS)])
        distances = np.linalg.norm(means[left] - means[right], axis=1)
        correlation = spearmanr(distances[differ], exact[differ]).statistic
        usual = distances[differ].mean()
        return correlation, distances[~differ].mean() / usual, usual / exact[differ].mean()

    learned, raw = compare(model.causal_states(observations, actions)), compare(observations)
    return {
        "rank_correlation": float(learned[0]),
        "distractor_share": float(learned[1]),
        "scale": float(learned[2]),
        "raw_rank_correlation": float(raw[0]),
        "raw_distractor_share": float(raw[1]),
    }
