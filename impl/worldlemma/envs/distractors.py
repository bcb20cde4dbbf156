"""Channels that no action moves and no reward depends on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import RecordConstructorArgs
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt

from worldlemma._core.errors import InputError
from worldlemma._core.settings import settings
from worldlemma.envs.wrappers import Env, Stream, vector_space

_Count = Annotated[int, Field(ge=0, le=1024)]
_PERSISTENCE = 0.95
_PERIODS = 10.0, 100.0


@settings
class Distractors:
    """How many distractors of each kind follow a task's own channels. Each has variance 1."""

    white: _Count = 0
    """Gaussian, and new at every step."""
    slow: _Count = 0
    """Gaussian, with a correlation of 0.95 from one step to the next."""
    periodic: _Count = 0
    """Sinusoids with periods from 10 to 100 steps, and new phases in every episode."""
    mixed: bool = False
    """Whether a random rotation then mixes all the channels, the task's own included."""
    seed: NonNegativeInt = 0
    """Chooses the periods and the rotation, which are part of the task and never change."""

    def __post_init__(self) -> None:
        if self.mixed and not self.count:
            raise InputError("There are no distractors to mix in. Set white, slow or periodic.")

    @property
    def count(self) -> int:
        return self.white + self.slow + self.periodic

    def __str__(self) -> str:
        counts = {"white": self.white, "slow": self.slow, "periodic": self.periodic}
        kinds = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        return f"{kinds or 'no'} distractors" + ", mixed in" * self.mixed


DistractorsLike = Distractors | Mapping[str, Any] | None


def with_distractors(env: Env, distractors: DistractorsLike) -> Env:
    """`env` with these distractors, or `env` itself if there are none."""
    if isinstance(distractors, Mapping):
        distractors = Distractors(**distractors)
    if not isinstance(distractors, Distractors | None):
        raise InputError(
            f"distractors is {distractors!r}. Say how many of each kind, as in "
            "Distractors(slow=8, periodic=8) or {'white': 4, 'mixed': True}."
        )
    return Distracted(env, **asdict(distractors)) if distractors and distractors.count else env


class Distracted(gymnasium.ObservationWrapper[Any, Any, Any], RecordConstructorArgs):
    """Append distractors to a vector observation. `options` are the fields of `Distractors`.

    `reset(seed=...)` seeds them apart from the task, whose states and rewards stay as they were.
    """

    def __init__(self, env: Env, **options: Any) -> None:
        RecordConstructorArgs.__init__(self, **options)
        gymnasium.ObservationWrapper.__init__(self, env)
        self._kinds = kinds = Distractors(**options)
        size = vector_space(env).shape[0] + kinds.count
        fixed = np.random.default_rng(kinds.seed)
        shortest, longest = np.log(_PERIODS)
        self._speeds = 2 * np.pi / np.exp(fixed.uniform(shortest, longest, kinds.periodic))
        self._rotation = None
        if kinds.mixed:
            basis, triangle = np.linalg.qr(fixed.standard_normal((size, size)))
            self._rotation = basis * np.sign(triangle.diagonal())  # uniform over all of them
        self._random = Stream.DISTRACTORS.seeded(None)
        self._slow, self._phases = np.zeros(kinds.slow), np.zeros(kinds.periodic)
        self.observation_space = Box(-np.inf, np.inf, (size,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._random = Stream.DISTRACTORS.seeded(seed)
        self._slow = self._random.standard_normal(self._kinds.slow)
        self._phases = self._random.uniform(0, 2 * np.pi, self._kinds.periodic)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: NDArray[np.float32]) -> NDArray[np.float32]:
        white = self._random.standard_normal(self._kinds.white)
        shocks = self._random.standard_normal(self._kinds.slow)
        self._slow = _PERSISTENCE * self._slow + np.sqrt(1 - _PERSISTENCE**2) * shocks
        self._phases = self._phases + self._speeds
        shown = np.concatenate([observation, white, self._slow, np.sqrt(2) * np.sin(self._phases)])
        return (shown if self._rotation is None else self._rotation @ shown).astype(np.float32)
