"""The guard over a faulty episode, against Bayes' rule taken one hypothesis at a time."""

import math
from itertools import product

import numpy as np
import pytest

from worldlemma.csr.arrays import weights_of
from worldlemma.csr.sensors import guard, quiet
from worldlemma.csr.sensors.guard import Belief, Guard, Weighing
from worldlemma.csr.sensors.survey import Sensors
from worldlemma.csr.sensors.trends import Trend, fit_trends

SENSOR = {
    "spread": 4.0,
    "spike_rate": 0.07,
    "spike_size": 2.2,
    "spike_width": 0.6,
    "jump_rate": 0.01,
    "signal_roughness": 0.4,
    "resolution": 0.02,
    "optimism": 1.3,
}
LEVELS, USUAL, UNUSUAL = np.transpose(guard._LEVELS)
FILTERS, AWARE = len(guard._FILTERS), 0.3


def density(error, variance):
    return np.exp(np.maximum(-(error**2) / variance / 2, -40)) / np.sqrt(2 * np.pi * variance)


def switching():
    """The chance of going from each (level, hypothesis) to each. Hypothesis 0 is the model."""
    chances = np.zeros((len(LEVELS), 1 + FILTERS) * 2)
    for level, hypothesis in product(range(len(LEVELS)), range(1 + FILTERS)):
        rate = 1e-4 if (LEVELS[level], hypothesis) == (1, 0) else 0.03
        row = chances[level, hypothesis]
        row[level, hypothesis] += 1 - rate
        row[level] += 0.7 * rate * np.array([0.1, *[0.9 / FILTERS] * FILTERS])
        row[:, hypothesis] += 0.3 * rate * UNUSUAL
    return chances


class Channel:
    """The guard of one channel. Its trends and `quiet` have properties of their own."""

    def __init__(self):
        self.trends, self.weights = [Trend(0, 0, 0, 0, 0)] * FILTERS, None
        self.estimate = self.doubt = self.run = self.jumps = 0
        self.rival, self.history, self.record = (0, 0, 0), np.zeros(5), np.zeros((1, 1, 7, 2))

    def predict(self, gap, prediction, variance):
        for index, (q_level, q_slope, guided) in enumerate(guard._FILTERS):
            trend = self.trends[index].after(gap, q_level, q_slope)
            added = guided * (prediction - self.estimate), 0, 0, 0, 0
            if self.weights is None:
                added = added[0], 0, 9 * SENSOR["spread"] ** 2, 0, 30 * math.sqrt(q_slope)
            self.trends[index] = Trend(*np.add(trend, added))
        if self.weights is None:
            self.weights = np.outer(USUAL, [1, *[0.001 / FILTERS] * FILTERS])
        else:
            self.weights = np.tensordot(self.weights, switching())
        self.means = np.array([prediction, *(trend.level for trend in self.trends)])
        self.totals = 1 + np.array(
            [variance + self.doubt, *(t.level_variance for t in self.trends)]
        )
        self.variance = variance

    def is_spike(self, y):
        shares, (rival_chance, rival, rival_variance) = self.weights.sum(0), self.rival
        expected = shares @ self.means
        size, width = abs(y - expected), SENSOR["spike_width"]
        shortfall = max(SENSOR["spike_size"] - math.log(size), 0) / width
        spike = SENSOR["spike_rate"] * math.exp(-(shortfall**2) / 2) / (5 * width * size)
        real = np.sum(self.weights * density(y - self.means, np.outer(LEVELS, self.totals)))
        real += (SENSOR["jump_rate"] + self.jumps) / (6 * size)
        real += rival_chance * density(y - rival, 1 + rival_variance)
        rejected = spike > real and self.run < 2
        confirmed = not rejected and self.run > 0 and abs(y - rival) < size
        lost, place = (real, y) if rejected else (spike, expected)
        doubt = shares @ (self.totals + (self.means - expected) ** 2)
        self.rival, self.run = (lost / (spike + real), place, 2 * doubt), rejected * (self.run + 1)
        self.jumps += 0.01 * (confirmed - self.jumps)
        return rejected

    def conclude(self, y, belief):
        """The estimate and its variance. y is None where there is no reading."""
        ceiling, seen = SENSOR["spread"] ** 2, y is not None
        if seen:
            totals = np.append(1 / belief.shrinkage + self.doubt, self.totals[1:])
            errors = np.append(-belief.change / belief.shrinkage, y - self.means[1:])
            spread = np.outer(LEVELS, totals)
            fits = -(np.log(spread) + errors**2 / spread) / 2
            self.weights = self.weights * np.exp(np.maximum(fits - fits.max(), -40))
            self.trends = [trend.given(np.array(y), np.array(True)) for trend in self.trends]
            own = y - errors[0] / totals[0], belief.variance + belief.shrinkage - 1 / totals[0]
        else:
            own = belief.change, belief.variance + self.doubt
        self.weights = self.weights / self.weights.sum()
        means, variances = np.transpose([own, *((t.level, t.level_variance) for t in self.trends)])
        estimate = self.corrected(y, belief, means, totals) if seen else self.weights.sum(0) @ means
        variance = np.sum(self.weights * (np.outer(LEVELS, variances) + (means - estimate) ** 2))
        unresolved = (1 - AWARE) * self.variance**2 / (1 + self.variance)
        doubt = self.doubt * belief.shrinkage**2 if seen else self.doubt + unresolved
        self.estimate, self.doubt = (y or 0) + belief.change, min(doubt, ceiling)
        kept = 1 if seen else min(1, ceiling / variance)
        return kept * estimate, kept * variance

    def corrected(self, y, belief, means, totals):
        stakes = (1 / LEVELS) @ self.weights / (np.maximum(1 / LEVELS, 1) @ self.weights).sum()
        change, present = stakes @ (means - y), np.ones((1, 1), bool)
        self.history, *difference = quiet.differenced(self.history, np.array(y), np.array(True))
        surprise = belief.change**2 / belief.shrinkage / SENSOR["optimism"]
        given = surprise, belief.shrinkage, change, stakes @ (1 / totals), *difference
        news = quiet.evidence(*(x * present for x in given), SENSOR["resolution"])
        self.record = quiet.recorded(self.record, np.array(quiet.SPANS), news, present)
        roughness = np.array([SENSOR["signal_roughness"]])
        self.allowed = quiet.allowance(self.record, roughness, self.history[-1]).item()
        return y + change * self.allowed


