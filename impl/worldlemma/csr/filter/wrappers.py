"""Gymnasium wrappers that give any agent the causal state in place of the observation."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from worldlemma._core.errors import InputError
from worldlemma.csr.checks import Array
from worldlemma.csr.filter.causal_state import CausalStateFilter
from worldlemma.csr.filter.online import Tracker
from worldlemma.csr.filter.spaces import Layout

_FOR_SB3 = (
    "For a Stable-Baselines3 VecEnv use worldlemma.sb3.VecCausalState, which keeps one filter for "
    "each of its environments to share."
)


class CausalStateWrapper(
    gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs
):
    """Observations become the filter's features. Rewards are denoised if it knows their noise.

    A Dict keeps its keys, denoised in their own units, and gains the key "memory".

    Args:
        env: Observes vectors or discrete values, alone or in a Dict or Tuple. NaN is missing.
        filter: Used in place, not copied.
        learn: Whether to train the filter on the episodes that pass (Algorithm 1). By default an
            untrained filter learns, and so does one that was saved while learning. Any other is
            frozen.
        warmup: Steps to gather before the first training.
        updates_per_step: Gradient steps for each environment step after that.
        capacity: Steps of raw experience to keep.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        filter: CausalStateFilter,
        *,
        learn: bool | None = None,
        warmup: int = 2000,
        updates_per_step: float = 0.075,
        capacity: int = 1_000_000,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"Got a {type(env).__name__}, not a single Gymnasium environment. For a vector "
                f"environment use VectorCausalStateWrapper. {_FOR_SB3}"
            )
        options: dict[str, Any] = {
            "learn": learn,
            "warmup": warmup,
            "updates_per_step": updates_per_step,
            "capacity": capacity,
        }
        self._tracker = Tracker(filter, Layout.of(env), 1, **options)
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, filter=filter, _disable_deepcopy=True, **options
        )
        gymnasium.Wrapper.__init__(self, env)
        self.filter = filter
        self.observation_space = self._tracker.space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._tracker.begin([0], [observation])[0], info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        seen, rewards = self._tracker.advance([0], [action], [observation], [reward])
        return seen[0], float(rewards[0]), terminated, truncated, info


class VectorCausalStateWrapper(VectorWrapper):
    """`CausalStateWrapper` for a vector environment: one batched filter, under any autoreset mode.

    With same-step autoreset, `info["final_obs"]` holds the features of the last observation.
    """

    def __init__(
        self,
        env: VectorEnv,
        filter: CausalStateFilter,
        *,
        learn: bool | None = None,
        warmup: int = 2000,
        updates_per_step: float = 0.075,
        capacity: int = 1_000_000,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise InputError(
                f"Got a {type(env).__name__}, not a Gymnasium vector environment. For a single "
                f"environment use CausalStateWrapper. {_FOR_SB3}"
            )
        self._tracker = Tracker(
            filter,
            Layout.of(env),
            env.num_envs,
            learn=learn,
            warmup=warmup,
            updates_per_step=updates_per_step,
            capacity=capacity,
        )
        super().__init__(env)
        self.filter = filter
        self.single_observation_space = self._tracker.space
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        # Vector environments of one class share `metadata`, so the last one built sets its mode.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._seen: dict[int, Any] = {}
        self._restarting = np.zeros(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Read first: the environment removes the mask from `options`.
        mask = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        batch, info = self.env.reset(seed=seed, options=options)
        self._begin(mask, list(iterate(self.env.observation_space, batch)))
        self._restarting[mask] = False
        return self._batch(), info

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        batch, paid, terminated, truncated, info = self.env.step(actions)
        observations = list(iterate(self.env.observation_space, batch))
        ended, rewards = np.logical_or(terminated, truncated), np.zeros(self.num_envs)
        replaced = ended & (self._mode == AutoresetMode.SAME_STEP)

        if rows := np.flatnonzero(~self._restarting).tolist():
            taken = list(iterate(self.env.action_space, actions))
            reached = [info["final_obs"][i] if replaced[i] else observations[i] for i in rows]
            seen, rewards[rows] = self._tracker.advance(
                rows, [taken[row] for row in rows], reached, [paid[row] for row in rows]
            )
            self._seen.update(zip(rows, seen, strict=True))
        if replaced.any():
            info = {**info, "final_obs": np.full(self.num_envs, None, object)}
            for row in np.flatnonzero(replaced).tolist():
                info["final_obs"][row] = self._seen[row]
        self._begin(self._restarting | replaced, observations)
        self._restarting = ended & (self._mode == AutoresetMode.NEXT_STEP)
        return self._batch(), rewards, terminated, truncated, info

    def _begin(self, mask: Array, observations: list[Any]) -> None:
        if rows := np.flatnonzero(mask).tolist():
            seen = self._tracker.begin(rows, [observations[row] for row in rows])
            self._seen.update(zip(rows, seen, strict=True))

    def _batch(self) -> Any:
        space, rows = self.single_observation_space, range(self.num_envs)
        batch: Any = create_empty_array(space, len(rows))
        return concatenate(space, [self._seen[row] for row in rows], batch)
