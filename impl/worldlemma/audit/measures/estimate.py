"""A figure with its 95% interval, or the reason that there is no figure."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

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

    def through(self, increasing: Callable[[float], float]) -> Estimate:
        """The estimate of an increasing function of the figure."""
        if self.interval is None:
            return Estimate(increasing(self.value))
        low, high = self.interval
        return Estimate(increasing(self.value), (increasing(low), increasing(high)))

    def clipped(self, lowest: float, highest: float) -> Estimate:
        """The same, with the interval cut to the values that the figure can take."""
        if self.interval is None:
            return self
        low, high = self.interval
        low, high = min(max(low, lowest), self.value), min(high, highest)
        return Estimate(self.value, (float(low), float(high)))


@dataclass(frozen=True)
class Unmeasured:
    """Why a figure could not be measured."""

    reason: str


class NotMeasurable(Exception):
    """Raised with the reason that something cannot be measured. `attempt` catches it."""


Figures = dict[str, Estimate | Unmeasured]


def attempt(names: Iterable[str], measure: Callable[[], Figures]) -> Figures:
    """What `measure` gives, or else the reason that it raises, under each of the names."""
    try:
        return measure()
    except NotMeasurable as error:
        return unmeasured(str(error), *names)


def attempt_each(**measures: Callable[[], Estimate]) -> Figures:
    """What each of the `measures` gives, or else the reason that it raises."""
    figures: Figures = {}
    for name, measure in measures.items():
        try:
            figures[name] = measure()
        except NotMeasurable as error:
            figures[name] = Unmeasured(str(error))
    return figures


def unmeasured(reason: str, *names: str) -> Figures:
    """The same reason for several figures."""
    return dict.fromkeys(names, Unmeasured(reason))


def with_error(value: float, error: float, replicates: int) -> Estimate:
    """Student's interval for a standard error estimated from `replicates` values."""
    if replicates < 2 or not math.isfinite(value + error):
        return Estimate(value)
    reach = float(special.stdtrit(replicates - 1, 0.975)) * error
    return Estimate(value, (value - reach, value + reach))


def signed_mean(samples: ArrayLike) -> Estimate:
    """The mean of independent samples."""
    x = np.asarray(samples, dtype=np.float64)
    if len(x) < 2 or not np.isfinite(x).all():
        return Estimate(float(x.mean()))
    return with_error(float(x.mean()), float(x.std(ddof=1)) / math.sqrt(len(x)), len(x))


def mean(samples: ArrayLike) -> Estimate:
    """The mean of independent samples that cannot be negative."""
    return signed_mean(samples).clipped(0, math.inf)


def proportion(hits: int, trials: int) -> Estimate:
    """A share, with Clopper and Pearson's interval."""
    low = special.betaincinv(hits, trials - hits + 1, 0.025) if hits else 0.0
    high = special.betaincinv(hits + 1, trials - hits, 0.975) if hits < trials else 1.0
    return Estimate(hits / trials, (float(low), float(high)))


def geometric_mean(samples: ArrayLike) -> Estimate:
    """The geometric mean of independent samples that are all at least 1."""
    return mean(np.log(np.asarray(samples, dtype=np.float64))).through(math.exp)


def signed_ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """mean(a) / mean(b) for independent pairs (a, b), by the delta method."""
    a, b = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    value = a.mean() / b.mean()
    return signed_mean(value + (a - value * b) / b.mean())


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """mean(a) / mean(b) for independent pairs (a, b) that cannot be negative."""
    return signed_ratio(numerators, denominators).clipped(0, math.inf)


def jackknife(value: float, left_out: ArrayLike, blocks: float) -> Estimate:
    """From the statistic with one block left out, for some or all of `blocks` equal blocks."""
    x = np.asarray(left_out, dtype=np.float64)
    if len(x) < 2 or not np.isfinite(x).all():
        return Estimate(value)
    return with_error(value, (blocks - 1) / math.sqrt(blocks) * float(x.std(ddof=1)), len(x))


def as_columns(figures: Figures) -> dict[str, Any]:
    """Each figure's value or None under its name, beside `intervals` and `unmeasured`."""
    measured = {name: f for name, f in figures.items() if isinstance(f, Estimate)}
    return {
        **{name: measured[name].value if name in measured else None for name in figures},
        "intervals": {name: f.interval for name, f in measured.items() if f.interval},
        "unmeasured": {name: f.reason for name, f in figures.items() if isinstance(f, Unmeasured)},
    }
