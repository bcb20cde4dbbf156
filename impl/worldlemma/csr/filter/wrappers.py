"""Gymnasium wrappers that give any agent the causal state in place of the observation."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate

from worldlemma._core.errors import InputError
from worldlemma.csr.checks import Array
from worldlemma.csr.filter.causal_state import CausalStateFilter
from worldlemma.csr.filter.online import Tracker


class CausalStateWrapper(
    gymnasium.Wrapper[Array, Any, Array, Any], gymnasium.utils.RecordConstructorArgs
):
    """Observations become the filter's features. Rewards are denoised if it knows their noise.

    Args:
        env: Has vector observations.
        filter: Used in place, not copied.
        learn: Whether to train the filter on the episodes that pass (Algorithm 1). By default an
            untrained filter learns and a trained one is frozen.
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
        if isinstance(env, VectorEnv):
            raise InputError("This is a vector environment. Use VectorCausalStateWrapper.")
        options: dict[str, Any] = {
            "learn": learn,
            "warmup": warmup,
            "updates_per_step": updates_per_step,
            "capacity": capacity,
        }
        self._tracker = Tracker(filter, env.observation_space, env.action_space, 1, **options)
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, filter=filter, _disable_deepcopy=True, **options
        )
        gymnasium.Wrapper.__init__(self, env)
        self.filter = filter
        self.observation_space = _feature_space(filter)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._tracker.begin([0], np.asarray(observation)[None])[0], info

    def step(self, action: Any) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        features, rewards = self._tracker.advance(
            [0], [action], np.asarray(observation)[None], np.array([float(reward)])
        )
        return features[0], float(rewards[0]), terminated, truncated, info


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
            raise InputError("This is not a Gymnasium vector environment. Use CausalStateWrapper.")
        self._tracker = Tracker(
            filter,
            env.single_observation_space,
            env.single_action_space,
            env.num_envs,
            learn=learn,
            warmup=warmup,
            updates_per_step=updates_per_step,
            capacity=capacity,
        )
        super().__init__(env)
        self.filter = filter
        self.single_observation_space = _feature_space(filter)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        # Vector environments of one class share `metadata`, so the last one built sets its mode.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._features = np.zeros((env.num_envs, filter.feature_dim), np.float32)
        self._restarting = np.zeros(env.num_envs, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        # Read first: the environment removes the mask from `options`.
        mask = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        observations, info = self.env.reset(seed=seed, options=options)
        self._begin(mask, observations)
        self._restarting[mask] = False
        return self._features.copy(), info

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        ended = np.logical_or(terminated, truncated)
        replaced = ended & (self._mode == AutoresetMode.SAME_STEP)
        reached, rewards = np.array(observations), np.array(rewards, np.float64)
        for row in np.flatnonzero(replaced):
            reached[row] = info["final_obs"][row]

        if rows := np.flatnonzero(~self._restarting).tolist():
            taken = list(iterate(self.env.action_space, actions))
            self._features[rows], rewards[rows] = self._tracker.advance(
                rows, [taken[row] for row in rows], reached[rows], rewards[rows]
            )
        if replaced.any():
            info = {**info, "final_obs": np.full(self.num_envs, None, object)}
            for row in np.flatnonzero(replaced):
                info["final_obs"][row] = self._features[row].copy()
        self._begin(self._restarting | replaced, observations)
        self._restarting = ended & (self._mode == AutoresetMode.NEXT_STEP)
        return self._features.copy(), rewards, terminated, truncated, info

    def _begin(self, mask: Array, observations: Array) -> None:
        if rows := np.flatnonzero(mask).tolist():
            self._features[rows] = self._tracker.begin(rows, np.asarray(observations)[rows])


def _feature_space(filter: CausalStateFilter) -> Box:
    return Box(-np.inf, np.inf, (filter.feature_dim,), np.float32)
