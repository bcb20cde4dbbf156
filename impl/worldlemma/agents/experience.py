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
from torch import Tensor

from worldlemma.csr import Episode

Array = NDArray[np.float32]
Rows = NDArray[np.intp]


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


class Batch(NamedTuple):
    """B transitions, each of k steps. k is 1, unless they were drawn with a longer horizon."""

    features: Tensor
    actions: Tensor
    rewards: Tensor
    """(B,): the discounted sum of the k rewards."""
    next_features: Tensor
    continues: Tensor
    """(B,): γ^(k - 1), or 0 where the episode terminated. After a time limit the future counts."""


class Transitions:
    """The last `limit` steps of some encoded episodes, ready for SAC to sample.

    There is one row for each observation, with the action and the reward that led to it, and a
    step is named by the row where it arrives. Rows are linked to their neighbours in the episode,
    so that several environments can add to them in turn.

    Args:
        sources: The environment of each episode. Their steps are taken to have come in rounds, of
            which the last is whole.
        repeat: The steps for which each action was held, counted from its episode's start.

    Attributes:
        features: (rows, F), with room for more rows at the end.
        latest: (environments,): each one's last row.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        encoded: Sequence[Encoded],
        limit: int,
        device: torch.device,
        sources: Sequence[int] | None = None,
        repeat: int = 1,
    ) -> None:
        self._device, self._limit, self._repeat = device, limit, repeat
        pairs = zip(episodes, encoded, strict=True)
        rows = to_rows([episode._replace(rewards=each.rewards) for episode, each in pairs])
        self.features = np.concatenate([each.features for each in encoded], dtype=np.float32)
        self._actions, self._rewards = (rows[k].astype(np.float32) for k in ("action", "reward"))
        self._continues = (~rows["is_terminal"]).astype(np.float32)
        self._size = self._encoded = len(self.features)
        index, is_step = np.arange(self._size), ~rows["is_first"]
        # At either end of an episode, a row is its own neighbour.
        self._previous, self._following = index - is_step, index + np.roll(is_step, -1)
        self._ages = np.concatenate([np.arange(len(each.features)) for each in encoded])

        owner = np.repeat(sources or [0] * len(episodes), [len(each.features) for each in encoded])
        streams = [index[is_step & (owner == source)] for source in range(owner.max() + 1)]
        rounds = min(map(len, streams))
        self._steps = np.stack([stream[-rounds:] for stream in streams], axis=1).ravel()
        self._count, self.latest = len(self._steps), self._steps[-len(streams) :].copy()

    def begin(self, sources: Rows, features: Array) -> None:
        """Start new episodes in these environments."""
        rows = self._size + np.arange(len(sources))
        self._append(features, rows, np.float32(0), np.float32(0), np.float32(1))
        self.latest[sources] = rows

    def extend(self, features: Array, actions: Array, rewards: Array, continues: Array) -> None:
        """Add one step of every environment."""
        self._append(features, self.latest, actions, rewards, continues)
        self.latest = np.arange(self._size - len(features), self._size)

    def _append(self, *columns: Any) -> None:
        """Rows' features, previous rows, actions, rewards and continuation."""
        start, self._size = self._size, self._size + len(columns[0])
        if self._size > len(self._steps):
            room = self._size + self._size // 4 + 256
            names = ("features", "_previous", "_following", "_actions", "_rewards", "_continues")
            for name in (*names, "_steps", "_ages"):
                held = getattr(self, name)
                setattr(self, name, np.resize(held, (room, *held.shape[1:])))
        for ours, new in zip(self._columns(), columns, strict=True):
            ours[start : self._size] = new
        rows, previous = np.arange(start, self._size), columns[1]
        steps = rows[previous != rows]
        for row, before in zip(rows, previous, strict=True):
            self._ages[row] = 0 if before == row else self._ages[before] + 1
        self._following[rows] = rows
        self._following[self._previous[steps]] = steps
        self._steps[self._count : self._count + len(steps)] = steps
        self._count += len(steps)

    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.features, self._previous, self._actions, self._rewards, self._continues

    def additions(self) -> list[NDArray[Any]]:
        """What `begin` and `extend` have added. Encoding it again would round differently."""
        return [self.latest, *(column[self._encoded : self._size] for column in self._columns())]

    def restore(self, additions: Sequence[NDArray[Any]]) -> None:
        """Take up the `additions` of transitions that were made from the same episodes."""
        self._append(*additions[1:])
        self.latest = additions[0].copy()

    def recent(self, count: int) -> Rows:
        """The latest `count` steps, or all that there are, oldest first."""
        return self._steps[max(0, self._count - min(count, self._limit)) : self._count]

    def opens_action(self, steps: Rows) -> NDArray[np.bool_]:
        """Whether each step is the first of its action. The policy chose at no other."""
        return np.asarray((self._ages[steps] - 1) % self._repeat == 0)

    def draw(self, size: int, random: np.random.Generator) -> Rows:
        """First steps of actions, uniformly and with replacement.

        An action that its episode's end cut short is as likely as any, or falls would seem rare.
        """
        steps, drawn = self.recent(self._limit), np.empty(0, np.intp)
        while len(drawn) < size:
            tried = steps[random.integers(len(steps), size=size * (2 * self._repeat - 1))]
            drawn = np.append(drawn, tried[self.opens_action(tried)])
        return drawn[:size]

    def sample(
        self, size: int, random: np.random.Generator, horizon: int = 1, discount: float = 1.0
    ) -> Batch:
        """The transitions that begin with `size` drawn steps."""
        return self.batch(self.draw(size, random), horizon, discount)

    def batch(self, steps: Rows, horizon: int = 1, discount: float = 1.0) -> Batch:
        """The transitions that begin with these steps, and go on as `ahead` says."""
        last, rewards, continues = self.ahead(steps, horizon, discount)
        first, final = (self.features.take(rows, 0) for rows in (self._previous[steps], last))
        columns = first, self._actions.take(steps, 0), rewards, final, continues
        return Batch(*(torch.from_numpy(column).to(self._device) for column in columns))

    def ahead(self, steps: Rows, horizon: int, discount: float) -> tuple[Rows, Array, Array]:
        """Follow each step for `horizon` steps in all, or to the last row that its episode has.

        Returns:
            The rows reached, and `Batch`'s rewards and continuation.
        """
        path = self.walk(steps, horizon - 1)
        moved = path[:, 1:] != path[:, :-1]
        weights = np.float32(discount) ** np.arange(horizon, dtype=np.float32)
        rewards = self._rewards[steps] + (self._rewards[path[:, 1:]] * moved) @ weights[1:]
        return path[:, -1], rewards, weights[moved.sum(axis=1)] * self._continues[path[:, -1]]

    def walk(self, rows: Rows, length: int) -> Rows:
        """(B, |length| + 1): these rows and those after them, or if negative those before them.

        An episode's last row repeats, or its first.
        """
        links, path = self._following if length > 0 else self._previous, [rows]
        for _ in range(abs(length)):
            path.append(links[path[-1]])
        return np.array(path).T
