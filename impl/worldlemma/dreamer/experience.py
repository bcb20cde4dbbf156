"""Playing environments side by side, and replaying what happened.

A row describes the arrival at one frame: `observation`, either (H, W, C) uint8 or (D,) float32,
the one-hot `action` that led to it, the `reward` that came with it, and `is_first`, `is_last` and
`is_terminal`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.envs.tasks import PIXEL_TASKS

Rows = dict[str, NDArray[Any]]

ENVIRONMENTS = {name.lower(): gymnasium.spec(f"worldlemma/{name}-v0") for name in PIXEL_TASKS}
ENVIRONMENTS["pong-84"] = replace(ENVIRONMENTS["pong"], kwargs={"size": 84, "stack": 4})


def open_env(name: str) -> gymnasium.Env[Any, Any]:
    """One of `ENVIRONMENTS`, or a Gymnasium id, if Dreamer can observe it and act in it."""
    try:
        env = gymnasium.make(ENVIRONMENTS.get(name, name), disable_env_checker=True)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise InputError(
            f"Cannot make the environment {name!r}: {error} Use one of {', '.join(ENVIRONMENTS)}, "
            "or a Gymnasium id such as package:Name-v0."
        ) from error
    seen, actions = env.observation_space, env.action_space
    if not ((is_frame(seen) or _is_vector(seen)) and isinstance(actions, spaces.Discrete)):
        env.close()
        raise InputError(
            "Dreamer needs discrete actions, and either uint8 frames (H, W, C) or vectors. "
            f"{name} has {actions} and {seen}. Wrap it, and register the wrapped environment."
        )
    return env


def is_frame(space: gymnasium.Space[Any]) -> bool:
    """Whether observations are uint8 frames, grey or with their channels last."""
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)


def _is_vector(space: gymnasium.Space[Any]) -> bool:
    """Whether observations are numbers and categories that lose nothing by being put in a row."""
    if isinstance(space, spaces.Dict):
        return all(map(_is_vector, space.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(_is_vector, space))
    if isinstance(space, spaces.Box):
        return len(space.shape) < 3 and not is_frame(space)
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


class Player:
    """One environment, played a row at a time.

    Each episode has its own seed. So its seed and actions are all that must be stored to bring
    the environment back, which needs no pickle.

    Args:
        name: As for `open_env`.
        seed: Of the episodes' seeds.
        multiple: Frames are padded with black, below and right, until this divides their sides.

    Attributes:
        shape: Of a row's observation.
    """

    def __init__(self, name: str, seed: Sequence[int], multiple: int = 1) -> None:
        self._name, self.env = name, open_env(name)
        seen, space = self.env.observation_space, self.env.action_space
        assert isinstance(space, spaces.Discrete)
        self.shape: tuple[int, ...] = (spaces.flatdim(seen),)
        if seen.shape and is_frame(seen):
            height, width, colours = (*seen.shape, 1)[:3]
            self.shape = (height + -height % multiple, width + -width % multiple, colours)
        self.actions, self._first_action = int(space.n), int(space.start)
        self._seed, self._episodes = list(seed), 0
        self._taken: list[int] = []
        self.row: Rows = {}
        self.score = 0.0
        self.info: dict[str, Any] = {}

    @property
    def length(self) -> int:
        """The actions taken in this episode."""
        return len(self._taken)

    def advance(self, action: int) -> Rows:
        """The next row: the result of `action`, or a new episode's first if the last has ended."""
        if not self.row or self.row["is_last"]:
            return self.begin_episode()
        frame, reward, terminal, truncated, self.info = self.env.step(self._first_action + action)
        if not math.isfinite(reward):
            raise InputError(f"{self._name} gave the reward {reward}. Make its rewards finite.")
        self._taken.append(action)
        self.score += float(reward)
        self.row = self._make_row(frame, action, float(reward), terminal, terminal or truncated)
        return self.row

    def begin_episode(self) -> Rows:
        """The first row of a new episode."""
        seed = np.random.default_rng([*self._seed, self._episodes]).integers(2**31)
        frame, self.info = self.env.reset(seed=int(seed))
        self._episodes, self._taken, self.score = self._episodes + 1, [], 0.0
        self.row = self._make_row(frame, None, 0.0, False, False)
        return self.row

    def _make_row(
        self, frame: Any, action: int | None, reward: float, terminal: bool, last: bool
    ) -> Rows:
        return {
            "observation": self._observation(frame),
            "action": (np.arange(self.actions) == action).astype(np.float32),
            "reward": np.array(reward, np.float32),
            "is_first": np.array(action is None),
            "is_last": np.array(last, bool),
            "is_terminal": np.array(terminal, bool),
        }

    def _observation(self, seen: Any) -> NDArray[Any]:
        if len(self.shape) == 3:
            padded = np.zeros(self.shape, np.uint8)
            padded[: seen.shape[0], : seen.shape[1]] = np.atleast_3d(seen)
            return padded
        vector = np.array(spaces.flatten(self.env.observation_space, seen), np.float32)
        if not np.isfinite(vector).all():
            raise InputError(f"{self._name} gave the observation {seen}. Make its entries finite.")
        return vector

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs."""
        return {"episodes": self._episodes, "taken": np.array(self._taken, int), "row": self.row}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Play the episode again up to a `snapshot`. If it does not repeat, begin another."""
        self._episodes = snapshot["episodes"] - 1
        self.begin_episode()
        for action in snapshot["taken"].tolist():
            if not self.row["is_last"]:
                self.advance(action)
        if not all(np.array_equal(self.row[key], old) for key, old in snapshot["row"].items()):
            self.row = {}

    def close(self) -> None:
        self.env.close()


def stack_rows(rows: Sequence[Rows], axis: int = 0) -> Rows:
    """Join rows along a new axis."""
    return {key: np.stack([row[key] for row in rows], axis) for key in rows[0]}


class ReplayBuffer:
    """The newest `capacity` ticks, where a tick is one row from each environment.

    Attributes:
        unsaved: The ticks added since the trainer last emptied this list.
    """

    def __init__(self, capacity: int) -> None:
        self.ticks = 0
        self.unsaved: list[Rows] = []
        self._capacity = capacity
        self._arrays: Rows = {}

    def add(self, rows: Rows) -> None:
        """Append one tick: arrays (envs, ...)."""
        for key, array in rows.items():
            if key not in self._arrays:
                self._arrays[key] = np.zeros((self._capacity, *array.shape), array.dtype)
            self._arrays[key][self.ticks % self._capacity] = array
        self.unsaved.append(rows)
        self.ticks += 1

    def sample(self, batch: int, length: int, random: np.random.Generator) -> Rows:
        """Clips (length, batch, ...) drawn uniformly. They may cross the end of an episode."""
        starts = random.integers(
            max(self.ticks - self._capacity, 0), self.ticks - length + 1, batch
        )
        envs = random.integers(self._arrays["reward"].shape[1], size=batch)
        ticks = (starts + np.arange(length)[:, None]) % self._capacity
        return {key: array[ticks, envs] for key, array in self._arrays.items()}
