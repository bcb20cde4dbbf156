"""The training environments, and the record of what the agent saw in them."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import RecordEpisodeStatistics
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.agents.experience import Array, overlapping
from worldlemma.agents.methods import METHODS
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr import Episode
from worldlemma.csr.episodes import Recording
from worldlemma.envs import NoisyReward, make_env

_MAX_CHANNELS = 4096


@dataclass(frozen=True)
class Spaces:
    """The size of an observation and the bounds of an action."""

    observation_dim: int
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]

    def __post_init__(self) -> None:
        sizes = (self.observation_dim, len(self.action_low), len(self.action_high))
        if not all(1 <= size <= _MAX_CHANNELS for size in sizes):
            raise InputError(
                f"The task has {sizes[0]} observed channels and {sizes[1]} actions. "
                f"SAC takes from 1 to {_MAX_CHANNELS} of each."
            )

    @property
    def action_dim(self) -> int:
        return len(self.action_low)

    def scale(self, actions: Array) -> Array:
        """Actions in [-1, 1] to the task's own range."""
        low, span = self._range
        return np.asarray(low + span * (actions + 1.0) / 2, np.float32)

    @cached_property
    def _range(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return np.array(self.action_low), np.subtract(self.action_high, self.action_low)


def held(readings: Array, before: Array) -> Array:
    """The readings, with the one before in place of each that is missing."""
    return np.where(np.isnan(readings), before, readings)


class Outcome(NamedTuple):
    """What an action led to."""

    observation: Array
    reward: float
    terminated: bool
    ended: bool
    """Whether it terminated or was cut off, so that it is time to `begin` anew."""


class Environment:
    """Episodes of a task, one after another. Each depends on its seed and the actions.

    A method without a filter cannot take missing readings, and is given the last that came.
    """

    def __init__(self, config: TrainConfig, index: int) -> None:
        self._first_seed, self._stride = config.seed_for("episodes") + index, config.environments
        is_clean = METHODS[config.method].trains_clean
        self._has_gaps, self._holds = config.gaps > 0, not config.uses_filter
        sensors = {"distractors": config.distractors} if is_clean else config.sensors
        task = make_env(config.task, reward_noise=0.0, **sensors)
        self._tally = RecordEpisodeStatistics(task, buffer_length=1)
        self._env = NoisyReward(self._tally, 0.0 if is_clean else config.reward_noise_std)
        space = task.action_space
        if not (isinstance(space, Box) and len(space.shape) == 1 and space.is_bounded()):
            task.close()
            raise InputError(
                f"{config.task} has the action space {space}, but SAC needs a bounded, "
                "one-dimensional Box. For others, use CausalStateWrapper with another algorithm."
            )
        (size,) = task.observation_space.shape or ()
        self.spaces = Spaces(size, tuple(space.low.tolist()), tuple(space.high.tolist()))
        self.finished: list[Episode] = []

    def close(self) -> None:
        self._env.close()

    def begin(self) -> None:
        """Start the next episode."""
        seed = self._first_seed + self._stride * len(self.finished)
        self._last = np.zeros(self.spaces.observation_dim, np.float32)
        self.first_observation = self._shown(self._env.reset(seed=seed)[0], 0.0)
        self._recording = Recording(self.first_observation, self.spaces.action_dim)

    def step(self, action: Array) -> Outcome:
        """Take an action (A,) in [-1, 1]."""
        readings, reward, terminated, truncated, _ = self._env.step(self.spaces.scale(action))
        observation = self._shown(readings, float(reward))
        self._recording.add(action, float(reward), observation)
        if terminated or truncated:
            self.finished.append(self.current()._replace(terminated=bool(terminated)))
        return Outcome(observation, float(reward), bool(terminated), bool(terminated or truncated))

    @property
    def age(self) -> int:
        """The steps of the episode in progress."""
        return len(self._recording)

    def current(self) -> Episode:
        """The episode in progress."""
        episode = self._recording.episode()
        return episode._replace(rewards=episode.rewards.astype(np.float32))

    def last_clean_return(self) -> float:
        """Of the last finished episode. For the log alone."""
        return float(self._tally.return_queue[-1])

    def return_to(self, episode: Episode) -> bool:
        """Reach the end of an interrupted episode by repeating its actions, and say if that worked.

        A task that does not repeat itself gets a new episode, and the old one counts as cut short.
        """
        earlier = len(self.finished)
        self.begin()
        ended = any(self.step(action).ended for action in episode.actions)
        again = self.current().observations
        if not ended and np.array_equal(again, episode.observations, equal_nan=True):
            return True
        self.finished[earlier:] = [episode] if episode.steps else []
        self.begin()
        return False

    def _shown(self, readings: Array, reward: float) -> Array:
        self._last = held(readings, self._last) if self._has_gaps else readings
        if not math.isfinite(self._last.sum() + reward):
            raise InputError(
                f"The task gave the observation {readings} and the reward {reward}. "
                "Both must be finite: fix the environment."
            )
        return self._last if self._holds else readings


class Interaction:
    """A run's environments. They take turns, so of N, the run's step n is taken by n - 1 mod N."""

    def __init__(self, config: TrainConfig) -> None:
        self.environments: list[Environment] = []
        with ExitStack() as stack:
            for index in range(config.environments):
                self.environments.append(Environment(config, index))
                stack.callback(self.environments[-1].close)
            self.close = stack.pop_all().close
        self.spaces = self.environments[0].spaces

    def episodes(self, first: int, last: int) -> list[list[Episode]]:
        """For each environment, its episodes that have one of the run's steps in (first, last].

        They are as they stood after step `last`.
        """
        count = len(self.environments)
        return [
            overlapping(
                [*each.finished, each.current()],
                *(len(range(index, step, count)) for step in (first, last)),
            )
            for index, each in enumerate(self.environments)
        ]
