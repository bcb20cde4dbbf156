"""The statistics behind dropping distractors, each against a slow reference or a planted answer."""

import numpy as np
import pytest
from scipy import signal, stats

from worldlemma.csr import Episode
from worldlemma.csr.relevance import evidence, features, separation
from worldlemma.csr.relevance.dependence import dependence, interaction, statistics, together
from worldlemma.csr.relevance.evidence import active_blocks, draws
from worldlemma.csr.relevance.features import jointly
from worldlemma.csr.relevance.series import Regression, Series, ridge, standardised


def series_of(observations, actions=None, rewards=None):
    """From (episodes, steps, ·) arrays, with an action after every observation."""
    actions = np.zeros((*observations.shape[:2], 0)) if actions is None else actions
    rewards = np.zeros(observations.shape[:2]) if rewards is None else rewards
    return Series.of([Episode(*each) for each in zip(observations, actions, rewards, strict=True)])


def autoregression(random, shape, *coefficients):
    """Along axis 1, at unit variance."""
    values = signal.lfilter([1], [1, *-np.array(coefficients)], random.normal(size=shape), axis=1)
    return values / values.std()


def residual(inputs, targets):
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    return targets - inputs @ np.linalg.lstsq(inputs, targets)[0]


def test_rows_line_up_and_no_history_crosses_an_episodes_start():
    first = Episode(
        np.array([[1.0], [np.nan], [5.0]]), np.array([[2.0], [4.0]]), np.array([7.0, 1])
    )
    second = Episode(np.arange(10.0, 30)[:, None], np.full((19, 1), 3.0), np.full(19, 4.0))
    series = Series.of([first, second])
    assert series.observations[:4, 0].tolist() == [1, 3, 5, 10]
    assert np.flatnonzero(~series.acted).tolist() == [2, 22]
    assert np.flatnonzero(~series.continues).tolist() == [2, 22]
    np.testing.assert_allclose(series.actions[:4, 0], np.array([-1, 1, 0, 0]) * np.sqrt(21 / 2))
    np.testing.assert_allclose(series.rewards[:4], np.array([1, -1, 0, 0]) * np.sqrt(21 / 2))
    history = series.history(series.observations)[..., 0]
    assert history[22].tolist() == [29, 28, 27, 25.5, 22.5, 16.5]
    assert history[6].tolist() == [13, 12, 11, 10, 10, 10]


def test_innovations_are_the_residuals_of_each_columns_own_autoregression():
    series = series_of(autoregression(np.random.default_rng(0), (9, 13, 2), 0.6, -0.3))
    assert series.order == 3  # a quarter of the rows are younger
    rows, found = np.flatnonzero(series.ages >= 3), series.innovations(series.observations)
    for column, ours in zip(series.observations.T, found.T, strict=True):
        past = np.column_stack([column[rows - lag] for lag in (1, 2, 3)])
        np.testing.assert_allclose(ours[rows], residual(past, column[rows]), atol=1e-3)  # damping
    assert not found[series.ages < 3].any()


def test_ridge_solves_its_normal_equations():
    inputs, targets = np.split(np.random.default_rng(0).normal(2, 0.1, (40, 5)), [3], 1)
    weights, errors = ridge(inputs, targets)
    np.testing.assert_allclose(inputs.T @ errors / 40, 1e-4 * weights, atol=1e-12)
    np.testing.assert_allclose(np.ptp(targets - errors - inputs @ weights, axis=0), 0, atol=1e-12)


def test_the_regression_fits_a_smooth_law_and_gives_its_slopes():
    centres = np.random.default_rng(0).uniform(-1, 1, (1, 100, 2))
    nudges = 0.01 * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])[:, None]
    x, y = (inputs := (centres + nudges).reshape(-1, 2)).T
    fit = Regression(inputs, targets := np.column_stack([3 * y, x * y + 0.5 * x**2 - 2 * x]))
    assert np.abs(fit.residuals).max() < 0.03  # the damping, at the corners; the law spans 6
    fitted = (targets - fit.residuals)[:, 1].reshape(5, 100)
    differences = (fitted[1:3] - fitted[3:]).T / 0.02
    np.testing.assert_allclose(fit.slopes(1)[:100], differences, atol=1e-3)  # float32 cosines


def test_the_statistic_is_the_sum_of_squared_canonical_correlations_at_each_lag():
    random = np.random.default_rng(0)
    effects, sources = random.gamma(2, size=(21, 3)), random.gamma(3, size=(2, 21, 2))
    expected = np.zeros((2, 21))
    for source, lag in np.ndindex(2, 21):
        both = np.cov(np.column_stack([effects, np.roll(sources[source], lag, 0)]).T)
        forward, back = np.linalg.solve(both[:3, :3], both[:3, 3:]), both[3:, :3]
        expected[source, lag] = np.trace(forward @ np.linalg.solve(both[3:, 3:], back))
    np.testing.assert_allclose(statistics(effects, sources), expected, rtol=1e-4)  # float32
    redundant = np.column_stack([effects, effects[:, 0] - effects[:, 1], np.full(21, 7.0)])
    np.testing.assert_allclose(statistics(redundant, sources), expected, rtol=1e-4)


