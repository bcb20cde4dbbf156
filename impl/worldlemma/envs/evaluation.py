"""Measuring against the clean values, which only the experimenter sees."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError
from worldlemma.envs.tasks import make_env
from worldlemma.envs.wrappers import Env

_SIDE_BY_SIDE = 10  # episodes that share each call of the policy; a robot takes about 30 MB


class Policy(Protocol):
    """Acts in several episodes at once. It is given noisy observations and nothing else."""

    def reset(self, count: int) -> None:
        """Forget the past: `count` episodes are about to begin."""

    def act(self, observations: NDArray[np.float32]) -> NDArray[np.float32]:
        """Actions (count, A) for observations (count, D). An ended episode repeats its last."""


def require_whole(value: Any, name: str, lowest: int = 0) -> None:
    """Refuse anything but a whole number, `lowest` or more."""
    if not isinstance(value, Integral) or int(value) < lowest:
        raise InputError(f"{name} is {value!r}. It must be a whole number, at least {lowest}.")


def _episode_seeds(seed: int, episodes: int) -> list[int]:
    require_whole(seed, "seed")
    require_whole(episodes, "episodes", 1)
    return [int(word) for word in np.random.SeedSequence(seed).generate_state(episodes)]


def evaluate(
    policy: Policy,
    task: str,
    *,
    noise: ArrayLike = 0.0,
    episodes: int = 10,
    seed: int = 0,
    **options: Any,
) -> NDArray[np.float64]:
    """The clean return of each episode, earned from observations with noise of this level.

    One seed gives the same starting states, noise and distractors to every policy. `options`
    go to `make_env`: `distractors`, `spikes` and `gaps` among them.
    """
    seeds = _episode_seeds(seed, episodes)
    returns: list[float] = []
    with ExitStack() as stack:
        envs = [
            stack.enter_context(make_env(task, noise=noise, reward_noise=0.0, **options))
            for _ in seeds[:_SIDE_BY_SIDE]
        ]
        for start in range(0, episodes, _SIDE_BY_SIDE):
            group = seeds[start : start + _SIDE_BY_SIDE]
            returns += _play(policy, envs[: len(group)], group)
    return np.array(returns)


def _play(policy: Policy, envs: Sequence[Env], seeds: Sequence[int]) -> list[float]:
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    returns, running = [0.0] * len(envs), set(range(len(envs)))
    wanted = (len(envs), *(envs[0].action_space.shape or ()))
    policy.reset(len(envs))
    while running:
        actions = np.asarray(policy.act(np.stack(observations)))
        if actions.shape != wanted or not np.isfinite(actions).all():
            raise InputError(
                f"The policy gave actions of shape {actions.shape}. "
                f"They must be finite and of shape {wanted}."
            )
        for index in sorted(running):
            observations[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            returns[index] += float(reward)
            if terminated or truncated:
                running.remove(index)
    return returns


@dataclass(frozen=True)
class Rollout:
    """One episode of T steps. Action t follows observation t and earns reward t."""

    observations: NDArray[np.float32]
    """(T, D), noisy."""
    actions: NDArray[np.float32]
    """(T, A)."""
    rewards: NDArray[np.float32]
    """(T,), noisy."""
    clean_observations: NDArray[np.float32]
    """(T, D): for scoring a denoiser, never for training it."""
    clean_rewards: NDArray[np.float32]
    """(T,): likewise."""


def random_rollouts(
    task: str, *, episodes: int, noise: ArrayLike = 0.0, seed: int = 0, **options: Any
) -> list[Rollout]:
    """Episodes under uniformly random actions, beside their clean values.

    The clean values come from a noiseless twin that gets the same seed and actions. `options`
    go to `make_env`.
    """
    seeds = _episode_seeds(seed, episodes)
    twin_options: dict[str, Any] = options | {"reward_noise": 0.0, "spikes": 0.0, "gaps": 0.0}
    with (
        closing(make_env(task, noise=noise, **options)) as env,
        closing(make_env(task, **twin_options)) as twin,
    ):
        env.action_space.seed(seed)
        return [_roll_out(env, twin, episode_seed) for episode_seed in seeds]


def _roll_out(env: Env, twin: Env, seed: int) -> Rollout:
    noisy, clean = env.reset(seed=seed)[0], twin.reset(seed=seed)[0]
    rows = []
    while True:
        action = env.action_space.sample()
        next_noisy, reward, terminated, truncated, _ = env.step(action)
        next_clean, clean_reward, *_ = twin.step(action)
        rows.append((noisy, action, reward, clean, clean_reward))
        if terminated or truncated:
            return Rollout(*(np.array(column, np.float32) for column in zip(*rows, strict=True)))
        noisy, clean = next_noisy, next_clean
