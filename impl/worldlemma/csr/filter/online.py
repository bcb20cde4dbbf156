"""Algorithm 1 around any agent: filter what some environments emit, and learn from it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.csr import checks
from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode
from worldlemma.csr.filter.causal_state import CausalStateFilter
from worldlemma.csr.filter.spaces import sizes, sizes_of

_RECALL = 200
"""Steps of a running episode that are filtered again after the weights change."""
_STEPS_BETWEEN_LESSONS = 200
_FIRST_UPDATES = 400


class Recording:
    """An episode in progress."""

    def __init__(self, observation: Array) -> None:
        self.observations = [np.array(observation)]
        self.actions: list[Array] = []
        self.rewards: list[float] = []

    def add(self, action: Array, reward: float, observation: Array) -> None:
        self.observations.append(np.array(observation))
        self.actions.append(np.array(action, np.float32))
        self.rewards.append(float(reward))

    def episode(self) -> Episode:
        return Episode(np.array(self.observations), np.array(self.actions), np.array(self.rewards))

    def take(self, steps: int) -> Episode:
        """Remove the first `steps` steps, and return them with the observation they led to."""
        observations, actions, rewards = self.episode()
        del self.observations[:steps], self.actions[:steps], self.rewards[:steps]
        return Episode(observations[: steps + 1], actions[:steps], rewards[:steps])


class Tracker:
    """The recurrent states of `count` environments, and the replay that the filter learns from."""

    def __init__(
        self,
        filter: CausalStateFilter,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        count: int,
        *,
        learn: bool | None,
        warmup: int,
        updates_per_step: float,
        capacity: int,
    ) -> None:
        needed = sizes(observation_space, action_space)
        if not isinstance(filter, CausalStateFilter):
            raise InputError(f"Got a {type(filter).__name__}; pass CausalStateFilter.for_env(env).")
        if (filter.obs_dim, filter.action_dim) != needed:
            raise InputError(
                f"The filter has obs_dim, action_dim = {filter.obs_dim, filter.action_dim}, but "
                f"the environment needs {needed}. Build it with CausalStateFilter.for_env(env)."
            )
        self.filter, self.learn = filter, not filter.fitted if learn is None else learn
        self._warmup = checks.whole_number(warmup, "warmup", 50)
        self._rate = checks.number_between(updates_per_step, "updates_per_step", 0, math.inf)
        self._capacity = checks.whole_number(capacity, "capacity", self._warmup)
        self._action_space = action_space
        self._state = filter.initial_state(count)
        self._revision = filter.revision
        self._running: dict[int, Recording] = {}
        self._replay: deque[Episode] = deque()
        self._stored = 0
        self._unseen: list[int] = []  # the lengths of the episodes that await a lesson

    def begin(self, rows: Sequence[int], observations: Array) -> Array:
        """Start an episode in each of `rows`. Returns the features of the first observations."""
        self.end(rows)
        no_actions = np.zeros((len(rows), self.filter.action_dim))
        step = self.filter.step(self.filter.initial_state(len(rows)), observations, no_actions)
        self._put(rows, step.state)
        self._running.update(zip(rows, map(Recording, observations), strict=True))
        return step.features

    def advance(
        self, rows: Sequence[int], actions: Sequence[Any], observations: Array, rewards: Array
    ) -> tuple[Array, Array]:
        """Take in one transition from each of `rows`. Returns features and denoised rewards."""
        if not all(row in self._running for row in rows):
            raise InputError("No episode is running. Call reset before step.")
        self._catch_up()
        vectors = np.array([spaces.flatten(self._action_space, action) for action in actions])
        everywhere = len(rows) == len(self._state)  # the usual case, in which indexing is a waste
        state = self._state if everywhere else self._state[list(rows)]
        checks.finite_array(rewards, "The environment's reward")
        step = self.filter.step(state, observations, vectors)
        denoised = rewards
        if self.filter.model.reward_denoiser is not None:
            denoised = self.filter.step_reward(state, vectors, rewards)
        if everywhere:
            self._state = step.state
        else:
            self._put(rows, step.state)
        for row, *transition in zip(rows, vectors, rewards, observations, strict=True):
            self._running[row].add(*transition)
            if len(self._running[row].actions) == 2 * _RECALL:
                self._store(self._running[row].take(_RECALL))
        self._study()
        return step.features, denoised

    def end(self, rows: Sequence[int]) -> None:
        """Close the episodes in `rows`, however they ended."""
        for row in rows:
            if (recording := self._running.pop(row, None)) and recording.actions:
                self._store(recording.episode())
        self._study()

    def _put(self, rows: Sequence[int], states: Tensor) -> None:
        if self._state.is_inference():  # made in the caller's inference mode, and read-only outside
            self._state = self._state.clone()
        self._state[list(rows)] = states

    def _store(self, episode: Episode) -> None:
        if self.learn:
            self._replay.append(episode)
            self._stored += len(episode.actions)
            self._unseen.append(len(episode.actions))

    def _study(self) -> None:
        steps = sum(self._unseen)
        if steps < (_STEPS_BETWEEN_LESSONS if self.filter.fitted else self._warmup):
            return
        if self.filter.fitted:
            updates = math.ceil(self._rate * steps)
            self.filter.learn(list(self._replay), updates=updates, fresh=len(self._unseen))
        else:
            observations, actions, rewards = zip(*self._replay, strict=True)
            self.filter.fit(observations, actions, rewards, updates=min(_FIRST_UPDATES, steps // 4))
        self._unseen.clear()
        while self._stored > self._capacity:
            self._stored -= len(self._replay.popleft().actions)

    def _catch_up(self) -> None:
        """If the weights have changed, recompute the running states, which the old ones made."""
        if self._revision != self.filter.revision:
            self._revision = self.filter.revision
            episodes = [recording.episode() for recording in self._running.values()]
            for row, replayed in zip(self._running, self.filter.replay(episodes), strict=True):
                self._put([row], replayed.state[None])


def collect_episodes(env: Any, steps: int, *, seed: int | None = 0) -> tuple[list[Array], ...]:
    """Observations, actions and rewards of `steps` random steps, ready for `fit(*...)`."""
    if isinstance(env, VectorEnv):
        raise InputError("This is a vector environment. Collect from a single environment.")
    sizes_of(env)
    seed = None if seed is None else checks.whole_number(seed, "seed", 0)
    env.action_space.seed(seed)
    recordings = [Recording(env.reset(seed=seed)[0])]
    for remaining in reversed(range(checks.whole_number(steps, "steps", 1))):
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        recordings[-1].add(
            np.asarray(spaces.flatten(env.action_space, action)), reward, observation
        )
        if remaining and (terminated or truncated):
            recordings.append(Recording(env.reset()[0]))
    return tuple(map(list, zip(*(recording.episode() for recording in recordings), strict=True)))
