"""The steps of a user's own loop, recorded as a replay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.audit.playing.observations import channels_last
from worldlemma.runs.recording import Recording

Array = NDArray[Any]

_FEWEST_SIGNS = 3


@dataclass
class _Latest:
    """An environment's newest row. It is recorded once it is known whether the episode goes on."""

    observation: Array
    action: Array
    reward: float
    score: float
    ended: bool = False
    moved: bool = False
    """Whether the step that led here changed the observation."""


class Steps:
    """Turns Gymnasium's transitions into the rows of a `Recording`.

    Attributes:
        count: The transitions so far.
    """

    def __init__(self, action_space: spaces.Space[Any] | None, capacity: int, seed: int) -> None:
        self.recording, self.count = Recording(capacity, seed), 0
        self._space, self._latest = action_space, dict[Hashable, _Latest]()
        self._shapes: tuple[tuple[int, ...], ...] = ()
        self._joins = Counter[str]()

    def doubts(self) -> Iterator[str]:
        """Signs that the steps were not added as they happened. Each may have an innocent cause."""
        if self._joins["replaced"] >= max(_FEWEST_SIGNS, self._joins["restarted"]):
            yield (
                "Episodes end on the observation that the next one starts from. If the environment "
                "resets within that step, give the monitor the true last one, such as "
                'info["final_obs"]. Until then, sound parts may be found faulty.'
            )
        if self._joins["broken"] >= max(_FEWEST_SIGNS, self.count / 2):
            yield (
                "Most steps do not start from the observation that the one before led to, so each "
                "is taken for an episode. With several environments, say which took it with `env`."
            )

    def add(
        self,
        env: Hashable,
        transition: tuple[Any, Any, Any, Any],
        terminated: Any,
        truncated: Any,
    ) -> float | None:
        """Record an observation, action, reward and next observation. At an end, the return."""
        before, after = _observation(transition[0]), _observation(transition[3])
        reward, terminated = _one(transition[2], "reward"), bool(_one(terminated, "`terminated`"))
        ended, action = (
            bool(_one(truncated, "`truncated`")) or terminated,
            self._action(transition[1]),
        )
        self._shapes = self._shapes or (before.shape, before.shape, action.shape)
        if (shapes := (before.shape, after.shape, action.shape)) != self._shapes:
            raise InputError(
                f"The observation, the next one and the action have the shapes {shapes}, where "
                f"{self._shapes} were expected."
            )
        latest = self._latest.get(env)
        follows = latest is not None and np.array_equal(latest.observation, before, equal_nan=True)
        if latest is not None and latest.ended and follows and not reward:
            del self._latest[env]  # a vector environment spends this step on its reset
            return None
        if latest is not None and latest.ended:
            self._joins["replaced" if follows and latest.moved else "restarted"] += 1
        elif latest is not None:
            self._joins["broken"] += not follows
            self.recording.add(
                env, latest.observation, latest.action, latest.reward, last=not follows
            )
        if latest is None or latest.ended or not follows:
            latest = _Latest(before, np.zeros_like(action), 0.0, 0.0)
            self.recording.add(env, before, latest.action, first=True)
        self.count += 1
        moved = ended and not np.array_equal(before, after, equal_nan=True)
        self._latest[env] = _Latest(after, action, reward, latest.score + reward, ended, moved)
        if ended:
            self.recording.add(env, after, action, reward, terminal=terminated, last=True)
        return self._latest[env].score if ended else None

    def _action(self, given: Any) -> Array:
        values, space = _numbers(given, "action"), self._space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            if values.size == np.prod(space.shape or 1):
                index = values.astype(space.dtype).reshape(space.shape or ())
                if index not in space:
                    raise InputError(f"The action {values.tolist()} is not in {space}.")
                values = np.asarray(spaces.flatten(space, index))
        elif space is None and values.dtype.kind != "f":
            raise InputError("The action is an integer. Give the monitor the `action_space`.")
        return values.astype(np.float32).ravel()


def _one(given: Any, name: str) -> float:
    if (values := _numbers(given, name)).size != 1:
        raise InputError(
            f"The {name} has the shape {values.shape}. Add the step of one environment at a time, "
            "with env=0, env=1 and so on."
        )
    return float(values.item())


def _numbers(given: Any, name: str) -> Array:
    if isinstance(given, Tensor):
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() else given
    if (values := np.array(np.asarray(given))).dtype.kind not in "biuf":
        raise InputError(f"The {name} is a {type(given).__name__}. Give one array of numbers.")
    return values


def _observation(given: Any) -> Array:
    """Frames (H, W, C), or a vector."""
    values = _numbers(given, "observation")
    if values.dtype == np.uint8 and values.ndim > 1:
        return channels_last(values)
    values = values.astype(np.float32)
    return channels_last(values) if values.ndim > 2 else values.ravel()
