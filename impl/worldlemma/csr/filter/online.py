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
from worldlemma.csr.episodes import Episode, Recording, parts
from worldlemma.csr.filter.causal_state import CausalStateFilter
from worldlemma.csr.filter.spaces import sizes, sizes_of

_RECALL = 200
"""Steps of a running episode that are filtered again after the weights change."""
_STEPS_BETWEEN_LESSONS = 200
_FIRST_UPDATES = 400


def lesson(
    filter: CausalStateFilter,
    replay: Sequence[Episode],
    new_steps: int,
    *,
    first_updates: int,
    updates_per_step: float,
) -> dict[str, float]:
    """Train on a replay whose last `new_steps` steps the filter has not seen. Returns the losses.

    The first lesson is a `fit`, and gives no losses.
    """
    if not filter.fitted:
        filter.fit(*parts(replay), updates=first_updates)
        return {}
    if not (updates := math.ceil(updates_per_step * new_steps)):
        return {}
    seen, fresh, old_steps = [], [], sum(episode.steps for episode in replay) - new_steps
    for episode in replay:  # the new steps may begin inside an episode
        if old_steps > 0:
            seen.append(episode.beginning(old_steps))
        if old_steps < episode.steps:
            fresh.append(episode.cut(max(old_steps, 0), episode.steps + 1))
        old_steps -= episode.steps
    return filter.learn([*seen, *fresh], updates=updates, fresh=len(fresh))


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
        self._rate = checks.at_least(updates_per_step, "updates_per_step", 0)
        self._capacity = checks.whole_number(capacity, "capacity", self._warmup)
        self._action_space = action_space
        self._state = filter.initial_state(count)
        self._revision = filter.revision
        self._running: dict[int, Recording] = {}
        self._replay: deque[Episode] = deque()
        self._stored = self._unseen = 0  # steps in the replay, and those that await a lesson

    def begin(self, rows: Sequence[int], observations: Array) -> Array:
        """Start an episode in each of `rows`. Returns the features of the first observations."""
        self.end(rows)
        no_actions = np.zeros((len(rows), self.filter.action_dim))
        step = self.filter.step(self.filter.initial_state(len(rows)), observations, no_actions)
        self._put(rows, step.state)
        for row, observation in zip(rows, observations, strict=True):
            self._running[row] = Recording(observation, self.filter.action_dim)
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
            if len(self._running[row]) == 2 * _RECALL:
                self._store(self._running[row].take(_RECALL))
        self._study()
        return step.features, denoised

    def end(self, rows: Sequence[int]) -> None:
        """Close the episodes in `rows`, however they ended."""
        for row in rows:
            if recording := self._running.pop(row, None):
                self._store(recording.episode())
        self._study()

    def _put(self, rows: Sequence[int], states: Tensor) -> None:
        if self._state.is_inference():  # made in the caller's inference mode, and read-only outside
            self._state = self._state.clone()
        self._state[list(rows)] = states

    def _store(self, episode: Episode) -> None:
        if self.learn:
            self._replay.append(episode)
            self._stored += episode.steps
            self._unseen += episode.steps

    def _study(self) -> None:
        if self._unseen < (_STEPS_BETWEEN_LESSONS if self.filter.fitted else self._warmup):
            return
        steps, first = self._unseen, min(_FIRST_UPDATES, self._unseen // 4)
        lesson(self.filter, self._replay, steps, first_updates=first, updates_per_step=self._rate)
        self._unseen = 0
        while self._stored > self._capacity:
            self._stored -= self._replay.popleft().steps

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
    _, action_dim = sizes_of(env)
    seed = None if seed is None else checks.whole_number(seed, "seed", 0)
    env.action_space.seed(seed)
    recordings = [Recording(env.reset(seed=seed)[0], action_dim)]
    for remaining in reversed(range(checks.whole_number(steps, "steps", 1))):
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        recordings[-1].add(
            np.asarray(spaces.flatten(env.action_space, action)), reward, observation
        )
        if remaining and (terminated or truncated):
            recordings.append(Recording(env.reset()[0], action_dim))
    return parts([recording.episode() for recording in recordings])
