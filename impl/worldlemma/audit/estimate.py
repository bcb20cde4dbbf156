"""A figure with its 95% interval, or the reason that there is no figure."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special


@dataclass(frozen=True)
class Estimate:
    """A measured figure. An infinite one, or one from a single input, has no interval."""

    value: float
    interval: tuple[float, float] | None = None

    def is_within(self, share: float) -> bool:
        """Whether the interval reaches no further than `share` of the value to either side."""
        if self.interval is None:
            return False
        low, high = self.interval
        return high - low <= 2 * share * abs(self.value)

    def clipped(self, lowest: float, highest: float) -> Estimate:
        """The same, with the interval cut to the values that the figure can take."""
        if self.interval is None:
            return self
        low, high = self.interval
        return Estimate(self.value, (min(max(low, lowest), self.value), min(high, highest)))


@dataclass(frozen=True)
class Unmeasured:
    """Why a figure could not be measured."""

    reason: str


Figures = dict[str, Estimate | Unmeasured]


def unmeasured(reason: str, *names: str) -> Figures:
    """The same reason for several figures."""
    return dict.fromkeys(names, Unmeasured(reason))


def with_error(value: float, error: float, replicates: int) -> Estimate:
    """Student's interval for a standard error estimated from `replicates` values."""
    if replicates < 2 or not math.isfinite(value + error):
        return Estimate(value)
    reach = float(special.stdtrit(replicates - 1, 0.975)) * error
    return Estimate(value, (value - reach, value + reach))


def mean(samples: ArrayLike) -> Estimate:
    """The mean of non-negative independent samples."""
    x = np.asarray(samples, dtype=np.float64)
    if len(x) < 2 or not np.isfinite(x).all():
        return Estimate(float(x.mean()))
    error = float(x.std(ddof=1)) / math.sqrt(len(x))
    return with_error(float(x.mean()), error, len(x)).clipped(0, math.inf)


def proportion(hits: int, trials: int) -> Estimate:
    """A share, with Clopper and Pearson's interval."""
    low = special.betaincinv(hits, trials - hits + 1, 0.025) if hits else 0.0
    high = special.betaincinv(hits + 1, trials - hits, 0.975) if hits < trials else 1.0
    return Estimate(hits / trials, (float(low), float(high)))


def geometric_mean(samples: ArrayLike) -> Estimate:
    """The geometric mean of independent samples that are all at least 1."""
    logarithm = mean(np.log(np.asarray(samples, dtype=np.float64)))
    if logarithm.interval is None:
        return Estimate(math.exp(logarithm.value))
    low, high = logarithm.interval
    return Estimate(math.exp(logarithm.value), (math.exp(low), math.exp(high)))


def root_ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """sqrt(mean(a) / mean(b)) for paired squares a and b, by the delta method."""
    a, b = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    ratio = a.mean() / b.mean()
    linearised = mean(ratio + (a - ratio * b) / b.mean())
    if linearised.interval is None:
        return Estimate(math.sqrt(ratio))
    low, high = linearised.interval
    return Estimate(math.sqrt(ratio), (math.sqrt(max(low, 0)), math.sqrt(high)))


def jackknife(value: float, left_out: ArrayLike, blocks: float) -> Estimate:
    """From the statistic with one block left out, for some or all of `blocks` equal blocks."""
    x = np.asarray(left_out, dtype=np.float64)
    if len(x) < 2 or not np.isfinite(x).all():
        return Estimate(value)
    return with_error(value, (blocks - 1) / math.sqrt(blocks) * float(x.std(ddof=1)), len(x))
