"""Raw episodes, which are kept for good, and the transitions computed from them.

An episode has one more observation than it has actions, which are scaled to [-1, 1].
Shape letters: T steps, D observed channels, A actions, F features.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from worldlemma.agents.sac import Batch
from worldlemma.csr import Episode

Array = NDArray[np.float32]


def overlapping(history: Sequence[Episode], first: int, last: int) -> list[Episode]:
    """The episodes with a step in (first, last], as they stood after step `last` of the run."""
    chosen, start = [], 0
    for episode in history:
        if start < last and start + episode.steps > first and episode.steps:
            chosen.append(episode.beginning(last - start))
        start += episode.steps
    return chosen


def to_rows(episodes: Sequence[Episode]) -> dict[str, NDArray[Any]]:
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


def from_rows(rows: Mapping[str, NDArray[Any]]) -> Iterator[Episode]:
    """The inverse of `to_rows`."""
    starts = np.flatnonzero(rows["is_first"])[1:]
    keys = ("observation", "action", "reward", "is_terminal")
    pieces = zip(*(np.split(rows[key], starts) for key in keys), strict=True)
    for observations, actions, rewards, is_terminal in pieces:
        yield Episode(observations, actions[1:], rewards[1:], bool(is_terminal[-1]))


class Encoded(NamedTuple):
    """One episode through a front end."""

    features: Array
    """(T + 1, F)."""
    rewards: Array
    """(T,), denoised if the front end does that."""
    memory: Array
    """(1, ·): the front end's, after the last observation."""


class Transitions:
    """The last `limit` steps of some encoded episodes, ready for SAC to sample."""

    def __init__(
        self,
        episodes: Sequence[Episode],
        encoded: Sequence[Encoded],
        limit: int,
        device: torch.device,
    ) -> None:
        self._device = device
        self.features = np.concatenate([each.features for each in encoded], dtype=np.float32)
        self._rewards = np.concatenate([each.rewards for each in encoded], dtype=np.float32)
        self._actions = np.concatenate([episode.actions for episode in episodes])
        lengths = [episode.steps for episode in episodes]
        self._continues = np.ones_like(self._rewards)
        self._continues[np.cumsum(lengths) - 1] = [not episode.terminated for episode in episodes]
        # Each episode has one more row of features than it has steps.
        count = len(self._rewards)
        self._rows = np.arange(count) + np.repeat(np.arange(len(episodes)), lengths)
        self._window = (max(0, count - limit), count)

    def sample(self, size: int, random: np.random.Generator) -> Batch:
        """Uniformly, with replacement."""
        steps = random.integers(*self._window, size=size)
        rows = self._rows[steps]
        columns = (
            self.features[rows],
            self._actions[steps],
            self._rewards[steps],
            self.features[rows + 1],
            self._continues[steps],
        )
        return Batch(*(torch.from_numpy(column).to(self._device) for column in columns))
