"""The test for collapse, and the guard on independent samples."""

import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy import linalg, special, stats

from worldlemma.csr.filter import health
from worldlemma.csr.sensors import samples
from worldlemma.csr.sensors.survey import Channel


def cloud(*deviations):
    """Points whose covariance has exactly these deviations on its diagonal."""
    return 5 + linalg.hadamard(8)[:, 1 : 1 + len(deviations)] * np.array(deviations)


def test_spread_and_rank_are_the_trace_and_the_entropy_of_the_covariance():
    seen = cloud(1, 50, 0.1)
    found = health.assess(seen, cloud(3, 4, 0) @ stats.ortho_group.rvs(3, 1, 0), cloud(1e-4, 1e-4))
    expected = 5, math.exp(stats.entropy([9, 16])), 2**0.5 * 1e-4, 2, 3
    assert astuple(found)[:-1] == pytest.approx(expected)
    assert health.spread_and_rank(cloud(0, 0)) == (0, 0)


@pytest.mark.parametrize(
    ("seen", "latents", "codes", "options", "words"),
    [
        ((1, 1), (1, 1), (0.011,), {}, ""),
        ((1, 1), (1, 1), (0.009,), {}, "codes have collapsed"),
        ((1, 1), (1, 1), (0.009,), {"used": ["memory"]}, ""),
        ((1, 1), (1, 1), (0.09,), {"constant_rewards": True}, "codes have collapsed"),
        ((1, 1), (1, 1), (0.11,), {"constant_rewards": True}, ""),
        ((1, 1), (0.007, 0.007), (0,), {}, "encoder has collapsed"),
        ((1, 1), (0.007, 0.007), None, {"used": ["causal"]}, ""),
        ((1, 1), (0.008, 0.008), None, {}, ""),
        ((1, 1), (1, 0.24), None, {}, "encoder has collapsed"),  # rank 1.24
        ((1, 1), (1, 0.26), None, {}, ""),  # rank 1.27
        ((1, 1), (1,), None, {}, ""),  # a line is all that there is room for
        ((1, 0), (1, 0), None, {}, ""),  # or all that there is to see
        ((0, 0), (0, 0), (0,), {}, ""),
    ],
)
def test_collapse_is_too_little_spread_or_a_line_where_the_data_has_more(
    seen, latents, codes, options, words
):
    found = health.assess(cloud(*seen), cloud(*latents), codes and cloud(*codes), **options)
    assert found.collapsed == bool(words)
    assert words in (found.reason or "")


NOISE = np.array([0.5, 2.0, 0.1])


def test_a_row_that_calls_for_an_implausible_change_is_left_alone():
    rows = np.linspace([1, 0, -4], [0, 6, 1], 29)  # too few to be judged together
    found = samples.guarded_changes(lambda points: -points, rows * NOISE, NOISE) / NOISE
    kept = special.expit(22 + 2 * math.log(3) - np.max(rows**2, 1, keepdims=True))
    np.testing.assert_allclose(found, -rows * kept)


@pytest.mark.parametrize("excess", [1.9, 2.1])
def test_changes_that_do_harm_are_scaled_to_minimise_steins_risk(excess):
    """For c = -k y, the excess is k² y² - 2k, and the best scale is 1 / (k E y²).

    The first channel is harmed by `excess` standard errors, the second clearly, and the third is
    pushed away from the mean.
    """
    rows = np.random.default_rng(0).uniform(-3, 3, (30, 3))
    first = 2 / (np.mean(rows[:, 0] ** 2) - excess * np.std(rows[:, 0] ** 2) / 30**0.5)
    rows[:, 0] *= (first / 0.5) ** 0.5
    k = np.array([0.5, 1.1, -0.5])
    found = samples.guarded_changes(lambda points: -k * points, rows * NOISE, NOISE) / NOISE
    best = 1 / np.mean(rows**2, 0)
    np.testing.assert_allclose(
        found, -rows * [best[0] if excess > 2 else 0.5, best[1], 0], rtol=1e-4
    )


def test_only_channels_with_noise_are_denoised_and_markers_are_missing():
    noisy, t = np.random.default_rng(0).normal(size=60), np.arange(60)
    rows = np.column_stack([noisy, noisy, t % 3, 2 * t, noisy, np.where(t % 9, t % 20, np.nan)])
    rows[[3, 20], 0] = rows[[3, 20], 1] = rows[[5, 9], 3] = -9999
    rows[[7, 30], 4], rows[8, 0] = 15, np.nan  # out of order, this is not far enough for a marker
    assert samples.examine(rows, np.array([0.3, 0, 1, 1, 0.2, 0.9])) == [
        Channel("noisy", 0.3, (-9999,)),
        Channel("noise-free"),
        Channel("discrete"),
        Channel("noise-free", markers=(-9999,)),
        Channel("noisy", 0.2),
        Channel("noisy", 0.9),
    ]
    assert np.isnan(rows).sum(0).tolist() == [3, 0, 0, 2, 0, 7]
