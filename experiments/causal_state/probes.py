"""What a linear probe reads from the features: under poor rewards, and of a cue."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np

from worldlemma.csr import CausalStateFilter, collect_episodes
from worldlemma.csr.checks import Array
from worldlemma.csr.relevance.series import ridge
from worldlemma.envs import Distractors, make_env

_STEPS = 4000  # to fit the filter; as many again to fit the probe, and to test it
_PLAIN = {"drop_distractors": False, "recall_cues": False}

REWARDS: dict[str, tuple[Callable[[Array], Array], int]] = {
    "Constant, with distractors": (np.ones_like, 8),
    "1 within 0.5 of upright": (lambda angle: 1.0 * (np.abs(angle) < 0.5), 0),
    "1 within 0.5 of upright, with distractors": (lambda angle: 1.0 * (np.abs(angle) < 0.5), 8),
    "1 within 0.1 of upright, with distractors": (lambda angle: 1.0 * (np.abs(angle) < 0.1), 8),
}
"""The reward of each angle, and the number of slow distractors and of periodic ones."""

CUES = {"RepeatPreviousEasy": 3, "RepeatPreviousHard": 63, "RepeatFirstEasy": None}
"""POPGym's tasks, and how many steps ago the rewarded card was shown. None is the first card."""


def _read_out(features: list[Array], targets: list[Array]) -> tuple[Array, Array]:
    """Least squares on the first half of the episodes. Gives the other half's guesses and truth."""
    half = len(features) // 2
    x, y, new, truth = (
        np.concatenate(each[part], dtype=float)
        for part in (slice(half), slice(half, None))
        for each in (features, targets)
    )
    centre, scale = x.mean(0), x.std(0) + 1e-6
    return (new - centre) / scale @ ridge((x - centre) / scale, y)[0] + y.mean(0), truth


def _both(env: gymnasium.Env[Any, Any], **options: Any) -> dict[str, CausalStateFilter]:
    return {
        name: CausalStateFilter.for_env(env, bisimulation=False, **options, **switches)
        for name, switches in (("default", {}), ("plain", _PLAIN))
    }


def measure_rewards(case: str, seed: int) -> dict[str, Any]:
    """R² of the pendulum's hidden speed, with the selection and the cues on and off."""
    reward, count = REWARDS[case]
    distractors = Distractors(slow=count, periodic=count, seed=seed)
    env = make_env("Pendulum-P", noise=0.1, distractors=distractors)
    # The same seed gives the same actions and states, whatever is seen of them.
    seen, actions, _ = collect_episodes(env, 3 * _STEPS, seed=seed)
    states = collect_episodes(make_env("Pendulum"), 3 * _STEPS, seed=seed)[0]
    first = len(seen) // 3
    rewards = [reward(np.arctan2(each[:-1, 1], each[:-1, 0])) for each in states[:first]]
    found: dict[str, Any] = {"rewarded": float(np.mean(rewards))}
    for name, causal in _both(env, noise_std=0.1, seed=seed).items():
        causal.fit(seen[:first], actions[:first], rewards)
        features = causal.encode(seen[first:], actions[first:])
        guess, truth = _read_out(features, [each[:, 2:] for each in states[first:]])
        found[name] = float(1 - np.mean((guess - truth) ** 2) / truth.var())
        found[f"{name}_sources"] = len(causal.relevance().basis)
    return found


def measure_cue(task: str, seed: int) -> dict[str, Any]:
    """How often the probe names the rewarded card, at the steps where one is rewarded."""
    env, delay = getattr(import_module("popgym.envs"), task)(), CUES[task]
    experience = collect_episodes(env, _STEPS, seed=seed)
    seen, actions = (each[:-1] for each in collect_episodes(env, 2 * _STEPS, seed=seed + 1000)[:2])
    cards = [rows[:1].repeat(len(rows), 0) if delay is None else rows[:-delay] for rows in seen]
    found = {}
    for name, causal in _both(env, seed=seed).items():
        features = causal.fit(*experience).encode(seen, actions)
        guess, truth = _read_out([each[delay:] for each in features], cards)
        found[name] = float(np.mean(guess.argmax(1) == truth.argmax(1)))
    return found
