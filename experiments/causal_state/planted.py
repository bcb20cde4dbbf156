"""Small systems in which some channels matter in awkward ways, beside others that do not.

The action pushes a cart, and the reward is minus the square of its position unless a case says
otherwise. Every array has shape (episodes, steps).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import signal

from worldlemma.csr import Episode
from worldlemma.csr.checks import Array
from worldlemma.csr.relevance.selection import select
from worldlemma.csr.relevance.series import Series

_SHAPE, _NOISE = (30, 100), 0.1
_STEP = np.broadcast_to(np.arange(_SHAPE[1]), _SHAPE)


def _smoothed(values: Array, keep: float) -> Array:
    return np.asarray(signal.lfilter([np.sqrt(1 - keep**2)], [1, -keep], values))


def _late(values: Array, steps: int) -> Array:
    return np.pad(values, ((0, 0), (steps, 0)))[:, :-steps]


class World:
    """A case asks for the signals that matter, and may change the cart or the distractors."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self.action = self.white()
        self.cart = _smoothed(_late(self.action, 1), 0.8)
        self.misreading: Array = np.zeros(_SHAPE)
        self.signals: list[Array] = []
        self.distractors = [self.slow(0.95), self.slow(0.95), self.white(), self.held()]

    def white(self) -> Array:
        return self._random.normal(size=_SHAPE)

    def slow(self, keep: float = 0.9) -> Array:
        return _smoothed(self.white(), keep)

    def held(self) -> Array:
        """One value an episode."""
        return np.repeat(self.white()[:, :1], _SHAPE[1], 1)

    def walk(self) -> Array:
        """A random walk that runs on from one episode to the next."""
        return np.asarray(self.white().cumsum().reshape(_SHAPE) / 25)

    def shown(self, values: Array | None = None) -> Array:
        """Add a channel that matters: by default a slow one."""
        self.signals.append(self.slow() if values is None else values)
        return self.signals[-1]

    def flag(self) -> Array:
        return self.shown(np.sign(self.slow()))

    def paid(self, extra: Array | float = 0.0) -> Array:
        return np.asarray(extra - self.cart**2)

    def pushed(self, force: Array) -> Array:
        self.cart = _smoothed(_late(force, 1), 0.8)
        return self.paid()

    def misread(self, error: Array) -> Array:
        self.misreading = error
        return self.paid()

    def among(self, *distractors: Array) -> Array:
        self.distractors = list(distractors)
        return self.paid()


Case = Callable[[World], Array]

DEVELOPED_ON: dict[str, Case] = {
    "Correlated distractors": lambda w: w.among(*(d + w.distractors[0] for d in w.distractors)),
    "Drifting distractors": lambda w: w.among(w.walk(), w.walk(), w.white().cumsum(1) / 5),
    "A goal for each episode": lambda w: -np.abs(w.cart - w.shown(w.held())),
    "A goal that drifts": lambda w: -np.abs(w.cart - w.shown(w.walk())),
    "A goal shown 80 steps ahead": lambda w: -np.abs(w.cart - _late(w.shown(), 80)),
    "Twelve goals at once": lambda w: w.paid(
        -sum((w.cart - w.shown()) ** 2 for _ in range(12)) / 12
    ),
    "A weak linear reward": lambda w: w.paid(0.1 * w.shown()),
    "A rippled reward": lambda w: w.paid(np.sin(5 * w.shown())),
    "A narrow bonus": lambda w: w.paid(5.0 * (np.abs(w.cart - w.shown()) < 0.03)),
    "A reward in rare states": lambda w: w.paid(5 * (w.cart > 2) * w.shown()),
    "A reward at the last step": lambda w: w.paid(10 * (_STEP == 99) * w.cart * w.shown(w.held())),
    "A clock": lambda w: w.paid(w.shown(np.sin(_STEP / 8))),
    "The parity of two flags": lambda w: w.paid(w.flag() * w.flag()),
    "A wind that acts 12 steps later": lambda w: w.pushed(w.action + _late(w.shown(), 12) / 2),
    "A flag that reverses the action": lambda w: w.pushed(w.action * w.flag()),
    "A signal of turbulence": lambda w: w.pushed(w.action + 1.5 * w.white() * (w.shown() > 0)),
}
"""The tests were shaped on these, with other seeds."""

HELD_OUT: dict[str, Case] = {
    "A price that scales the reward": lambda w: w.paid() * np.exp(w.shown() / 3),
    "A price of acting": lambda w: w.paid(-(w.action**2) * (w.shown() > 0)),
    "An obstacle": lambda w: w.paid(-3.0 * (np.hypot(w.cart - w.shown(), w.shown()) < 0.7)),
    "The nearer of two goals": lambda w: -np.minimum(*(abs(w.cart - w.shown()) for _ in range(2))),
    "A goal's speed": lambda w: -np.abs(w.cart - 2 * np.diff(w.shown(), prepend=0)),
    "A rare alarm": lambda w: w.paid(-5 * (w.shown(1.0 * (w.slow() > 2)) * w.cart > 0)),
    "A brake that is sometimes on": lambda w: w.pushed(w.action * (np.abs(w.shown()) < 1.3)),
    "A mass for each episode": lambda w: w.pushed(w.action * np.exp(w.shown(w.held()) / 5)),
    "A flag of a noisy sensor": lambda w: w.misread(w.white() * (w.flag() > 0) / 2),
    "The parity of three flags": lambda w: w.paid(w.flag() * w.flag() * w.flag()),
}
"""Written after the tests were settled."""

CASES = DEVELOPED_ON | HELD_OUT


def measure(case: str, seed: int) -> dict[str, Any]:
    """One review of 3,000 random steps, with noise on every channel and on the reward."""
    world = World(seed)
    rewards = CASES[case](world) + _NOISE * world.white()
    channels = [world.cart + world.misreading, *world.signals, *world.distractors]
    seen = np.stack([each + _NOISE * world.white() for each in channels], -1)
    episodes = [Episode(*e) for e in zip(seen, world.action[..., None], rewards, strict=True)]
    size = len(channels)
    basis = select(Series.of(episodes), np.full(size, _NOISE), np.eye(size)).basis
    return tally(basis, size - len(world.distractors))


def tally(basis: Array, own: int) -> dict[str, Any]:
    """What `basis` (K, D) does to the first `own` sources, which matter, and to the others.

    One counts as lost if under 80% of its variance is kept, and as dropped if under 20% is.
    """
    shares = np.square(basis).sum(0)
    return {
        "matter": own,
        "lost": int(np.sum(shares[:own] < 0.8)),
        "distractors": len(shares) - own,
        "dropped": int(np.sum(shares[own:] < 0.2)),
    }
