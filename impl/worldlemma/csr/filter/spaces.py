"""The Gymnasium spaces that the filter supports."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces
from gymnasium.vector import VectorEnv

from worldlemma._core.errors import InputError

_ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def sizes(observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> tuple[int, int]:
    """The lengths of an observation and of an action, one-hot if discrete."""
    if not isinstance(observation_space, spaces.Box) or len(observation_space.shape) != 1:
        raise InputError(
            f"The observation space is {observation_space}, but the filter needs vectors: a Box "
            "with one axis. Apply gymnasium.wrappers.FlattenObservation, or encode images, first."
        )
    if not isinstance(action_space, _ACTION_SPACES):
        raise InputError(
            f"The action space is {action_space}. The filter supports Box, Discrete, "
            "MultiDiscrete and MultiBinary; gymnasium.wrappers.TransformAction can convert it."
        )
    return observation_space.shape[0], spaces.flatdim(action_space)


def sizes_of(env: Any) -> tuple[int, int]:
    """The `sizes` of an environment, or of each in a vector environment."""
    if isinstance(env, VectorEnv):
        return sizes(env.single_observation_space, env.single_action_space)
    if not hasattr(env, "observation_space"):
        raise InputError(
            f"Got a {type(env).__name__}, not an environment. "
            "Make one with worldlemma.envs.make_env or gymnasium.make."
        )
    return sizes(env.observation_space, env.action_space)