def test_the_guard_is_bayes_rule_through_spikes_a_jump_gaps_and_a_fall_in_the_noise():
    random, steps = np.random.default_rng(0), np.arange(48)
    clean = 3 * np.sin(steps[:, None] / 9 + [0, 2])
    readings = clean + random.normal(size=(48, 2)) * [1, 0.02]
    readings[[5, 6, 7, 13, 30], 0] += [14, -20, 30, 5, -9]
    readings[19:, 0] += 16
    readings[[2, 9, 14, *range(33, 46)], 0] = readings[3, 1] = np.nan
    weights, sensors = (
        weights_of(Guard().double(), as_numpy=True),
        weights_of(Sensors(2), as_numpy=True),
    )
    vars(sensors).update({name: np.full(2, value) for name, value in SENSOR.items()})
    state, channels, spikes = np.zeros((1, 2 * Guard().state_size)), [Channel(), Channel()], []
    for t, y in enumerate(readings):
        gap, variance = random.uniform(0.5, 2), random.uniform(0.2, 3, 2)
        prediction, present = clean[t] + random.normal(size=2) * [0.5, 0.02], ~np.isnan(y)
        given = np.array([[t == 0]]), np.array([[gap]]), prediction[None], variance[None]
        weighing = Weighing(weights, sensors, state, *given)
        rejected = weighing.spikes(np.nan_to_num(y)[None], present[None])[0]
        accepted, shrinkage = present & ~rejected, 1 / (1.2 + variance)
        y0 = np.where(accepted, y, 0)
        change = np.where(accepted, shrinkage * (prediction + 0.01 - y), prediction)
        belief = change, shrinkage, np.where(accepted, 0.9 - shrinkage, variance)
        change, found, state = weighing.conclude(
            y0[None], accepted[None], Belief(*np.array(belief)[:, None]), AWARE
        )
        for index, channel in enumerate(channels):
            channel.predict(gap, prediction[index], variance[index])
            assert rejected[index] == (present[index] and channel.is_spike(y[index])), t
            reading = y[index] if accepted[index] else None
            expected = channel.conclude(reading, Belief(*(part[index] for part in belief)))
            answer = y0[index] + change[0, index], found[0, index]
            assert answer == pytest.approx(expected, rel=1e-5, abs=1e-6), t  # float32 constants
            stored = state.reshape(2, -1)[index, guard._HISTORY : guard._SCALARS]
            due = channel.estimate, channel.doubt, *channel.rival, channel.run, channel.jumps
            assert tuple(stored) == pytest.approx(due, rel=1e-4, abs=1e-7), t
        spikes += [t] * int(rejected[0])
    assert {5, 6, 19} <= set(spikes)
    assert channels[0].jumps > 0
    assert channels[1].allowed < 0.9


def test_the_record_holds_fading_sums_of_bounded_evidence():
    random, history, record = np.random.default_rng(0), np.zeros((1, 1, 5)), np.zeros((1, 1, 7, 2))
    readings, rows = [], []
    for t in range(24):
        y, surprise, model, change, own = random.uniform(0, 1, (5, 1, 1)) * [
            [[3]],
            [[14]],
            [[1]],
            [[4]],
            [[1]],
        ]
        present = np.array([[t % 7 != 2]])
        history, *difference = quiet.differenced(history, y, present)
        news = quiet.evidence(surprise, model, change, own, *difference, 0.03)
        record = quiet.recorded(record, np.array([5.0, 40]), news, present)
        if present.item():
            readings.append(y.item())
            fourth = np.diff(readings, 4)[-1:] / math.sqrt(70)
            logs = len(fourth), np.sum(np.log(fourth**2 + 0.03) + 1.2704)
            rows.append(
                [
                    1,
                    min(surprise.item(), 9),
                    model.item(),
                    min(change.item() ** 2, 9),
                    own.item(),
                    *logs,
                ]
            )
            assert history[0, 0, -1] == min(len(rows), 16)
    fading = np.array([0.8, 0.975]) ** np.arange(len(rows))[::-1, None]
    np.testing.assert_allclose(record[0, 0], np.transpose(rows) @ fading)