def test_the_p_value_is_the_gamma_tail_of_the_distant_lags_for_all_the_lags_tried():
    random = np.random.default_rng(0)
    sources = random.normal(size=(2, 120, 2))
    effects = np.roll(sources[0, :, :1], 2, 0) + 2 * random.normal(size=(120, 3))
    found, every = dependence(effects, sources, range(-1, 4)), statistics(effects, sources)
    mean, variance = every[:, 30:90].mean(1)[:, None], every[:, 30:90].var(1)[:, None]
    near = every[:, [119, 0, 1, 2, 3]]
    tails = stats.gamma.sf(near, mean**2 / variance, scale=variance / mean)
    np.testing.assert_allclose(found.p, np.minimum(5 * tails, 1), rtol=1e-9)
    np.testing.assert_allclose(found.share, near - mean)
    assert found.least_p()[0] == found.p[0, 3] < 1e-6
    assert found.least_p(floor=found.share.max() + 1e-9).tolist() == [1, 1]


def test_independent_series_are_seldom_called_dependent_however_slow_they_are():
    random = np.random.default_rng(0)
    effects = autoregression(random, (1, 2000, 3), 0.95)[0]
    p = dependence(effects, autoregression(random, (400, 2000, 1), 0.95), range(1)).p
    # A test that took the rows as independent would reject nine in ten. These limits are 3.5
    # standard errors from 0.05 and 0.5.
    assert 0.012 < np.mean(p < 0.05) < 0.088
    assert 0.41 < np.mean(p < 0.5) < 0.59


def test_the_contrast_is_the_likelihood_of_independent_autoregressions():
    random = np.random.default_rng(0)
    values = autoregression(random, (40, 9, 3), 0.7)
    series = series_of(values)
    unmixing, rows = random.normal(size=(3, 3)), np.flatnonzero(series.ages >= 2)
    sources = series.observations @ unmixing.T
    covariances = separation.lagged_covariances(series, series.observations)
    loss, filtered = separation.contrast(unmixing, covariances)
    expected = -np.log(abs(np.linalg.det(unmixing)))
    for index, source in enumerate(sources.T):
        now, *past = (sources[rows - lag] - sources[rows - lag].mean(0) for lag in range(3))
        own = np.column_stack([each[:, index] for each in past])
        a, b = np.linalg.lstsq(own, now[:, index])[0]
        errors = now - a * past[0] - b * past[1]
        np.testing.assert_allclose(filtered[index], np.cov(errors.T, bias=True), atol=1e-5)
        expected += np.log(residual(own, source[rows]).std())
    assert loss == pytest.approx(expected, abs=1e-5)  # the covariances are damped


def test_separation_recovers_sources_that_differ_only_in_their_spectra():
    random = np.random.default_rng(0)
    laws = [(0.0,), (0.0, 0.8), (0.0, -0.8), (0.0, 0.0, 0.0, 0.8)]  # alike at lags 1 and 3
    sources = np.concatenate([autoregression(random, (20, 200, 1), *law) for law in laws], -1)
    mixing = stats.ortho_group.rvs(4, random_state=1)
    series = series_of(sources @ mixing.T)
    recovered = np.abs(separation.separate(series, series.observations) @ mixing)
    # With 4,000 rows a coefficient has a standard error of about 0.015.
    np.testing.assert_allclose(recovered[recovered.argmax(0)], np.eye(4), atol=0.06)


def test_a_nonlinear_law_reveals_a_leak_that_the_spectra_cannot():
    random = np.random.default_rng(0)
    kept = random.uniform(-1, 1, (30, 30, 2))
    for t in range(29):  # the first is set by the second, which is white
        kept[:, t + 1, 0] = kept[:, t, 1] ** 2
    series = series_of(kept, rewards=kept[..., 0] - kept[..., 1])
    others, leak = random.normal(size=(900, 3)), np.array([[0.05, -0.1, 0.02], [0.08, 0.0, -0.06]])
    found = separation.leaks(series, standardised(series.observations) + others @ leak.T, others)
    np.testing.assert_allclose(found, leak, atol=0.01)  # the cosines only approximate a square


