"""What a policy earns without looking. A result below these floors shows no use of observations.

A blind policy earns the same on a task's -P and -V views, at every noise level.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError
from worldlemma.envs.evaluation import evaluate, require_whole
from worldlemma.envs.tasks import body_of, make_env

# The best constants known, from searches such as `search_constant_action`. Walker's keeps it
# standing for a while; Ant's braces the legs.
_BEST_CONSTANTS = {
    "Pendulum": (0.0,),
    "LinearGaussian": (0.0, 0.0),
    "Hopper": (0.088, 0.117, 0.111),
    "Walker": (0.070, 0.064, -0.022, -0.007, 0.065, 0.036),
    "Ant": (0.0, 0.3, 0.0, -0.3, 0.0, -0.3, 0.0, 0.3),
}


@dataclass(frozen=True)
class _Blind:
    choose: Callable[[], ArrayLike]

    def reset(self, count: int) -> None:
        """There is no past to forget."""

    def act(self, observations: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.array([self.choose() for _ in observations], np.float32)


def _action_space(task: str, seed: int) -> Box:
    require_whole(seed, "seed")
    with closing(make_env(task)) as env:
        if not isinstance(env.action_space, Box):
            raise InputError(f"{task} has the action space {env.action_space}. A Box is needed.")
        env.action_space.seed(seed)
        return env.action_space


def random_floor(task: str, *, episodes: int = 30, seed: int = 0) -> NDArray[np.float64]:
    """Each episode's clean return under uniformly random actions."""
    return evaluate(_Blind(_action_space(task, seed).sample), task, episodes=episodes, seed=seed)


def constant_floor(
    task: str, *, episodes: int = 30, seed: int = 0, action: ArrayLike | None = None
) -> NDArray[np.float64]:
    """Each episode's clean return under one unchanging action: by default the best one known.

    For an environment that is not one of `CONTROL_TASKS`, the default is searched for.
    """
    require_whole(seed, "seed")
    constant = _BEST_CONSTANTS.get(body_of(task) or "") if action is None else action
    if constant is None:
        constant = search_constant_action(task, seed=seed + 1)
    return evaluate(_Blind(lambda: constant), task, episodes=episodes, seed=seed)


def search_constant_action(task: str, *, tries: int = 150, seed: int = 0) -> NDArray[np.float32]:
    """The best of the zero action and `tries` random constants, of sizes from 3% to the limit.

    Each round keeps the better third and doubles the episodes. The winner's score here is biased
    upwards, so measure it with `constant_floor` and another seed.
    """
    space, random = _action_space(task, seed), np.random.default_rng(seed)
    candidates: list[NDArray[np.floating]] = [np.zeros(space.shape)]
    candidates += [space.sample() * 10 ** random.uniform(-1.5, 0) for _ in range(tries)]
    episodes = 1
    while len(candidates) > 1:
        scores = [constant_floor(task, episodes=episodes, seed=seed, action=a) for a in candidates]
        ranking = np.argsort(-np.mean(scores, axis=1))
        candidates = [candidates[index] for index in ranking[: max(1, len(ranking) // 3)]]
        episodes *= 2
    return candidates[0].astype(np.float32)
