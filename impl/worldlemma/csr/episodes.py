"""Episodes of experience, and the windows cut from them for training.

Action t follows observation t, and reward t follows action t.
Shape letters: B windows, L steps in a window, T steps in an episode, D channels, A actions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.csr.checks import Array, finite_array, real_array, whole_number


class Episode(NamedTuple):
    """One episode, or any unbroken stretch of one."""

    observations: Array
    """(T, D), or (T + 1, D) with the observation that the last action led to."""
    actions: Array
    """(T, A), or (T,) indices of discrete actions."""
    rewards: Array
    """(T,)"""
    terminated: bool = False
    """Whether the last observation is terminal. False after a time limit."""
    times: Array | None = None
    """When each observation was taken, in any unit. None if they are evenly spaced."""

    @property
    def steps(self) -> int:
        """The number of actions."""
        return len(self.actions)

    def cut(self, start: int, stop: int) -> Episode:
        """Steps `start` up to `stop`, as views."""
        part = slice(start, stop)
        times = None if self.times is None else self.times[part]
        return Episode(self.observations[part], self.actions[part], self.rewards[part], times=times)

    def beginning(self, steps: int) -> Episode:
        """The first `steps` steps, with the observation that they led to."""
        if steps >= self.steps:
            return self
        return self.cut(0, steps + 1)._replace(
            actions=self.actions[:steps], rewards=self.rewards[:steps]
        )

    @property
    def elapsed(self) -> Array:
        """The time since the previous observation, for each. NaN where it is unknown."""
        if self.times is None:
            return np.full(len(self.observations), np.nan)
        return np.append(np.nan, np.diff(self.times))


class Recording:
    """An episode in progress."""

    def __init__(self, observation: Array, action_dim: int) -> None:
        self._observations, self._action_dim = [np.array(observation)], action_dim
        self._actions: list[Array] = []
        self._rewards: list[float] = []

    def __len__(self) -> int:
        return len(self._actions)

    def add(self, action: Array, reward: float, observation: Array) -> None:
        """Record an action, and the reward and observation that it led to."""
        self._observations.append(np.array(observation))
        self._actions.append(np.array(action, np.float32))
        self._rewards.append(float(reward))

    def episode(self, terminated: bool = False) -> Episode:
        """All that has been recorded."""
        actions = np.array(self._actions, np.float32).reshape(len(self), self._action_dim)
        return Episode(np.array(self._observations), actions, np.array(self._rewards), terminated)

    def take(self, steps: int) -> Episode:
        """Remove the first `steps` steps, and return them with the observation they led to."""
        taken = self.episode().beginning(steps)
        del self._observations[:steps], self._actions[:steps], self._rewards[:steps]
        return taken


class Windows(NamedTuple):
    """Stretches of episodes, padded with zeros at the end to one length."""

    observations: Array
    """(B, L, D)"""
    actions: Array
    """(B, L, A), or (B, L) indices."""
    rewards: Array
    """(B, L)"""
    observed: Array
    """(B, L): True where there is an observation."""
    acted: Array
    """(B, L): True where there is an action and its reward."""
    elapsed: Array
    """(B, L): the time since the previous observation, NaN where it is unknown."""


def action_vectors(actions: Any, leading: int, action_dim: int, name: str = "actions") -> Array:
    """Actions as vectors behind `leading` axes. Indices of discrete actions become one-hot."""
    array = finite_array(actions, name)
    if array.ndim == leading + 1 and array.shape[-1] == action_dim:
        return array
    if array.ndim == leading and (action_dim == 1 or not array.size):
        return array.reshape(*array.shape, action_dim)
    if array.ndim == leading and array.dtype.kind in "iu":
        return _one_hot(array, action_dim, name)
    raise InputError(
        f"{name} has shape {array.shape} and dtype {array.dtype}. Each step needs a vector of "
        f"{action_dim} numbers, or the integer index of a discrete action."
    )


def _one_hot(indices: Array, count: int, name: str) -> Array:
    if (outside := (indices < 0) | (indices >= count)).any():
        raise InputError(f"{name} holds {indices[outside][0]}. Indices run from 0 to {count - 1}.")
    return np.asarray(indices[..., None] == np.arange(count), np.float32)


def as_episodes(
    observations: Any,
    actions: Any,
    rewards: Any,
    obs_dim: int | None = None,
    action_dim: int | None = None,
    *,
    times: Any = None,
) -> list[Episode]:
    """Checked episodes from (N, T, ·) arrays or lists of (T, ·) arrays.

    Missing actions are empty and missing rewards zero. Sizes left out are taken from the data.
    """
    count = _count(observations, "observations")
    for name, part in (("actions", actions), ("rewards", rewards), ("times", times)):
        if part is not None and _count(part, name) != count:
            raise InputError(
                f"There are {count} episodes of observations but {len(part)} of {name}."
            )
    if actions is None and action_dim:
        raise InputError(f"The filter has action_dim={action_dim}, so it needs actions.")
    episodes = []
    for index in range(count):
        seen = real_array(observations[index], f"observations[{index}]")
        if seen.ndim != 2 or not seen.size or seen.shape[1] != (obs_dim or seen.shape[1]):
            raise InputError(
                f"observations[{index}] has shape {seen.shape}; an episode needs (steps, "
                f"{obs_dim or 'channels'}). Pass (episodes, steps, channels), or a list of them."
            )
        obs_dim = seen.shape[1]
        paid = None if rewards is None else finite_array(rewards[index], f"rewards[{index}]")
        if actions is None:
            done = np.zeros((len(seen if paid is None or not paid.ndim else paid), 0))
        else:
            action_dim = _action_dim(actions) if action_dim is None else action_dim
            done = action_vectors(actions[index], 1, action_dim, f"actions[{index}]")
        episode = _aligned(seen, done, np.zeros(len(done)) if paid is None else paid, index)
        if times is not None and times[index] is not None:
            episode = episode._replace(times=_in_order(times[index], len(seen), f"times[{index}]"))
        episodes.append(episode)
    return episodes


def parts(episodes: Sequence[Episode]) -> tuple[list[Array], list[Array], list[Array]]:
    """The observations, actions and rewards, each as a list with one entry to an episode."""
    if not all(isinstance(each, Episode) for each in episodes):
        raise InputError("Pass a list of Episode(observations, actions, rewards), one to each.")
    return (
        [each.observations for each in episodes],
        [each.actions for each in episodes],
        [each.rewards for each in episodes],
    )


def checked(episodes: Sequence[Episode], obs_dim: int, action_dim: int) -> list[Episode]:
    """`as_episodes`, for a list of `Episode`."""
    return as_episodes(*parts(episodes), obs_dim, action_dim, times=[e.times for e in episodes])


def _in_order(times: Any, count: int, name: str) -> Array:
    if np.asarray(times).dtype.kind in "Mm":
        times = (np.asarray(times) - np.asarray(times).flat[0]) / np.timedelta64(1, "s")
    array = finite_array(times, name)
    if array.shape != (count,):
        raise InputError(f"{name} has shape {array.shape}. Give one to each of {count} readings.")
    if (back := array[1:] < array[:-1]).any():
        raise InputError(
            f"{name} runs backwards at index {back.argmax() + 1}. Sort the readings by time, or "
            "begin a new episode there."
        )
    return np.asarray(array - array[0], np.float64)  # nanosecond stamps exceed float64's digits


def _count(episodes: Any, name: str) -> int:
    if isinstance(episodes, Mapping) or not isinstance(episodes, Sized) or not len(episodes):
        raise InputError(f"{name} holds no episodes. Pass an array, or a list with one to each.")
    return len(episodes)


def _action_dim(actions: Any) -> int:
    """The length of an action vector, or the number of discrete actions."""
    first = finite_array(actions[0], "actions[0]")
    if first.ndim == 1 and first.dtype.kind in "iu":
        return 1 + max(int(finite_array(each, "actions").max(initial=0)) for each in actions)
    return first.shape[1] if first.ndim == 2 else 1


def _aligned(observations: Array, actions: Array, rewards: Array, index: int) -> Episode:
    if len(observations) - len(actions) not in (0, 1):
        raise InputError(
            f"Episode {index} has {len(observations)} observations and {len(actions)} actions. "
            "Give one action after each observation; the last observation may go without."
        )
    if rewards.shape not in ((len(actions),), (len(actions), 1)):
        raise InputError(
            f"rewards[{index}] has shape {rewards.shape}. "
            f"Give one reward after each of the {len(actions)} actions."
        )
    return Episode(observations, actions, rewards.reshape(-1))


def pieces(episodes: Sequence[Episode], longest: int) -> list[Episode]:
    """The episodes, each cut into equal stretches of at most `longest` actions."""
    result = []
    for episode in episodes:
        count = max(1, -(-len(episode.actions) // longest))
        size = -(-len(episode.observations) // count)
        starts = range(0, len(episode.observations), size)
        result += [episode.cut(start, start + size) for start in starts]
    return result


def stack(episodes: Sequence[Episode]) -> Windows:
    """The episodes side by side, padded to the longest."""
    steps = np.arange(max(len(episode.observations) for episode in episodes))
    observed = steps < np.array([[len(episode.observations)] for episode in episodes])
    acted = steps < np.array([[len(episode.actions)] for episode in episodes])

    def padded(rows: Sequence[Array], present: Array) -> Array:
        values = np.concatenate(rows)
        result = np.zeros(present.shape + values.shape[1:], values.dtype)
        result[present] = values
        return result

    observations, actions, rewards = parts(episodes)
    return Windows(
        padded(observations, observed),
        padded(actions, acted),
        padded(rewards, acted),
        observed,
        acted,
        padded([episode.elapsed for episode in episodes], observed),
    )


def sample_stretches(
    episodes: Sequence[Episode], count: int, length: int, generator: np.random.Generator
) -> list[Episode]:
    """`count` random stretches of up to `length` steps. Long episodes are drawn more often."""
    whole_number(count, "count", 1)
    whole_number(length, "length", 1)
    sizes = np.array([len(observations) for observations in parts(episodes)[0]])
    if not sizes.any():
        raise InputError("There are no steps to learn from. Pass at least one episode.")
    chosen = generator.choice(len(sizes), count, p=sizes / sizes.sum())
    # Centring on a uniform step visits an episode's two ends nearly as often as its middle.
    starts = generator.integers(sizes[chosen]) - length // 2
    starts = np.clip(starts, 0, np.maximum(sizes[chosen] - length, 0))
    return [episodes[i].cut(start, start + length) for i, start in zip(chosen, starts, strict=True)]


def sample_windows(
    episodes: Sequence[Episode], count: int, length: int, generator: np.random.Generator
) -> Windows:
    """A batch for `CausalStateFilter.update`. No window crosses the end of an episode."""
    return stack(sample_stretches(episodes, count, length, generator))
