"""What a filter's first review drops on simulated tasks, after random play."""

from __future__ import annotations

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from experiments.causal_state.planted import tally
from worldlemma.csr import CausalStateFilter, collect_episodes
from worldlemma.envs import Distractors, make_env

_NOISE = 0.1


class Case(NamedTuple):
    task: str
    steps: int
    """The warm-up of `worldlemma train` on such a task."""
    distracted: bool = True
    mixed: bool = False
    faulty: bool = False


_ROBOTS = [f"{body}-{view}" for body in ("Hopper", "Walker", "Ant") for view in "PV"]
CASES = {
    **{f"{task}, no distractors": Case(task, 5000, distracted=False) for task in _ROBOTS},
    "Hopper-P": Case("Hopper-P", 5000),
    "Hopper-P, mixed": Case("Hopper-P", 5000, mixed=True),
    "Pendulum-V": Case("Pendulum-V", 2000),
    "Pendulum-P, 3% spikes, 10% missing": Case("Pendulum-P", 2000, faulty=True),
    "The same, mixed": Case("Pendulum-P", 2000, mixed=True, faulty=True),
    "LunarLander: discrete actions, two flags": Case("LunarLander-v3", 2000),
    "CartPole: constant rewards": Case("CartPole-v1", 2000),
}


def measure(name: str, seed: int) -> dict[str, Any]:
    """A task's own channels count as mattering, even those that never move."""
    case, random = CASES[name], np.random.default_rng(seed)
    count = 8 * case.distracted
    distractors = Distractors(slow=count, periodic=count, seed=seed)
    with closing(make_env(case.task, noise=_NOISE, distractors=distractors)) as env:
        # The review needs the denoiser only to screen out faults, and fitting it is slow.
        causal = CausalStateFilter.for_env(env, noise_std=_NOISE, denoise_observations=case.faulty)
        seen, actions, rewards = collect_episodes(env, case.steps, seed=seed)
    size = causal.obs_dim
    rotation = stats.ortho_group.rvs(size, random_state=random) if case.mixed else np.eye(size)
    seen = [rows @ rotation.T for rows in seen]
    if case.faulty:
        seen = [_spoiled(rows, random) for rows in seen]
    causal.fit(seen, actions, rewards, updates=1)
    return tally(causal.relevance().basis @ rotation, size - distractors.count)


def _spoiled(rows: Any, random: np.random.Generator) -> Any:
    chance, sign = random.random(rows.shape), random.choice([-1, 1], rows.shape)
    rows = rows + (chance < 0.03) * sign * random.uniform(2, 8, rows.shape)
    return np.where(chance > 0.9, np.nan, rows)
