"""Between Gymnasium's spaces and the filter's vectors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from worldlemma._core.errors import InputError
from worldlemma.csr.checks import Array, real_array

Space = spaces.Space[Any]

MEMORY = "memory"
"""The key under which a Dict observation gains the features other than the observation."""
_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_GOAL = "desired_goal"  # hindsight replay rewrites it, so the memory must not depend on it


class Layout:
    """Which parts of an observation the filter reads, and the form in which an agent gets them.

    A Dict keeps its keys: its Boxes are denoised in their own units, and its other entries pass
    as they are. Any other observation is replaced by the filter's features.
    """

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        if not isinstance(action_space, (spaces.Box, *_DISCRETE)):
            raise InputError(
                f"The action space is {action_space}. The filter supports Box, Discrete, "
                "MultiDiscrete and MultiBinary; gymnasium.wrappers.TransformAction can convert it."
            )
        self._space, self._action_space = observation_space, action_space
        self._keyed = isinstance(observation_space, spaces.Dict)
        leaves = dict(_leaves(observation_space, ()))
        self._read = {path: leaf for path, leaf in leaves.items() if _is_read(path, leaf)}
        if not self._read or (not self._keyed and len(self._read) < len(leaves)):
            raise InputError(
                f"The observation space is {observation_space}. The filter reads vectors and "
                "discrete values, alone or in a Dict or Tuple. Encode images first, or put them "
                "in a Dict beside the vectors, where they pass unchanged."
            )
        ends = np.cumsum([spaces.flatdim(leaf) for leaf in self._read.values()]).tolist()
        self._columns = dict(zip(self._read, map(slice, [0, *ends], ends), strict=False))
        self.sizes = ends[-1], spaces.flatdim(action_space)
        """The lengths of an observation and of an action, with discrete values one-hot."""

    @classmethod
    def of(cls, env: Any) -> Layout:
        """The layout of an environment, or of each in a vector environment."""
        if isinstance(env, VectorEnv):
            return cls(env.single_observation_space, env.single_action_space)
        if not hasattr(env, "observation_space"):
            raise InputError(
                f"Got a {type(env).__name__}, not an environment. "
                "Make one with worldlemma.envs.make_env or gymnasium.make."
            )
        return cls(env.observation_space, env.action_space)

    def reading(self, observation: Any) -> Array:
        """The channels (D,) of one observation."""
        columns = []
        for path, leaf in self._read.items():
            value = observation
            for key in path:
                value = value[key]
            value = value if isinstance(leaf, spaces.Box) else spaces.flatten(leaf, value)
            columns.append(real_array(value, "The observation").ravel())
        return np.concatenate(columns)

    def action(self, action: Any) -> Array:
        """One action as a vector (A,)."""
        return np.asarray(spaces.flatten(self._action_space, action))

    def space(self, feature_dim: int, others: Array) -> Space:
        """The space of what `present` gives."""
        if not isinstance(self._space, spaces.Dict):
            return _unbounded((feature_dim,))
        if MEMORY in self._space.spaces:
            raise InputError(f"The filter adds the key {MEMORY!r}, which is taken. Rename yours.")
        entries = {key: self._denoised_space(each, (key,)) for key, each in self._space.items()}
        if len(others):
            entries[MEMORY] = _unbounded((len(others),))
        return spaces.Dict(list(entries.items()))

    def present(self, observation: Any, features: Array, denoised: Array, others: Array) -> Any:
        """What the agent gets. `others` indexes the features that are not the observation."""
        if not self._keyed:
            return features
        entries = self._denoised(self._space, (), observation, denoised)
        return {**entries, MEMORY: features[others]} if len(others) else entries

    def _denoised_space(self, space: Space, path: tuple[Any, ...]) -> Space:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(k, self._denoised_space(s, (*path, k))) for k, s in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(self._denoised_space(s, (*path, i)) for i, s in enumerate(space))
        if isinstance(space, spaces.Box) and path in self._read:
            return _unbounded(space.shape, space.dtype)
        return space

    def _denoised(self, space: Space, path: tuple[Any, ...], value: Any, denoised: Array) -> Any:
        if isinstance(space, spaces.Dict):
            return {k: self._denoised(s, (*path, k), value[k], denoised) for k, s in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(
                self._denoised(s, (*path, i), value[i], denoised) for i, s in enumerate(space)
            )
        if isinstance(space, spaces.Box) and path in self._read:
            estimate = denoised[self._columns[path]].reshape(space.shape)
            return estimate.astype(np.result_type(space.dtype, np.float32))
        return value


def _leaves(space: Space, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _is_read(path: tuple[Any, ...], leaf: Space) -> bool:
    if isinstance(leaf, spaces.Box):
        image = len(leaf.shape) > 2 or (len(leaf.shape) == 2 and leaf.dtype == np.uint8)
        return not image and path[:1] != (_GOAL,)
    return isinstance(leaf, _DISCRETE) and path[:1] != (_GOAL,)


def _unbounded(shape: tuple[int, ...], dtype: Any = np.float32) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.result_type(dtype, np.float32).type)
