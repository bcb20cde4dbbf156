"""Raw episodes, which are kept for good, and the transitions computed from them.

Shape letters: T steps, D observed channels, A actions, F features.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from worldlemma.agents.sac import Batch

Array = NDArray[np.float32]


class Trajectory(NamedTuple):
    """An episode, or its beginning, as the agent saw it."""

    observations: Array
    """(T + 1, D)."""
    actions: Array
    """(T, A), scaled to [-1, 1]. Action t follows observation t."""
    rewards: Array
    """(T,)."""
    terminated: bool
    """Whether the last observation is terminal. False after a time limit."""

    @property
    def steps(self) -> int:
        return len(self.rewards)

    def beginning(self, steps: int) -> Trajectory:
        """The first `steps` steps."""
        if steps >= self.steps:
            return self
        return Trajectory(
            self.observations[: steps + 1], self.actions[:steps], self.rewards[:steps], False
        )


def overlapping(history: Sequence[Trajectory], first: int, last: int) -> list[Trajectory]:
    """The episodes with a step in (first, last], as they stood after step `last` of the run."""
    chosen, start = [], 0
    for episode in history:
        if start < last and start + episode.steps > first and episode.steps:
            chosen.append(episode.beginning(last - start))
        start += episode.steps
    return chosen


def to_rows(episodes: Sequence[Trajectory]) -> dict[str, NDArray[Any]]:
    """The run folder's layout: each observation with the action and reward that led to it."""
    is_first = np.concatenate([np.arange(episode.steps + 1) == 0 for episode in episodes])
    is_terminal = np.zeros_like(is_first)
    is_terminal[np.roll(is_first, -1)] = [episode.terminated for episode in episodes]
    return {
        "observation": np.concatenate([episode.observations for episode in episodes]),
        "action": np.concatenate([np.insert(e.actions, 0, 0, axis=0) for e in episodes]),
        "reward": np.concatenate([np.insert(e.rewards, 0, 0) for e in episodes]),
        "is_first": is_first,
        "is_terminal": is_terminal,
    }


def from_rows(rows: Mapping[str, NDArray[Any]]) -> Iterator[Trajectory]:
    """The inverse of `to_rows`."""
    starts = np.flatnonzero(rows["is_first"])[1:]
    keys = ("observation", "action", "reward", "is_terminal")
    pieces = zip(*(np.split(rows[key], starts) for key in keys), strict=True)
    for observations, actions, rewards, is_terminal in pieces:
        yield Trajectory(observations, actions[1:], rewards[1:], bool(is_terminal[-1]))


def transition_rows(features: Array, actions: Array, rewards: Array, terminated: bool) -> Array:
    """T rows laid out as `Batch` is, from T + 1 features and T actions and rewards."""
    continues = np.ones((len(rewards), 1), np.float32)
    continues[-1] = not terminated
    columns = [features[:-1], actions, rewards[:, None], features[1:], continues]
    return np.concatenate(columns, axis=1, dtype=np.float32)


class Transitions:
    """The latest `capacity` rows of `transition_rows`."""

    def __init__(self, capacity: int, feature_dim: int, action_dim: int) -> None:
        self._widths = [feature_dim, action_dim, 1, feature_dim, 1]
        self._rows = np.zeros((capacity, sum(self._widths)), np.float32)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def clear(self) -> None:
        self._added = 0

    def add(self, rows: Array) -> None:
        capacity = len(self._rows)
        places = np.arange(self._added, self._added + len(rows)) % capacity
        self._rows[places[-capacity:]] = rows[-capacity:]
        self._added += len(rows)

    def sample(self, size: int, random: np.random.Generator, device: torch.device) -> Batch:
        """Uniformly, with replacement."""
        rows = torch.from_numpy(self._rows[random.integers(len(self), size=size)]).to(device)
        features, actions, rewards, next_features, continues = rows.split(self._widths, dim=1)
        return Batch(features, actions, rewards[:, 0], next_features, continues[:, 0])
