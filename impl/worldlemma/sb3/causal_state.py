"""The causal-state filter for Stable-Baselines3.

    env = VecCausalState(make_vec_env("Pendulum-v1", 8, vec_env_cls=SubprocVecEnv))
    model = PPO("MlpPolicy", env).learn(100_000, EvalCallback(env.frozen(other_envs)))
    model.save("agent")                                 # the filter is in the file
    model = load(PPO, "agent", make_vec_env("Pendulum-v1", 8))

A policy is useless without the filter that it was trained behind. Stable-Baselines3 stores the
observation space in every model that it saves, so the wrapper's space carries the filter. Its own
callbacks then need no replacement, and no way of saving a model can leave the filter out.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, unwrap_vec_normalize

from worldlemma._core.errors import InputError
from worldlemma.csr.checks import Array
from worldlemma.csr.filter.causal_state import CausalStateFilter
from worldlemma.csr.filter.online import Tracker
from worldlemma.csr.filter.spaces import Layout

Algorithm = TypeVar("Algorithm", bound=BaseAlgorithm)


class VecCausalState(VecEnvWrapper):
    """One filter, in the main process, for all the environments of a `VecEnv`.

    Observations become the filter's features, `terminal_observation` included. A Dict keeps its
    keys and gains "memory". Rewards are denoised if the filter knows their noise.

    Args:
        venv: Any `VecEnv`, with workers or without.
        filter: Used in place, not copied. By default a new one, with its default settings.
        training: Whether the filter learns. It can be set later, as on `VecNormalize`. By default
            an untrained filter learns, and so does one that was saved while learning.
        warmup: Steps to gather before the first training.
        updates_per_step: Gradient steps for each environment step after that.
        capacity: Steps of raw experience to keep.
    """

    def __init__(
        self,
        venv: VecEnv,
        filter: CausalStateFilter | None = None,
        *,
        training: bool | None = None,
        warmup: int = 2000,
        updates_per_step: float = 0.075,
        capacity: int = 1_000_000,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise InputError(
                f"Got a {type(venv).__name__}, not a Stable-Baselines3 VecEnv. "
                "Make one with make_vec_env, or DummyVecEnv([lambda: env])."
            )
        if (normalizer := unwrap_vec_normalize(venv)) is not None and normalizer.norm_obs:
            raise InputError(
                "VecNormalize changes the observations' units as it learns, and the filter needs "
                "them fixed. Pass norm_obs=False: the filter standardises its features."
            )
        self.filter = CausalStateFilter.for_env(venv) if filter is None else filter
        options: dict[str, Any] = {
            "warmup": warmup,
            "updates_per_step": updates_per_step,
            "capacity": capacity,
        }
        self._tracker = Tracker(
            self.filter, Layout.of(venv), venv.num_envs, learn=training, **options
        )
        super().__init__(venv, _carrying(self._tracker.space, _Cargo(self.filter, options)))
        self._actions = self._observations = self._rewards = np.zeros(0)

    @property
    def training(self) -> bool:
        return self._tracker.learn

    @training.setter
    def training(self, value: bool) -> None:
        self._tracker.learn = value

    def frozen(self, venv: VecEnv) -> VecCausalState:
        """Other environments behind this very filter, for evaluation. They teach it nothing."""
        return VecCausalState(venv, self.filter, training=False)

    def get_original_obs(self) -> Any:
        """The latest observations, as the environments gave them."""
        return copy.deepcopy(self._observations)

    def get_original_reward(self) -> Array:
        """The latest rewards, as the environments gave them."""
        return self._rewards.copy()

    def reset(self) -> Any:
        self._observations = batch = self.venv.reset()  # type: ignore[assignment]
        rows = range(self.num_envs)
        return _stacked(self._tracker.begin(rows, [_row(batch, row) for row in rows]))

    def step_async(self, actions: Array) -> None:
        self._actions = np.array(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> tuple[Any, Array, Array, list[dict[str, Any]]]:
        batch, self._rewards, dones, infos = self.venv.step_wait()
        self._observations = batch  # type: ignore[assignment]
        rows, ended, infos = range(self.num_envs), np.flatnonzero(dones).tolist(), list(infos)
        reached = [_row(batch, row) for row in rows]
        restarted = [reached[row] for row in ended]
        for row in ended:
            # Some vector environments give none. The last step is then one of missing readings.
            reached[row] = infos[row].get("terminal_observation", _blank(reached[row]))
        seen, rewards = self._tracker.advance(rows, list(self._actions), reached, self._rewards)
        if ended:
            for row, first in zip(ended, self._tracker.begin(ended, restarted), strict=True):
                infos[row] = {**infos[row], "terminal_observation": seen[row]}
                seen[row] = first
        return _stacked(seen), rewards.astype(np.float32), dones, infos


def load(
    algorithm: type[Algorithm],
    path: str | Path | io.BufferedIOBase,
    venv: VecEnv,
    *,
    training: bool | None = None,
    outer: Callable[[VecEnv], VecEnv] | None = None,
    **options: Any,
) -> Algorithm:
    """A saved model, with `venv` behind the filter that it was trained with as its environment.

    Args:
        algorithm: Such as `PPO`.
        path: Any model that was saved while its environment was a `VecCausalState`.
        venv: The environments, without the filter.
        training: False to evaluate or deploy. By default a filter that was learning goes on.
        outer: Puts back any wrappers that were outside the filter, such as `VecNormalize`.
        options: For `algorithm.load`.
    """
    space = (load_from_zip_file(path, device="cpu")[0] or {}).get("observation_space")
    if not isinstance(space, _Carrying):
        raise InputError(
            f"{path} holds no filter. It was not trained behind VecCausalState, or a wrapper "
            "outside that one replaced the observation space."
        )
    if isinstance(venv.observation_space, _Carrying):
        raise InputError("These environments already have a filter. Pass them without it.")
    env: VecEnv = VecCausalState(venv, space.cargo.filter, training=training, **space.cargo.options)
    if outer is not None:
        env = outer(env)
        if isinstance(env.observation_space, _Carrying):  # VecNormalize.load brings a stale copy
            env.observation_space.cargo = space.cargo
    replaced = {**options.pop("custom_objects", {}), "observation_space": space}
    return algorithm.load(path, env, custom_objects=replaced, **options)


class _Cargo:
    """The filter that a space carries. Copies of the space share it; a pickle holds its file."""

    def __init__(self, filter: CausalStateFilter, options: Mapping[str, Any]) -> None:
        self.filter, self.options = filter, options

    def __deepcopy__(self, memo: object) -> _Cargo:
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.filter.warn_if_untrained()
        return {"filter": self.filter.to_bytes(), "options": dict(self.options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.filter, self.options = CausalStateFilter.from_bytes(state["filter"]), state["options"]

    def gives_the_features_of(self, other: _Cargo) -> bool:
        """Now and from now on: so two copies must both be frozen."""
        ours, theirs = self.filter, other.filter
        learning = ours.experience.online or theirs.experience.online
        return ours is theirs or (not learning and ours.to_bytes() == theirs.to_bytes())


class _Carrying:
    """A space of features. Stable-Baselines3 compares spaces before it pairs a model with an
    environment, so one behind another filter is refused."""

    cargo: _Cargo

    def __eq__(self, other: object) -> bool:
        same = not isinstance(other, _Carrying) or self.cargo.gives_the_features_of(other.cargo)
        return same and super().__eq__(other)

    def __repr__(self) -> str:
        return (
            f"{super().__repr__()} from a filter at revision {self.cargo.filter.revision} "
            "(worldlemma.sb3.load restores a model with its own)"
        )


class _FeatureBox(_Carrying, spaces.Box):
    pass


class _FeatureDict(_Carrying, spaces.Dict):
    pass


def _carrying(space: spaces.Space[Any], cargo: _Cargo) -> _FeatureBox | _FeatureDict:
    carrier: _FeatureBox | _FeatureDict
    if isinstance(space, spaces.Dict):
        carrier = _FeatureDict(list(space.items()))
    else:
        carrier = _FeatureBox(-np.inf, np.inf, space.shape, np.float32)
    carrier.cargo = cargo
    return carrier


def _row(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: values[row] for key, values in batch.items()}
    return tuple(values[row] for values in batch) if isinstance(batch, tuple) else batch[row]


def _blank(observation: Any) -> Any:
    if isinstance(observation, Mapping):
        return {key: _blank(value) for key, value in observation.items()}
    is_measured = isinstance(observation, np.ndarray) and observation.dtype.kind == "f"
    return np.full_like(observation, np.nan) if is_measured else observation


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], Mapping):
        return {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    return np.stack(rows)
