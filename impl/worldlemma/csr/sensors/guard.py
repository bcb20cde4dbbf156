"""The guard: on each channel, the model is believed only while the readings bear it out.

An estimate y - λ (y - μ), from a prediction μ whose error has variance S, is better than the
reading y exactly when λ S < 2 σ². A model breaks that when it is surer than it should be: on states
that it has not seen, or when the noise has fallen. So the model is one hypothesis among several.
The others are trend filters from sluggish to nimble, some of which borrow the model's predicted
change. Each is tried at several noise levels. Bayes' rule weighs them by how well they predicted
the readings so far, and allows that the right one may change at any step.

Values are in standard deviations of the fitted noise.
Shape letters: B batch, D channels, L noise levels, F filters, H = 1 + F hypotheses.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn

from worldlemma.csr.arrays import Values, at_least, cast, library
from worldlemma.csr.sensors import quiet
from worldlemma.csr.sensors.trends import Trend

# Each filter's q_level and q_slope, and whether it moves as the model predicts.
_FILTERS = (
    *((q, 0, False) for q in (3e-4, 0.03, 0.5, 5, 100)),
    *((0, q, False) for q in (1e-6, 5e-5, 2e-3, 0.05, 1, 50)),
    *((q, 0, True) for q in (0.05, 0.7, 20)),
    *((0, q, True) for q in (0.05, 5)),
)
# Each noise variance, over the fitted one; its chance under the model, and under a filter.
_LEVELS = (
    (9, 0.001, 0.1),
    (1, 0.995, 0.6),
    (0.3, 0.001, 0.1),
    (0.07, 0.0003, 0.1),
    (0.01, 0.0001, 0.07),
    (0.001, 0.00001, 0.03),
)
_DOUBT_AT_START = 0.001
# The chances of a change at each step, from the model as fitted and from any other hypothesis.
# The first is small because each false alarm costs what the model would have gained.
_LEAVING_THE_MODEL, _SWITCHING = 0.0001, 0.03
_BY_LEVEL = 0.3  # the share of changes that are of the noise level, and not of the filter
_RETURNING = 0.1  # the share of the others that lead back to the model
_LONGEST_SPIKE = 2  # readings
# A channel's state: the record and history of `quiet`, 7 scalars, the trends, and the weights.
_RECORD = math.prod(quiet.RECORD_SHAPE)
_HISTORY = _RECORD + quiet.ORDER + 1
_SCALARS = _HISTORY + 7


class Belief(NamedTuple):
    """What a model makes of one reading. Every field has shape (B, D)."""

    change: Values
    """The estimate less the reading. Where there is no reading, the estimate itself."""
    shrinkage: Values
    """λ: the noise's variance over that of the reading, given the past and the other channels."""
    variance: Values
    """Of the clean value."""

    @property
    def surprise(self) -> Values:
        """The squared error of the prediction, over what the model expects."""
        return self.change**2 / at_least(self.shrinkage, 1e-12)


class Verdict(NamedTuple):
    """The guard's answer, as a `Belief` gives it, and its state (B, ·) for the next step."""

    change: Values
    variance: Values
    state: Values


class Guard(nn.Module):
    """The hypotheses. They are saved with a filter, so that its features never change."""

    def __init__(self) -> None:
        super().__init__()
        q_level, q_slope, guided = torch.tensor(_FILTERS, dtype=torch.float32).T
        levels, usual, unusual = torch.tensor(_LEVELS, dtype=torch.float32).T[..., None]
        others = torch.tensor([0, *[1 / len(_FILTERS)] * len(_FILTERS)])
        model = (others == 0).float()
        buffers = {
            "q_level": q_level,
            "q_slope": q_slope,
            "guided": guided,
            "levels": levels,
            "start": usual * (model + _DOUBT_AT_START * others),
            "rates": torch.where((levels == 1) * model > 0, _LEAVING_THE_MODEL, _SWITCHING),
            "level_chances": unusual,
            "filter_chances": _RETURNING * model + (1 - _RETURNING) * others,
            "spans": torch.tensor(quiet.SPANS),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.float().clone())
        self.state_size = _SCALARS + 5 * len(_FILTERS) + len(_LEVELS) * (1 + len(_FILTERS))
        """For each channel."""


