"""One environment as an agent's trainer presented it: its inputs, its actions and their repeat."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from worldlemma._core.errors import InputError
from worldlemma._core.wording import counted, joined
from worldlemma.audit.playing.environment import Environment
from worldlemma.audit.playing.observations import Array, Misfit, Sight
from worldlemma.protocols import ActionPart, Interface, Traits

LONGEST_EPISODE = 27_000
"""Actions, where nothing else sets a limit. It is Atari's usual one."""
_NO_BOUND = 1e30  # people write the largest float where they mean none


class Arrival(NamedTuple):
    """What a step gave, as `Clips` lays it out."""

    observation: Array
    extras: Array | None
    reward: float = 0.0
    terminal: bool = False
    last: bool = False


class Stage:
    """Actions are coded as in `Clips`. Its methods raise `InputError` if the two do not fit.

    Args:
        action_repeat: In place of the agent's own.

    Attributes:
        repeat: The environment's steps for each action.
    """

    def __init__(self, environment: Environment, traits: Traits, action_repeat: int | None) -> None:
        self._name, self._env = environment.name, environment.make()
        self._sight, self._steps = Sight(self._env, traits), 0
        self._wanted = traits.interface or Interface(observation=(), unit_actions=False)
        skip = self._env.spec.kwargs.get("frameskip") if self._env.spec else None
        own = self._wanted.action_repeat // (skip if isinstance(skip, int) else 1)
        self.repeat = action_repeat or max(own, 1)
        with self._explained():
            self.parts = action_parts(self._env.action_space)
            if self._wanted.actions and _merged(self._wanted.actions) != _merged(self.parts):
                raise Misfit(
                    f"the agent takes {_described(self._wanted.actions)}, and the environment "
                    f"{_described(self.parts)}"
                )
        self.action_size = sum(part.size for part in self.parts)

    @property
    def notes(self) -> list[str]:
        """What stands between the agent and the environment."""
        repeat = f"Each action is repeated for {counted(self.repeat, 'step')} of the environment."
        return [*self._wanted.notes, *[repeat] * (self.repeat > 1), *self._sight.notes]

    def reset(self, seed: int) -> Arrival:
        self._steps = 0
        with self._explained():
            return Arrival(*self._sight(self._env.reset(seed=seed)[0], 0.0, first=True))

    def step(self, action: Array) -> Arrival:
        total, self._steps = 0.0, self._steps + 1
        with self._explained():
            for _ in range(self.repeat):
                seen, reward, terminal, cut, _ = self._env.step(self._decoded(action))
                total += float(reward)
                if terminal or cut:
                    break
            observation, extras = self._sight(seen, total, first=False)
        if not (math.isfinite(total) and np.isfinite(observation).all()):
            raise InputError(f"{self._name} gave a reward or an observation that is not finite.")
        cut = cut or self._steps >= (self._wanted.time_limit or LONGEST_EPISODE)
        return Arrival(observation, extras, total, bool(terminal), bool(terminal or cut))

    def random_action(self, random: np.random.Generator) -> Array:
        """Uniform among the choices or within the bounds, or in [-1, 1] where there are none."""
        space = self._env.action_space
        if not isinstance(space, spaces.Box):
            choices = [np.arange(p.size) == random.integers(p.size) for p in self.parts]
            return np.concatenate(choices).astype(np.float32)
        unit = random.uniform(-1, 1, self.action_size)
        return (unit if self._wanted.unit_actions else _stretched(unit, space)).astype(np.float32)

    def close(self) -> None:
        self._env.close()

    def _decoded(self, action: Array) -> Any:
        space = self._env.action_space
        if not isinstance(space, spaces.Box):
            parts = np.split(action, np.cumsum([part.size for part in self.parts[:-1]], dtype=int))
            chosen = np.concatenate([np.arange(len(part)) == part.argmax() for part in parts])
            return spaces.unflatten(space, chosen)
        values = _stretched(action, space) if self._wanted.unit_actions else action
        values = values if np.issubdtype(space.dtype, np.floating) else values.round()
        return values.reshape(space.shape).clip(space.low, space.high).astype(space.dtype)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Misfit as error:
            raise Misfit(f"{self._name} does not fit the model: {error}.") from error
        except Exception as error:
            raise InputError(f"{self._name} failed: {type(error).__name__}: {error}") from error


def action_parts(space: spaces.Space[Any]) -> tuple[ActionPart, ...]:
    """How the actions of a space are coded. Raises `Misfit` for a space that has no such code."""
    if isinstance(space, spaces.Discrete):
        return (ActionPart(int(space.n), True),)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(ActionPart(int(size), True) for size in space.nvec.flat)
    if isinstance(space, spaces.Box):
        return (ActionPart(space.low.size, False),)
    raise Misfit(f"its actions are {space}. Wrap it to take a Box, Discrete or MultiDiscrete")


def _stretched(unit: Array, space: spaces.Box) -> Array:
    """From [-1, 1] to the bounds, where it has them."""
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    bounded = (space.bounded_below & space.bounded_above).ravel()
    bounded &= np.maximum(-low, high) < _NO_BOUND
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return np.where(bounded, low + (unit.clip(-1, 1) + 1) / 2 * (high - low), unit)


def _merged(parts: tuple[ActionPart, ...]) -> tuple[ActionPart, ...]:
    if any(part.discrete for part in parts):
        return parts
    return (ActionPart(sum(part.size for part in parts), False),)


def _described(parts: tuple[ActionPart, ...]) -> str:
    return joined(
        [
            f"one of {p.size} discrete actions"
            if p.discrete
            else counted(p.size, "continuous value")
            for p in _merged(parts)
        ]
    )