def allowed(sums, rough, readings):
    """Over one span of the past."""

    def sure(z_squared):
        return np.interp(z_squared, [9, 18], [0, 1])

    count = sums.count + 1e-3
    surprise, share = min((sums.surprise + 1e-3) / count, 1), sums.model_shrinkage / count
    noise = max(surprise - (1 - share), 0) / share  # since surprise = 1 − λ + λ r
    doubt = sure(count * (surprise - 1 - math.log(surprise))) * (rough > 0.25)
    by_model = np.interp(doubt, [0, 1], [1, noise / surprise])
    level = math.exp(sums.log_difference / (sums.differences + 1e-3))
    scale = min(max(level - rough, 0) * sums.shrinkage / sums.squared_change, 1)
    scale *= np.interp(scale * sums.shrinkage / count, [0.3, 0.6], [0, 1]) * (readings / 16) ** 2
    doubt = sure(sums.differences * min(math.log(level / (0.75 * (1 + rough))), 0) ** 2 / 7)
    return min(by_model, np.interp(doubt, [0, 1], [1, scale]))


def test_the_allowance_is_the_least_that_either_measure_over_either_span_calls_for():
    random, count = np.random.default_rng(0), 400
    low, high = [1, 0.1, 0.3, 0.05, 0.4, 0.8, -2], [1, 1.2, 0.9, 0.6, 1, 1, 0.3]
    record = random.uniform(low, high, (count, 2, 7)).mT * random.uniform(5, 120, (count, 1, 2))
    rough, readings = random.choice([0, 0.1, 0.25, 0.4], count), random.integers(5, 17, (count, 1))
    expected = [
        min(allowed(quiet.Evidence(*span), *rest) for span in sums.T)
        for sums, *rest in zip(record, rough, readings[:, 0], strict=True)
    ]
    assert np.mean(np.less(expected, 1) & np.greater(expected, 0)) > 0.2
    found = quiet.allowance(record[None], rough, readings[None])
    np.testing.assert_allclose(found[0], expected, atol=2e-5)  # its guards against dividing by 0
    assert quiet.allowance(np.zeros((1, 1, 7, 2)), np.ones(1), 0).item() == 1


def test_a_slope_fades_with_its_filters_bandwidth_and_a_jump_restarts_the_level():
    assert Trend(0, 1, 0, 0, 0).after(5, 0, 16).slope == pytest.approx(1 / (1 + 0.03 * 2 * 5))
    found = Trend(1.0, 0.5, 3.0, 2.0, 5.0).given(np.array(21.0), np.array(True))
    # An error of 20 counts as four deviations, and so the prediction's variance as 25 − 1.
    assert tuple(found) == pytest.approx((21 - 20 / 25, 0.5 + 40 / 25, 24 / 25, 2 / 25, 5 - 4 / 25))


def test_the_fitted_trend_has_the_highest_likelihood_on_its_grid():
    random = np.random.default_rng(0)
    gaps, walks = random.uniform(0.5, 2, (2, 9)), random.normal(size=(2, 9, 2)).cumsum(1)
    readings = (
        np.dstack([walks[..., 0], walks[..., 1].cumsum(1)]) + random.normal(size=(2, 9, 2))
    ) * [1, 30]
    readings[0, [1, 5], 0] = np.nan
    found = fit_trends(readings, gaps, np.array([1.0, 30]))
    for channel in range(2):
        fits = []
        for q in product([0, *10.0 ** np.arange(-3, 4)], [0, *10.0 ** np.arange(-8, 5)]):
            rows = []
            for values, steps in zip(readings[..., channel], gaps, strict=True):
                trend, own = Trend(0, 0, 1e12, 0, 1e6 * (q[1] > 0)), []
                for y, gap in zip(values / 1e6, steps, strict=True):
                    trend = trend.after(gap, *q)
                    if not np.isnan(y):
                        own.append((1e6 * (y - trend.level), trend.level_variance + 1))
                        trend = trend.given(y, True)
                rows += own[2:]
            errors, totals = np.transpose(rows)
            variance = np.mean(errors**2 / totals)
            fits.append((-np.log(variance * totals).sum() / 2, variance**0.5, np.mean(1 / totals)))
        likelihood, noise, share = max(fits)
        in_its_units = likelihood + len(rows) * np.log([1e3, 3e4][channel])
        assert [part[channel] for part in found] == pytest.approx(
            [noise, share, in_its_units], rel=1e-5
        )