def record_in(state: Values, channels: int) -> Values:
    """The part (B, D, ·, ·) of the guard's state (B, ·) that `quiet` keeps, as a view."""
    rows = state.reshape(len(state), channels, -1)
    return rows[..., :_RECORD].reshape(len(state), channels, *quiet.RECORD_SHAPE)


class Weighing:
    """One step of the guard: built from the model's prediction, and then shown the reading.

    Args:
        guard: The weights of a `Guard`.
        sensors: The weights of the `Sensors`.
        state: (B, ·), zero before an episode.
        first: (B, 1), true at an episode's first step.
        gap: (B, 1), the time since the last step.
        prediction: (B, D), the model's, from the past alone.
        variance: (B, D), of that prediction.
    """

    def __init__(
        self,
        guard: SimpleNamespace,
        sensors: SimpleNamespace,
        state: Values,
        first: Values,
        gap: Values,
        prediction: Values,
        variance: Values,
    ) -> None:
        self._xp = xp = library(state)
        self._guard, self._sensors, self._model_variance = guard, sensors, variance
        count, rows = len(guard.q_level), state.reshape(*prediction.shape, -1)
        self._record, self._history = record_in(state, rows.shape[1]), rows[..., _RECORD:_HISTORY]
        scalars = (rows[..., index] for index in range(_HISTORY, _SCALARS))
        last_estimate, self._doubt, *self._spike_state = scalars
        ends = range(_SCALARS, _SCALARS + 6 * count, count)
        trend = Trend(*(rows[..., start : start + count] for start in ends[:-1]))
        weights = rows[..., ends[-1] :].reshape(*prediction.shape, *guard.start.shape)

        trend = trend.after(gap[..., None], guard.q_level, guard.q_slope)
        weights = self._switched(weights)
        if first.any():
            fresh = first[..., None]
            trend = trend._replace(
                level_variance=trend.level_variance + fresh * (3 * sensors.spread[:, None]) ** 2,
                slope_variance=trend.slope_variance + fresh * (30 * guard.q_slope**0.5),
            )
            weights = xp.where(fresh[..., None], guard.start, weights)
        drift = guard.guided * (prediction - last_estimate)[..., None]
        self._trend, self._weights = trend._replace(level=trend.level + drift), weights
        self._predictions = self._joined(prediction, self._trend.level)
        self._variances = self._joined(variance + self._doubt, trend.level_variance)

    def spikes(self, reading: Values, present: Values) -> Values:
        """Which readings (B, D) are more likely spikes than not.

        A spike and a real jump look alike, and differ at the next reading. So the explanation
        that lost is kept for one step, as a rival prediction.
        """
        xp, sensors, levels = self._xp, self._sensors, self._guard.levels
        rival_chance, rival, rival_variance, run, recent_jumps = self._spike_state
        errors, totals = reading[..., None] - self._predictions, self._variances + 1
        densities = _normal(errors[..., None, :], totals[..., None, :] * levels)
        shares = self._weights.sum(-2)
        expected = (shares * self._predictions).sum(-1)
        doubt = (shares * (totals + (self._predictions - expected[..., None]) ** 2)).sum(-1)

        size = at_least(abs(reading - expected), 1e-3)
        shortfall = at_least(sensors.spike_size - xp.log(size), 0) / sensors.spike_width
        # Both sizes are spread evenly in their logarithm, a spike's down to the usual ones.
        spike = sensors.spike_rate * xp.exp(-(shortfall**2) / 2) / (5 * sensors.spike_width * size)
        jump = (sensors.jump_rate + recent_jumps) / (6 * size)
        rivalled = rival_chance * _normal(reading - rival, rival_variance + 1)
        real = (self._weights * densities).sum((-2, -1)) + jump + rivalled
        chance = spike / (spike + real)
        rejected = present & (chance > 0.5) & (run < _LONGEST_SPIKE)

        confirmed = present & ~rejected & (run > 0) & (size > abs(reading - rival))
        updated = (
            xp.where(rejected, 1 - chance, chance),
            xp.where(rejected, reading, expected),
            2 * doubt,
            (run + 1) * rejected,
            0.99 * recent_jumps + 0.01 * cast(confirmed, run),
        )
        pairs = zip(updated, self._spike_state, strict=True)
        self._spike_state = [xp.where(present, new, old) for new, old in pairs]
        return rejected

    def conclude(
        self, reading: Values, present: Values, belief: Belief, aware: Values = 0
    ) -> Verdict:
        """Weigh the model's belief against the other hypotheses. A missing reading must be 0.

        `aware` (D,) is the share of the model whose own variance grows after a gap.
        """
        xp, levels, seen = self._xp, self._guard.levels, present[..., None]
        trend = self._trend.given(reading[..., None], seen)
        # The rest of the model does not know of readings that it went without.
        shrinkage = at_least(belief.shrinkage, 1e-12)
        trusted = 1 / (1 + self._doubt * shrinkage)
        errors = self._joined(belief.change / shrinkage, self._trend.level - reading[..., None])
        precisions = self._joined(shrinkage * trusted, 1 / (self._trend.level_variance + 1))
        surprises = (errors * errors * precisions)[..., None, :]
        fits = (xp.log(precisions)[..., None, :] - xp.log(levels) - surprises / levels) / 2
        fits = (fits - xp.amax(fits, axis=(-2, -1), keepdims=True)) * seen[..., None]
        weights = self._weights * xp.exp(at_least(fits, -40))
        weights = weights / weights.sum((-2, -1))[..., None, None]

        own_change = xp.where(present, belief.change * trusted, belief.change)
        own_variance = belief.variance + xp.where(present, shrinkage * (1 - trusted), self._doubt)
        changes = self._joined(own_change, trend.level - reading[..., None])
        variances = self._joined(own_variance, trend.level_variance)
        # The promise is relative to the noise, so an error counts for more where that is low.
        # More noise than was fitted may be fast motion, so no more than was fitted is removed.
        stakes = (weights / levels).sum(-2) / (weights * at_least(1 / levels, 1)).sum((-2, -1))[
            ..., None
        ]
        cautious, slope = (stakes * changes).sum(-1), (stakes * precisions).sum(-1)
        history, difference, exists = quiet.differenced(self._history, reading, present)
        surprise = belief.surprise / self._sensors.optimism
        news = quiet.evidence(
            surprise, shrinkage, cautious, slope, difference, exists, self._sensors.resolution
        )
        record = quiet.recorded(self._record, self._guard.spans, news, present)
        cautious = cautious * quiet.allowance(
            record, self._sensors.signal_roughness, history[..., -1:]
        )
        shares = weights.sum(-2)
        change = xp.where(present, cautious, (shares * changes).sum(-1))
        scatter = shares * (changes - change[..., None]) ** 2
        variance = ((weights * levels).sum(-2) * variances + scatter).sum(-1)
        # Deep in a gap, all that is known is the channel's usual range.
        ceiling = self._sensors.spread**2
        kept = xp.where(present, 1, at_least(variance / ceiling, 1) ** -1)
        change, variance = change * kept, variance * kept

        missed = (1 - aware) * self._model_variance * (1 - 1 / (self._model_variance + 1))
        doubt = xp.where(present, self._doubt * shrinkage**2, self._doubt + missed)
        scalars = [reading + belief.change, xp.minimum(doubt, ceiling), *self._spike_state]
        record, weights = (each.reshape(*reading.shape, -1) for each in (record, weights))
        state = [record, history, xp.stack(scalars, -1), *trend, weights]
        return Verdict(change, variance, xp.concatenate(state, -1).reshape(len(reading), -1))

    def _switched(self, weights: Values) -> Values:
        """The weights (B, D, L, H) one step on, when the filter or the noise may have changed."""
        guard = self._guard
        leaving = guard.rates * weights
        by_filter = guard.filter_chances * leaving.sum(-1)[..., None]
        by_level = guard.level_chances * leaving.sum(-2)[..., None, :]
        return weights - leaving + (1 - _BY_LEVEL) * by_filter + _BY_LEVEL * by_level

    def _joined(self, model: Values, filters: Values) -> Values:
        """(B, D) and (B, D, F) as (B, D, H)."""
        return self._xp.concatenate([model[..., None], filters], -1)


def _normal(error: Values, variance: Values) -> Values:
    exponent = at_least(-error * error / (2 * variance), -40)
    return library(error).exp(exponent) / (2 * math.pi * variance) ** 0.5
