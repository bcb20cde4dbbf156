"""A small system in which it is known what matters."""

import numpy as np
from scipy import signal

from worldlemma.csr import Episode
from worldlemma.csr.relevance.selection import select
from worldlemma.csr.relevance.series import Series


def drift(inputs, keep):
    return signal.lfilter([np.sqrt(1 - keep**2)], [1, -keep], inputs, axis=1)


class World:
    """A cart that the action pushes, a signal that runs by itself, and two distractors."""

    def __init__(self, seed=0, episodes=20, wind=0.0):
        self.random = random = np.random.default_rng(seed)
        self.actions, shocks, flips, heavy = random.normal(size=(4, episodes, 100))
        self.signal = drift(shocks, 0.9)
        self.cart = drift(np.pad(self.actions + wind * self.signal, ((0, 0), (1, 0)))[:, :-1], 0.8)
        self.distractors = np.sign(drift(flips, 0.6)), drift(heavy**3, -0.5) / 3

    def observations(self, signal=None):
        clean = np.stack([self.cart, self.signal if signal is None else signal, *self.distractors])
        return self.random.normal(np.moveaxis(clean, 0, -1), 0.1)

    def episodes(self, rewards, signal=None, mixing=None):
        seen = self.observations(signal) @ (np.eye(4) if mixing is None else mixing.T)
        return [Episode(*each) for each in zip(seen, self.actions[..., None], rewards, strict=True)]

    def selection(self, rewards, **options):
        return select(Series.of(self.episodes(rewards, **options)), np.full(4, 0.1), np.eye(4))


def late(values, steps):
    return np.pad(values, ((0, 0), (steps, 0)))[:, :-steps]
