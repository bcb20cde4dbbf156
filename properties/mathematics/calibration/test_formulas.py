"""The calibration's formulas, against the golden values and against brute force."""

import itertools
import json
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from worldlemma.audit import calibration
from worldlemma.audit.calibration import ranks
from worldlemma.audit.calibration.controls import permutation_null

GOLDEN = json.loads((Path(__file__).parents[2] / "golden" / "audit.json").read_text())["cases"]


def golden(kind):
    cases = [case for case in GOLDEN if case["kind"] == kind]
    values = [pytest.param(case["inputs"], case["expected"], id=case["id"]) for case in cases]
    return pytest.mark.parametrize(("inputs", "expected"), values)


def assert_matches(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if value is None:
            assert actual[name] is None, name
        else:
            wanted = np.array(value, dtype=float)
            np.testing.assert_allclose(actual[name], wanted, rtol=1e-9, atol=1e-12, err_msg=name)


@golden("gap")
def test_gap_matches_the_golden_values(inputs, expected):
    actual = {
        "gap": calibration.performance_gap(inputs["returns"]),
        "held_out_gap": calibration.performance_gap(inputs["held_out"], inputs["returns"]),
    }
    assert_matches(actual, expected)


@golden("scale")
def test_scaling_matches_the_golden_values(inputs, expected):
    low, high = calibration.percentile_range(inputs["values"])
    actual = {
        "p5": low,
        "p95": high,
        "scaled": calibration.robust_scale(inputs["values"]),
        "held_out_scaled": calibration.robust_scale(inputs["held_out"], inputs["values"]),
    }
    assert_matches(actual, expected)


@golden("beta")
def test_betas_match_the_golden_values(inputs, expected):
    pair = inputs["gap"], inputs["rhs"]
    actual = {
        "beta_fit": calibration.beta_fit(*pair),
        "r2_centered": calibration.r_squared(*pair),
        "r2_uncentered": calibration.r_squared(*pair, centered=False),
        "beta_star": calibration.beta_star(*pair),
        "perm_p": calibration.permutation_p(*pair),
    }
    actual |= {f"beta_{q}": calibration.beta_quantile(*pair, q / 100) for q in (50, 90)}
    actual |= {f"conformal_{q}": calibration.conformal_beta(*pair, q / 100) for q in (80, 90, 95)}
    assert_matches(actual, expected)


# Tenths give many exact ties that floating point breaks, as in 0.3/0.1 against 0.9/0.3.
tenths = st.lists(st.tuples(st.integers(-2, 10), st.integers(0, 9)), min_size=1, max_size=5)


def exact_star(gaps, sides):
    pairs = [(gap, side) for gap, side in zip(gaps, sides, strict=True) if gap > 0]
    return max((Fraction(gap, side) if side else math.inf for gap, side in pairs), default=0)


@given(tenths)
def test_permutation_p_is_the_share_found_by_enumeration(pairs):
    gaps, sides = zip(*pairs, strict=True)
    stars = [exact_star(gaps, order) for order in itertools.permutations(sides)]
    expected = np.mean([star <= exact_star(gaps, sides) for star in stars])
    p = calibration.permutation_p(np.divide(gaps, 10), np.divide(sides, 10))
    assert p == pytest.approx(expected, rel=1e-12)


def test_the_null_distribution_is_the_one_found_by_enumeration():
    gaps, sides = (10, 7, 4, 2, 0), (0, 9, 3, 5, 1)
    stars = [exact_star(gaps, order) for order in itertools.permutations(sides)]
    null = permutation_null(np.divide(gaps, 10), np.divide(sides, 10))
    for value, share in null:
        assert share == pytest.approx(np.mean([star <= value * (1 + 1e-9) for star in stars]))
    assert null[-1][1] == pytest.approx(np.isfinite(np.array(stars, dtype=float)).mean())


@given(tenths, st.integers(1, 100))
def test_a_quantile_is_the_smallest_beta_that_covers_its_share(pairs, percent):
    gap, rhs = np.array(pairs).T / 10
    beta = calibration.beta_quantile(gap, rhs, percent / 100)
    assert calibration.coverage(gap, rhs, beta) >= percent / 100
    if beta > 0:
        assert calibration.coverage(gap, rhs, min(beta, 1e9) * 0.999) < percent / 100


def test_round_off_in_a_share_does_not_move_the_rank():
    assert calibration.beta_quantile(np.arange(1, 101), np.ones(100), 0.07) == 7


@pytest.mark.parametrize("count", [1, 9, 10, 19])
def test_the_conformal_level_is_the_last_with_a_finite_beta(count):
    gap, rhs = np.arange(1, count + 1), np.ones(count)
    level = calibration.conformal_level(count)
    assert calibration.conformal_beta(gap, rhs, level) == count
    assert calibration.conformal_beta(gap, rhs, level + 1e-6) == math.inf


def test_infinite_values_scale_to_the_ends_and_leave_the_rest_alone():
    scaled = calibration.robust_scale([-math.inf, 1, 2, 3, math.inf])
    assert scaled.tolist() == [0, 0, 0.5, 1, 1]
    assert calibration.robust_scale([-math.inf] * 3).tolist() == [0, 0, 0]


def test_leaving_out_the_only_useful_channel_widens_the_bound():
    gap = np.array([1.0, 0.5, 0.25, 0.0])
    scaled = {"useful": gap, "useless": np.ones(4)}
    ablations = calibration.leave_one_out(gap, scaled, calibration.beta_star(gap, gap + 1))
    assert ablations["useful"].mean_bound == 1
    assert ablations["useless"].mean_bound == gap.mean()
    # At the fixed β* of 1/2, the paper's test blames the useless channel more.
    assert (ablations["useful"].coverage, ablations["useless"].coverage) == (0.75, 0.25)


@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")
@pytest.mark.parametrize(
    ("method", "reference"), [("spearman", stats.spearmanr), ("kendall", stats.kendalltau)]
)
def test_rank_correlations_and_their_resamples_match_scipy(method, reference, monkeypatch):
    monkeypatch.setattr(ranks, "RESAMPLES", 100)
    x, y = np.random.default_rng(0).integers(5, size=(2, 11))
    result = calibration.rank_correlation(x, y, method=method, seed=3)
    drawn = ranks.block_resamples(11, np.random.default_rng(3))
    resampled = [reference(x[row], y[row]).statistic for row in drawn]
    assert result.value == pytest.approx(reference(x, y).statistic)
    assert result.interval == pytest.approx(np.nanpercentile(resampled, [2.5, 97.5]))


def test_resamples_are_made_of_consecutive_pairs():
    drawn = ranks.block_resamples(10, np.random.default_rng(0))
    assert (drawn[:, 1::2] == drawn[:, ::2] + 1).all()
    assert set(drawn.ravel()) == set(range(10))


@pytest.mark.parametrize(
    ("x", "value", "words"),
    [
        ([1, 2, math.nan, math.nan], None, "needs 3"),
        ([1, 1, 1, 1], None, "does not vary"),
        ([-math.inf, 0, 1, math.inf], 1, "interval needs 6"),
    ],
)
def test_a_missing_correlation_or_interval_has_a_reason(x, value, words):
    result = calibration.rank_correlation(x, [1, 2, 3, 4])
    assert (result.value, result.interval) == (value, None)
    assert words in result.reason


@pytest.mark.parametrize(
    ("gap", "rhs"), [([1, 2], [1]), ([], []), ([1], [-1]), ([math.nan], [1]), ([[1]], [[1]])]
)
def test_bad_pairs_are_refused(gap, rhs):
    with pytest.raises(ValueError, match=r"must|but"):
        calibration.beta_star(gap, rhs)
