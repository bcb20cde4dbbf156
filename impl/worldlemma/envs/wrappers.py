"""Wrappers that hide part of the state and add seeded noise and faults.

None of them passes a clean or hidden value on, whether as an attribute or in `info`.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import RecordConstructorArgs
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError

Env = gymnasium.Env[Any, Any]

_SPIKE_SIZES = 2.0, 8.0


class Stream(IntEnum):
    """One seed feeds the task and its wrappers. These keys keep their streams independent."""

    OBSERVATION = 1
    REWARD = 2
    DISTRACTORS = 3
    FAULTS = 4

    def seeded(self, seed: int | None) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self.value,)))


def checked_noise(std: ArrayLike, channels: int = 1) -> NDArray[np.float64]:
    """A standard deviation for each channel, from one value or one per channel."""
    try:
        levels = np.broadcast_to(np.asarray(std, dtype=np.float64), (channels,))
    except (TypeError, ValueError):
        wanted = "one number" if channels == 1 else f"one number, or {channels}: one per channel"
        raise InputError(f"The noise level is {std!r}. Give {wanted}.") from None
    if not (np.isfinite(levels) & (levels >= 0)).all():
        raise InputError(f"The noise level is {std!r}. Give a standard deviation of 0 or more.")
    return levels


def vector_space(env: Env) -> Box:
    """The observation space, which must be that of a vector."""
    space = env.observation_space
    if not isinstance(space, Box) or len(space.shape) != 1:
        raise InputError(
            f"The observation space is {space}, but a one-dimensional Box is needed. "
            "Wrap the environment in gymnasium.wrappers.FlattenObservation."
        )
    return space


class KeepChannels(gymnasium.ObservationWrapper[Any, Any, Any], RecordConstructorArgs):
    """Show only some channels of a vector observation."""

    def __init__(self, env: Env, channels: Sequence[int]) -> None:
        RecordConstructorArgs.__init__(self, channels=list(channels))
        gymnasium.ObservationWrapper.__init__(self, env)
        space = vector_space(env)
        self._channels = np.asarray(channels)
        self.observation_space = Box(space.low[self._channels], space.high[self._channels])

    def observation(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.take(observation, self._channels)


class NoisyObservation(gymnasium.ObservationWrapper[Any, Any, Any], RecordConstructorArgs):
    """Add independent N(0, std²) noise to each channel, the first observation included.

    `std` is one value or one per channel. `reset(seed=...)` seeds the noise, apart from the
    task's own randomness: the same seed and actions give the same states at every noise level.
    """

    def __init__(self, env: Env, std: ArrayLike) -> None:
        RecordConstructorArgs.__init__(self, std=std)
        gymnasium.ObservationWrapper.__init__(self, env)
        shape = vector_space(env).shape
        self._std = checked_noise(std, shape[0])
        self._noise = Stream.OBSERVATION.seeded(None)
        self.observation_space = Box(-np.inf, np.inf, shape, np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._noise = Stream.OBSERVATION.seeded(seed)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        noise = self._std * self._noise.standard_normal(len(self._std))
        return (observation + noise).astype(np.float32)


class FaultyObservation(gymnasium.ObservationWrapper[Any, Any, Any], RecordConstructorArgs):
    """Spoil single readings, each independently of the rest. Seeded as `NoisyObservation` is.

    Args:
        env: Observes a vector.
        spikes: The chance that a reading is off by 2 to 8, up or down.
        gaps: The chance that it is missing, and so NaN.
    """

    def __init__(self, env: Env, spikes: float = 0.0, gaps: float = 0.0) -> None:
        RecordConstructorArgs.__init__(self, spikes=spikes, gaps=gaps)
        gymnasium.ObservationWrapper.__init__(self, env)
        for name, chance in (("spikes", spikes), ("gaps", gaps)):
            if not (isinstance(chance, Real) and 0 <= float(chance) < 1):
                raise InputError(f"{name} is {chance!r}. Give a chance, from 0 to below 1.")
        self._spikes, self._gaps, self._random = spikes, gaps, Stream.FAULTS.seeded(None)
        self.observation_space = Box(-np.inf, np.inf, vector_space(env).shape, np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._random = Stream.FAULTS.seeded(seed)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        spiked, missing, size, sign = self._random.random((4, len(observation)))
        heights = np.copysign(np.interp(size, (0, 1), _SPIKE_SIZES), sign - 0.5)
        shown = observation + heights * (spiked < self._spikes)
        return np.where(missing < self._gaps, np.nan, shown).astype(np.float32)


class NoisyReward(gymnasium.RewardWrapper[Any, Any], RecordConstructorArgs):
    """Add N(0, std²) noise to each reward. Seeded as `NoisyObservation` is."""

    def __init__(self, env: Env, std: float) -> None:
        RecordConstructorArgs.__init__(self, std=std)
        gymnasium.RewardWrapper.__init__(self, env)
        self._std = float(checked_noise(std)[0])
        self._noise = Stream.REWARD.seeded(None)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._noise = Stream.REWARD.seeded(seed)
        return super().reset(seed=seed, options=options)

    def reward(self, reward: SupportsFloat) -> float:
        return float(reward) + self._std * self._noise.standard_normal()