def test_draws_count_episodes_and_time_constants_but_not_noise():
    steps = np.arange(200.0)
    held, ramp, flicker = np.ones(200), steps / 200, (-1) ** steps
    series = series_of(np.tile(np.column_stack([held, ramp, flicker]), (3, 1, 1)))
    near, far = 0.5 / 200**2, np.mean(np.minimum(steps[1:], 25) ** 2) * 0.5 / 200**2
    expected = [3, 3 + 600 * (far - near) / 24 / (1 - near) / 2, 3 + 600 / 2]
    np.testing.assert_allclose(draws(series, series.observations), expected)


def test_active_blocks_is_the_participation_ratio_of_the_blocks_energies():
    values = np.zeros((100, 3))
    values[:, 0], values[[3, 24, 25], 1] = -2, [1, -2, 3]
    np.testing.assert_allclose(active_blocks(values), [4, (5 + 9) ** 2 / (25 + 81), 0])


def test_joint_effects_span_the_errors_and_their_products_with_each_partner():
    errors, left, right = np.split(np.random.default_rng(0).normal(size=(30, 6)), [1, 3], 1)
    found, wanted = jointly(errors, left, right), errors * np.column_stack([left, right])
    assert found.shape == (30, 6)
    np.testing.assert_allclose(residual(found, np.column_stack([errors, wanted])), 0, atol=1e-10)


def test_an_interaction_is_the_greatest_self_normalised_sum_over_blocks():
    random = np.random.default_rng(0)
    sources, effects = random.normal(size=(510, 3)), random.normal(1, 1, size=(510, 2))
    effects[:, 1] -= 0.2 * sources[:, 0] * sources[:, 2] + sources[:, 1] ** 2 / 2
    scores = np.zeros((3, 3, 2))
    for i, j, k in np.ndindex(scores.shape):
        terms = sources[:, i] * sources[:, j] * (effects[:, k] - effects[:, k].mean())
        sums = np.array([terms[start : start + 25].sum() for start in range(0, 510, 25)])
        scores[i, j, k] = abs(sums.sum()) / np.linalg.norm(sums) * (i != j)
    expected = np.minimum(2 * 2 * 2 * stats.norm.sf(scores.max((1, 2))), 1)
    np.testing.assert_allclose(interaction(effects, sources), expected)
    assert expected[0] < 0.1


def test_p_values_combine_as_fisher_has_it():
    p = np.array([0.2, 0.01, 0.6])
    assert together(p) == pytest.approx(stats.combine_pvalues(p).pvalue)
    assert together(p[:0]) == 1


def test_recurrence_is_the_greatest_squared_autocorrelation_at_a_distant_lag():
    values = np.random.default_rng(0).normal(size=(60, 2))
    values[:, 1] += 2 * np.sin(np.arange(60) * np.pi / 10)
    expected = [
        max(np.corrcoef(each, np.roll(each, lag))[0, 1] ** 2 for lag in range(15, 45))
        for each in values.T
    ]
    np.testing.assert_allclose(evidence.recurrence(values), expected, rtol=1e-4)  # float32


def test_a_source_is_testable_only_if_it_moves_often_and_all_over_and_not_in_a_cycle():
    random = np.random.default_rng(0)
    white, held = random.normal(size=(10, 100)), random.normal(size=(10, 1)) + np.zeros(100)
    brief, cycle = white * (np.arange(10) < 2)[:, None], np.tile(white[0], (10, 1))
    series = series_of(np.stack([white, held, brief, cycle], -1))
    found = evidence.is_testable(series, standardised(series.observations))
    assert found.tolist() == [True, False, False, False]


def test_bins_count_the_octiles_below_and_traces_stay_within_an_episode():
    values = np.random.default_rng(0).permutation(16.0 - np.arange(16))[:, None]
    np.testing.assert_array_equal(features.bins(values)[0].sum(1), (values[:, 0] - 1) // 2)
    series = series_of(np.array([[1.0, 2, 3], [-4, 5, 8]])[..., None])
    first, since = features.traces(series, series.observations)[0].T
    assert first.tolist() == [1, 1, 1, -4, -4, -4]
    np.testing.assert_allclose(since, np.array([1, 3, 6, -4, 1, 9]) / np.sqrt([1, 2, 3] * 2))
    assert features.shapes(series.observations)[0, 3].tolist() == [-4, 4]


def test_quadratics_hold_each_term_once_and_leading_keeps_the_greatest_variance():
    terms = features.quadratics(np.array([[2.0, -3, 5]]))[0]
    assert sorted(terms) == sorted([2, -3, 5, 2, 3, 5, 4, 9, 25, -6, 10, -15])
    values = np.random.default_rng(0).normal(size=(40, 11))
    found, expected = (np.linalg.svdvals(each) for each in (features.leading(values), values))
    np.testing.assert_allclose(found, expected[:8])


def test_a_constant_source_interacts_with_nothing():
    values = np.random.default_rng(0).normal(size=(100, 3))
    assert interaction(values[:, :1], values[:, 1:] * [1, 0]).tolist() == [1, 1]
