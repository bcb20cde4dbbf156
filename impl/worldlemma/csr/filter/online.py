"""Algorithm 1 around any agent: filter what some environments emit, and learn from it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.csr import checks
from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode, Recording, parts
from worldlemma.csr.filter.causal_state import CausalStateFilter, Step
from worldlemma.csr.filter.spaces import Layout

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
    """The recurrent states of `count` environments. It teaches the filter while `learn` is true.

    Observations and actions come in the environment's own form, one to a row.
    """

    def __init__(
        self,
        filter: CausalStateFilter,
        layout: Layout,
        count: int,
        *,
        learn: bool | None,
        warmup: int,
        updates_per_step: float,
        capacity: int,
    ) -> None:
        if not isinstance(filter, CausalStateFilter):
            raise InputError(f"Got a {type(filter).__name__}; pass CausalStateFilter.for_env(env).")
        if (filter.obs_dim, filter.action_dim) != layout.sizes:
            raise InputError(
                f"The filter has obs_dim, action_dim = {filter.obs_dim, filter.action_dim}, but "
                f"the environment needs {layout.sizes}. Use CausalStateFilter.for_env(env)."
            )
        self._warmup = checks.whole_number(warmup, "warmup", 50)
        self._rate = checks.at_least(updates_per_step, "updates_per_step", 0)
        self._capacity = checks.whole_number(capacity, "capacity", self._warmup)
        self._layout, self._others = layout, np.flatnonzero(filter.feature_names != "observation")
        self.space = layout.space(filter.feature_dim, self._others)
        """Of what the agent gets from one environment."""
        self.filter = filter
        self.learn = (not filter.fitted or filter.experience.reloaded) if learn is None else learn
        self._state, self._revision = filter.initial_state(count), filter.revision
        self._running: dict[int, Recording] = {}

    @property
    def learn(self) -> bool:
        return self._learn

    @learn.setter
    def learn(self, value: bool) -> None:
        self._learn, self._checked = bool(value), False
        self.filter.experience.online |= self._learn

    def begin(self, rows: Sequence[int], observations: Sequence[Any]) -> list[Any]:
        """Start an episode in each of `rows`. Returns what the agent gets of its observation."""
        self._check_use()
        self.end(rows)
        if self._state.shape[1] != self.filter.state_dim:
            self._catch_up()
        readings = np.array([self._layout.reading(each) for each in observations])
        no_actions = np.zeros((len(rows), self.filter.action_dim))
        step = self.filter.step(self.filter.restart(self._state[list(rows)]), readings, no_actions)
        self._put(rows, step.state)
        for row, reading in zip(rows, readings, strict=True):
            self._running[row] = Recording(reading, self.filter.action_dim)
        return self._presented(observations, step)

    def advance(
        self, rows: Sequence[int], actions: Sequence[Any], observations: Sequence[Any], rewards: Any
    ) -> tuple[list[Any], Array]:
        """Take in one transition from each of `rows`. Returns the agent's view and the rewards."""
        if not all(row in self._running for row in rows):
            raise InputError("No episode is running. Call reset before step.")
        self._check_use()
        self._catch_up()
        readings = np.array([self._layout.reading(each) for each in observations])
        vectors = np.array([self._layout.action(action) for action in actions])
        denoised = rewards = np.array([_number(reward) for reward in rewards])
        everywhere = len(rows) == len(self._state)  # the usual case, in which indexing is a waste
        state = self._state if everywhere else self._state[list(rows)]
        step = self.filter.step(state, readings, vectors)
        if self.filter.model.reward_denoiser is not None:
            denoised = self.filter.step_reward(state, vectors, rewards)
        if everywhere:
            self._state = step.state
        else:
            self._put(rows, step.state)
        for row, *transition in zip(rows, vectors, rewards, readings, strict=True):
            self._running[row].add(*transition)
            if len(self._running[row]) == 2 * _RECALL:
                self._store(self._running[row].take(_RECALL))
        self._study()
        return self._presented(observations, step), denoised

    def end(self, rows: Sequence[int]) -> None:
        """Close the episodes in `rows`, however they ended."""
        for row in rows:
            if recording := self._running.pop(row, None):
                self._store(recording.episode())
        self._study()

    def _check_use(self) -> None:
        if not self._checked:
            self.filter.experience.check_use(learn=self.learn, fitted=self.filter.fitted)
            self._checked = True

    def _presented(self, observations: Sequence[Any], step: Step) -> list[Any]:
        rows = zip(observations, step.features, step.denoised, strict=True)
        return [self._layout.present(*row, self._others) for row in rows]

    def _put(self, rows: Sequence[int], states: Tensor) -> None:
        if self._state.is_inference():  # made in the caller's inference mode, and read-only outside
            self._state = self._state.clone()
        self._state[list(rows)] = states

    def _store(self, episode: Episode) -> None:
        if self.learn:
            self.filter.experience.add(episode)

    def _study(self) -> None:
        experience = self.filter.experience
        due = _STEPS_BETWEEN_LESSONS if self.filter.fitted else self._warmup
        if not self.learn or (steps := experience.unseen) < due:
            return
        first, replay = min(_FIRST_UPDATES, steps // 4), experience.episodes
        lesson(self.filter, replay, steps, first_updates=first, updates_per_step=self._rate)
        experience.unseen = 0
        experience.trim(self._capacity)

    def _catch_up(self) -> None:
        """If the weights have changed, recompute the running states, which the old ones made."""
        if self._revision != self.filter.revision:
            self._revision = self.filter.revision
            if self._state.shape[1] != self.filter.state_dim:
                self._state = self.filter.initial_state(len(self._state))
            episodes = [recording.episode() for recording in self._running.values()]
            for row, replayed in zip(self._running, self.filter.replay(episodes), strict=True):
                state = self.filter.active.with_evidence(replayed.state[None], self._state[[row]])
                self._put([row], state)


def _number(reward: Any) -> float:
    """A reward from a Python or NumPy number, or from an array, tensor or list that holds one."""
    values = np.ravel(reward.detach().cpu().double() if isinstance(reward, Tensor) else reward)
    if len(values) != 1 or not isinstance(value := values.item(), SupportsFloat):
        raise InputError(f"The environment's reward is {reward!r}. It must be one number.")
    if not math.isfinite(value):
        raise InputError(f"The environment's reward is {reward!r}. It must be finite.")
    return float(value)


def collect_episodes(env: Any, steps: int, *, seed: int | None = 0) -> tuple[list[Array], ...]:
    """Observations, actions and rewards of `steps` random steps, ready for `fit(*...)`."""
    layout = Layout.of(env)
    if not isinstance(env, gymnasium.Env):
        raise InputError("This is a vector environment. Collect from a single environment.")
    seed = None if seed is None else checks.whole_number(seed, "seed", 0)
    env.action_space.seed(seed)
    recordings = [Recording(layout.reading(env.reset(seed=seed)[0]), layout.sizes[1])]
    for remaining in reversed(range(checks.whole_number(steps, "steps", 1))):
        action = env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        recordings[-1].add(layout.action(action), _number(reward), layout.reading(observation))
        if remaining and (terminated or truncated):
            recordings.append(Recording(layout.reading(env.reset()[0]), layout.sizes[1]))
    return parts([recording.episode() for recording in recordings])
