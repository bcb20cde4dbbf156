"""The intervals of the encoder's measures, against jackknives that really leave the rows out."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder import dependence, occupancy
from worldlemma.audit.measures.encoder.scatter import Scatter
from worldlemma.audit.measures.estimate import Estimate


def latents(samples, units, memory=0.0):
    random = np.random.default_rng(0)
    z = random.normal(size=(samples, units)) @ (np.eye(units) + 0.2 * random.random((units, units)))
    for t in range(1, samples):
        z[t] += memory * z[t - 1]
    return 2 + z * random.uniform(0.05, 2, units)


def scatter(z):
    return Scatter(torch.tensor(z))


def without_blocks(z, length):
    """The rows, centred once, less each of up to 16 evenly spread blocks."""
    starts = np.linspace(0, len(z) - length, min(len(z), 16)).astype(int)
    return [np.delete(z - z.mean(0), range(start, start + length), 0) for start in starts]


def jackknifed(value, left_out, blocks):
    error = (blocks - 1) * np.std(left_out, ddof=1) / math.sqrt(blocks)
    return value + np.array([0, -1, 1]) * stats.t.ppf(0.975, len(left_out) - 1) * error


def numbers(found):
    return pytest.approx(np.array([found.value, *found.interval]), rel=1e-7, abs=1e-10)


def twice_tc(rows, ridge=0.0):
    gram = rows.T @ rows
    return np.log(gram.diagonal()).sum() - np.linalg.slogdet(gram + ridge * np.eye(len(gram)))[1]


def bias(samples, units):
    """Unit j leaves a share Beta((B − j)/2, (j − 1)/2) of its variance to the earlier ones."""
    j = np.arange(2, units + 1)
    levels = (np.arange(4000)[:, None] + 0.5) / 4000
    return -np.log(stats.beta.ppf(levels, (samples - j) / 2, (j - 1) / 2)).mean(0).sum() / 2


@pytest.mark.parametrize(
    ("samples", "units", "length"),
    [(200, 5, 8), (70, 6, 4), (70, 60, 2), (12, 20, 1), (48, 48, 3), (40, 300, 2)],
)
def test_the_printed_tcs_interval(samples, units, length):
    z, ridge = latents(samples, units), 1e-3 * (samples - 1)
    left_out = [twice_tc(rows, ridge) for rows in without_blocks(z, length)]
    expected = jackknifed(twice_tc(z - z.mean(0), ridge), left_out, samples / length)
    assert expected == numbers(dependence.printed_tc(scatter(z)))


def test_the_printed_tc_of_huge_latents_keeps_its_ridge():
    z = 1e9 * latents(6, 9)
    values = np.append(np.linalg.svd(z - z.mean(0))[1][:5] ** 2 / 5, np.zeros(4))
    expected = np.log(z.var(0, ddof=1)).sum() - np.log(values + 1e-3).sum()
    assert dependence.printed_tc(scatter(z)).value == pytest.approx(expected)
    assert dependence.printed_tc(scatter(z), ridge=0.0) == Estimate(math.inf)


def test_the_bias_of_the_tc_is_a_sum_over_beta_laws():
    assert dependence.null_bias(12, 4) == pytest.approx(bias(12, 4), rel=1e-3)  # the quadrature's


@pytest.mark.parametrize(("samples", "memory"), [(130, 0.0), (130, 0.7), (50, 1.0)])
def test_the_debiased_tcs_interval_allows_for_rows_that_follow_one_another(samples, memory):
    z, length, null_bias = latents(samples, 7, memory), samples // 16, dependence.null_bias
    left_out = [twice_tc(rows) / 2 for rows in without_blocks(z, length)]
    value = twice_tc(z - z.mean(0)) / 2 - null_bias(samples, 7)
    expected, standard = jackknifed(value, left_out, samples / length), stats.zscore(z)
    lagged = (standard[1:] * standard[:-1]).sum(0).mean() / samples
    independent = round(samples * (1 - lagged**2) / (1 + lagged**2))
    assert (independent <= 7) == (memory == 1)
    if independent > 7:
        expected[1] -= null_bias(independent, 7) - null_bias(samples, 7)
    else:
        expected[1] = min(expected[1], 0)
    assert expected == numbers(dependence.debiased_tc(scatter(z)))


def test_the_debiased_tc_takes_more_distinct_latents_than_units():
    assert "7 distinct" in dependence.debiased_tc(scatter(np.tile(latents(7, 7), (3, 1)))).reason
    assert math.isfinite(dependence.debiased_tc(scatter(latents(8, 7))).value)


@pytest.mark.parametrize(("samples", "units"), [(8, 3), (150, 5), (40, 130)])
def test_the_score_compares_halves_of_the_rows_with_the_same_units_rolled(samples, units):
    z, random, rows = latents(samples, units, 0.5), np.random.default_rng(1), []
    stretches = np.array_split(np.arange(samples), min(samples, 64))

    def shrunk_tc(part):
        ridged = 0.95 * np.corrcoef(part.T) + 0.05 * np.eye(part.shape[1])
        return -np.linalg.slogdet(ridged)[1] / 2 / part.shape[1]

    for _ in range(16):
        half = random.permutation(len(stretches))[: len(stretches) // 2]
        kept = np.concatenate([stretches[i] for i in half])
        some = z[:, np.sort(random.permutation(units)[:128])]
        shifts = random.integers(samples, size=some.shape[1])
        null = shrunk_tc(np.column_stack(list(map(np.roll, some.T, shifts)))[kept])
        rows.append((shrunk_tc(some[kept]) - null, null))
    found = dependence.measure_dependence(scatter(z), np.random.default_rng(1))
    for name, x in zip(("tc_score", "tc_null"), np.transpose(rows), strict=True):
        reach = stats.t.ppf(0.975, 15) * x.std(ddof=1)  # a replicate varies as a new sample would
        assert x.mean() + np.array([0, -reach, reach]) == numbers(found[name])


@pytest.mark.parametrize(("z", "words"), [(latents(7, 2), "eight"), (np.ones((9, 2)), "No unit")])
def test_the_score_takes_eight_rows_that_vary(z, words):
    found = dependence.measure_dependence(scatter(z), np.random.default_rng(0))
    assert words in found["tc_score"].reason == found["tc_null"].reason


def occupied(z, deviations=()):
    deviations = torch.tensor(deviations, dtype=torch.float64)
    return occupancy.measure_occupancy(scatter(z), deviations, np.random.default_rng(0))


@pytest.mark.parametrize(("samples", "units", "length"), [(1100, 6, 64), (50, 70, 3), (7, 5, 1)])
def test_the_intervals_of_spread_dormancy_and_rank(samples, units, length):
    z = latents(samples, units)
    z[:, :2] *= 0.0249 * z[:, 2:].std(0).sum() / (units + 1) / z[:, :2].std(0)  # nearly dormant
    z = np.column_stack([z, np.full(samples, 3.0)])
    found = occupied(z)
    deviations = [
        np.sqrt((rows**2).mean(0) * samples / (samples - 1))
        for rows in (z - z.mean(0), *without_blocks(z, length))
    ]
    spreads = np.linalg.norm(deviations, axis=1)
    spread = jackknifed(spreads[0], spreads[1:], samples / length)
    assert spread == numbers(found["spread"])
    assert spread / np.hypot(spread, np.linalg.norm(z.mean(0))) == numbers(found["relative_spread"])
    shares = [np.mean(each <= 0.025 * each.mean()) for each in deviations]
    assert np.ptp(shares) > 0
    dormant = jackknifed(shares[0], shares[1:], samples / length)
    assert dormant.clip(0, 1) == numbers(found["dormant"])

    def rank(rows):
        return np.exp(stats.entropy(np.linalg.svd(rows - rows.mean(0), compute_uv=False)))

    z, blocks = z[np.linspace(0, samples - 1, min(samples, 256)).astype(int)], min(samples, 8)
    left_out = [rank(z[np.arange(len(z)) * blocks // len(z) != block]) for block in range(blocks)]
    expected, ranked = jackknifed(rank(z), left_out, blocks).clip(1), found["effective_rank"]
    assert (ranked.value, *ranked.interval) == pytest.approx(tuple(expected), rel=1e-5)


def test_copies_are_counted_among_active_units_unless_the_inputs_would_explain_them():
    z = latents(40, 17)
    z = np.column_stack([1e-4 * z[:, :2], z, 1e4 - 3 * z[:, 5:8], 1e-4 * z[:, 9]])
    assert occupied(z, [1.0] * 8)["duplicated"] == estimate.proportion(6, 20)
    assert "100% of random units" in occupied(z, [1.0, 1e-7])["duplicated"].reason
    assert occupied(latents(40, 17), [1.0])["duplicated"] == estimate.proportion(0, 17)


def test_an_estimate_is_clipped_and_mapped_end_by_end():
    wide = Estimate(2.0, (-1.0, 7.0))
    assert wide.clipped(0, 5) == Estimate(2.0, (0, 5))
    assert wide.clipped(3, 9) == Estimate(2.0, (2, 7))
    assert wide.through(lambda x: 3 * x) == Estimate(6.0, (-3, 21))
    assert Estimate(2.0).through(lambda x: 3 * x).clipped(0, 1) == Estimate(6.0)
    assert [wide.is_within(share) for share in (1.9, 2)] == [False, True]
    assert not Estimate(2.0).is_within(1)


def test_an_interval_takes_two_finite_samples_and_stays_where_the_measure_can_be():
    assert estimate.mean([3.0]) == estimate.jackknife(3.0, [1.0], 2) == Estimate(3.0)
    assert (
        estimate.with_error(3.0, 1.0, 1) == estimate.with_error(3.0, math.inf, 5) == Estimate(3.0)
    )
    assert estimate.jackknife(3.0, [1, math.inf], 2) == Estimate(3.0)
    assert estimate.mean([1, math.inf]) == Estimate(math.inf)
    reach = stats.t.ppf(0.975, 1)
    assert np.array([2, 2 - reach, 2 + reach]) == numbers(estimate.signed_mean([1, 3]))
    assert np.array([2, 2 - reach, 2 + reach]) == numbers(estimate.jackknife(2, [1, 3], 2))
    for found in (estimate.mean([1, 3]), estimate.ratio([2, 6], [2, 2])):
        assert np.array([2, 0, 2 + reach]) == numbers(found)
    assert np.exp([2, 0, 2 + reach]) == numbers(estimate.geometric_mean(np.exp([1, 3])))
    for hits in (0, 1, 5, 6):
        exact = stats.binomtest(hits, 6).proportion_ci()
        assert np.array([hits / 6, *exact]) == numbers(estimate.proportion(hits, 6))
