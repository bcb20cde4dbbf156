"""Episodes end to end, and the regressions that the tests of relevance are built on.

Shape letters: N rows, D channels, A actions, F features, O outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode
from worldlemma.csr.units import centre_and_scale

_LIMIT = 6.0  # standard deviations
_SPANS = (0, 1, 2, 3, 5, 9, 17)
_LONGEST_ORDER = 24
_WAVES = 128
_RIDGE = 1e-4


@dataclass(frozen=True)
class Series:
    """One row to an observation, with the action that followed it and that action's reward."""

    observations: Array
    """(N, D), with gaps bridged."""
    actions: Array
    """(N, A), standardised; 0 where there is none."""
    rewards: Array
    """(N,), likewise."""
    acted: Array
    """(N,): whether there is an action."""
    ages: Array
    """(N,): the steps since the episode began."""

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> Series:
        """From checked episodes, with NaN for every faulty reading."""
        ages = [np.arange(len(each.observations)) for each in episodes]
        acted = np.concatenate([age < each.steps for age, each in zip(ages, episodes, strict=True)])
        seen = np.concatenate([each.observations for each in episodes], dtype=np.float64)
        for column in seen.T:  # from its own readings alone, or filling would link the channels
            known = np.flatnonzero(~np.isnan(column))
            column[:] = np.interp(np.arange(len(seen)), known, column[known]) if len(known) else 0
        done = np.zeros((len(seen), episodes[0].actions.shape[1] + 1))
        given = np.concatenate([np.column_stack([e.actions, e.rewards]) for e in episodes])
        centre, scale = centre_and_scale(given)
        done[acted] = (given - centre) / scale
        return cls(seen, done[:, :-1], done[:, -1], acted, np.concatenate(ages))

    @property
    def continues(self) -> Array:
        """(N,): whether the next row is of the same episode."""
        return np.append(self.ages[1:] > 0, False)

    @property
    def order(self) -> int:
        """How many earlier steps an autoregression can use, and still have most rows to fit."""
        return int(np.clip(np.quantile(self.ages, 0.25), 1, _LONGEST_ORDER))

    def earlier(self, values: Array, lag: int) -> Array:
        """`values` (N, ·) as they were `lag` steps before, or else at the episode's start."""
        return np.asarray(values[np.arange(len(values)) - np.minimum(self.ages, lag)])

    def history(self, values: Array) -> Array:
        """(N, 6, ·): the last three values, and the means of the 2, 4 and 8 before those."""
        spans = [range(*ends) for ends in pairwise(_SPANS)]
        return np.stack([sum(self.earlier(values, k) for k in s) / len(s) for s in spans], 1)

    def innovations(self, values: Array) -> Array:
        """What each column's own past does not predict of it. 0 until there is enough past."""
        rows = np.flatnonzero(self.ages >= self.order)
        result = np.zeros_like(values)
        for column, surprises in zip(values.T, result.T, strict=True):
            past = column[rows[:, None] - np.arange(1, self.order + 1)]
            surprises[rows] = ridge(past, column[rows, None])[1][:, 0]
        return result


def standardised(values: Array) -> Array:
    """Columns of mean 0 and variance 1, with wild values clipped. A constant one is 0."""
    centre, scale = centre_and_scale(values)
    return np.asarray(np.clip((values - centre) / scale, -_LIMIT, _LIMIT))


def ridge(inputs: Array, targets: Array) -> tuple[Array, Array]:
    """Weights (F, O) and residuals (N, O) of a barely damped regression with an intercept."""
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    damping = _RIDGE * len(inputs) * np.eye(inputs.shape[1])
    weights = np.linalg.solve(inputs.T @ inputs + damping, inputs.T @ targets)
    return weights, targets - inputs @ weights


class Regression:
    """A smooth nonlinear fit: linear in the inputs (N, F) and in fixed random cosines of them.

    Attributes:
        residuals: (N, O).
    """

    def __init__(self, inputs: Array, targets: Array) -> None:
        random, size = np.random.default_rng(0), inputs.shape[1]
        self._frequencies = random.standard_normal((size, _WAVES)) / np.sqrt(max(size, 1))
        angles = inputs @ self._frequencies + random.uniform(0, 2 * np.pi, _WAVES)
        self._angles = angles.astype(np.float32)  # whose cosines are far quicker
        weights, self.residuals = ridge(np.column_stack([inputs, np.cos(self._angles)]), targets)
        self._linear, self._waves = weights[:size], weights[size:]

    def slopes(self, output: int) -> Array:
        """The derivative (N, F) of one fitted output by each input."""
        turning = np.sin(self._angles) * self._waves[:, output]
        return np.asarray(self._linear[:, output] - turning @ self._frequencies.T)
