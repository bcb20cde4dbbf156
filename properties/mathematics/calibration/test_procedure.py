"""Calibrating a run: windows, held-out checkpoints, baselines and missing values."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import worldlemma as wl
from worldlemma.audit.calibration import CalibrationError, calibrate_checkpoints, parse_window

STEPS = [10, 20, 30, 40, 50, 60, 70]
RETURNS = [0, 2, 3, 4, 5, 1, -1]
# Over the first four steps the percentiles of both channels are 0 and 2.
CHANNELS = {"a": [2, 2, 0, 0, 1, 9, 0], "b": [2, 0, 2, 0, 1, 1, 1]}


def random_run(seed, count=9):
    returns, *channels = np.random.default_rng(seed).normal(size=(4, count))
    return np.arange(count), returns, dict(zip(("kappa", "tc", "lee"), channels, strict=True))


def test_a_run_worked_by_hand():
    result = wl.calibrate(STEPS, RETURNS, CHANNELS, window=(10, 40))
    assert [point.gap for point in result.points] == [1, 0.5, 0.25, 0, -0.25, 0.75, 1.25]
    assert [point.rhs for point in result.points] == [2, 1, 1, 0, 1, 1.5, 0.5]
    assert (result.count, result.beta_50, result.beta_star) == (4, 0.25, 0.5)
    assert result.beta_fit == 2.75 / 6
    assert [point.covered for point in result.points[4:]] == [True, True, False]
    assert (result.held_out_coverage, result.held_out.coverage_50) == (2 / 3, 1 / 3)
    assert (result.held_out.positive_gaps, result.held_out.mean_bound) == (2, 0.5)
    assert (result.width.mean, result.width.share_vacuous) == (0.5, 0.25)
    assert result.constant_baseline.beta_star == 1
    assert result.constant_baseline.held_out_coverage == 2 / 3
    assert (result.conformal.level, result.conformal.beta_90) == (0.8, math.inf)
    assert result.permutation.p == 2 / 24


@settings(max_examples=10)
@given(st.integers(0, 1000))
def test_held_out_checkpoints_change_nothing_that_is_fitted(seed):
    steps, returns, channels = random_run(seed)
    alone = wl.calibrate(steps[:6], returns[:6], {n: v[:6] for n, v in channels.items()})
    whole = wl.calibrate(steps, returns, channels, window=(0, 5))
    for field in ("beta_star", "beta_fit", "percentiles", "permutation", "window_stability"):
        assert getattr(whole, field) == getattr(alone, field)
    assert whole.points[:6] == alone.points


@settings(max_examples=10)
@given(st.integers(0, 1000), st.permutations(range(9)))
def test_order_and_units_do_not_matter(seed, order):
    steps, returns, channels = random_run(seed)
    moved = {name: 100 * values[order] - 7 for name, values in channels.items()}
    before = wl.calibrate(steps, returns, channels)
    after = wl.calibrate(steps[order], 3 * returns[order] + 50, moved)
    assert after.beta_star == pytest.approx(before.beta_star)
    assert after.permutation.p == pytest.approx(before.permutation.p)


def test_refits_and_forward_chaining_are_calibrations_of_their_own():
    run = random_run(1, count=10)
    result = wl.calibrate(*run)
    windows = [refit.window for refit in result.window_stability]
    assert windows == [(0, 5), (0, 9), (1, 9), (0, 4), (5, 9)]
    for refit in result.window_stability:
        assert refit.beta_star == wl.calibrate(*run, window=refit.window).beta_star
    following = [wl.calibrate(*run, window=(0, last)).points[last + 1] for last in range(2, 9)]
    assert result.forward_chained.count == 7
    assert result.forward_chained.coverage == np.mean([point.covered for point in following])
    assert result.forward_chained.median_bound == np.median([point.bound for point in following])


def test_without_a_window_nothing_is_held_out():
    result = wl.calibrate(*random_run(0))
    assert result.held_out_coverage is None
    assert "--window" in result.unmeasured["held_out_coverage"]


def test_channels_that_rise_with_the_return_give_an_infinite_beta_and_say_why():
    rising = np.arange(5.0)
    result = wl.calibrate(rising, rising, {"kappa": rising, "tc": rising})
    assert result.beta_star == result.width.mean == math.inf
    assert "infinite because at step 0" in result.notes[-1]


def test_missing_values_leave_out_a_checkpoint_or_a_channel_and_say_so():
    steps, returns, channels = random_run(2)
    holed = channels | {"tc": [None, *channels["tc"][1:]], "lee": [None] * 9}
    result = wl.calibrate(steps, [*returns[:-1], None], holed)
    clean = wl.calibrate(
        steps[1:-1], returns[1:-1], {n: channels[n][1:-1] for n in ("kappa", "tc")}
    )
    assert result.points == clean.points
    for words in ("leaves out lee", "lack of return: step 8. Left", "lack of tc: step 0"):
        assert words in " ".join(result.notes)


@pytest.mark.parametrize(
    ("returns", "window", "words"),
    [
        ([1.0], None, "worldlemma watch"),
        ([1, 2, 3, 4], (2, 9), "the window has 2"),
        ([1, 2, 3, 4], (50, 90), "the window has 0"),
        ([2, 2, 2, 5], (0, 2), "flat"),
        ([0.09999999, 0.10000001, 0.1], None, "flat"),
        ([None] * 4, None, "No checkpoint has a return"),
    ],
)
def test_no_calibration_comes_with_its_reason(returns, window, words):
    steps = range(len(returns))
    with pytest.raises(CalibrationError, match=words):
        wl.calibrate(steps, returns, {"kappa": steps}, window=window)


@pytest.mark.parametrize(
    ("steps", "returns", "words"),
    [
        ([1, 2, 2], [1, 2, 3], "repeated"),
        ([1, 2, 2.5], [1, 2, 3], "whole"),
        ([1, 2, 3], [1, 2], "2 values of returns"),
        ([1, 2, 3], [1, 2, math.inf], "infinite"),
    ],
)
def test_bad_arrays_are_refused(steps, returns, words):
    with pytest.raises(wl.InputError, match=words):
        wl.calibrate(steps, returns, {"kappa": [1, 2, 3]})


def test_a_dead_unit_leaves_the_other_channels_to_calibrate():
    steps, returns, channels = random_run(3)
    result = calibrate_checkpoints(steps, returns, channels | {"tc": [-np.inf] * len(steps)})
    del channels["tc"]
    assert result.calibration.beta_90 == wl.calibrate(steps, returns, channels).beta_90
    assert result.calibration_corrected is None
    assert list(result.uncalibrated) == ["calibration_corrected"]
    assert result.correlations["tc"]["levels"].value is None


def test_a_shared_trend_shows_in_the_levels_but_not_in_the_changes():
    rng = np.random.default_rng(0)
    steps = rng.permutation(100)
    kappa, returns = steps + rng.normal(size=(2, 100))
    correlations = calibrate_checkpoints(steps, returns, {"kappa": kappa}).correlations
    assert correlations["kappa"]["levels"].value > 0.99
    assert correlations["step"]["levels"].value > 0.99
    assert abs(correlations["kappa"]["changes"].value) < 0.4  # over 3 standard errors


def test_windows_are_read_as_people_type_them():
    assert parse_window("50k:500K") == parse_window(" 5e4 : 0.5M") == (50_000, 500_000)
    assert parse_window(":1,000") == (0, 1000)
    assert parse_window("7:")[1] > 10**15


@pytest.mark.parametrize("text", ["50k", ":", "1:2:3", "9:1", "a:b", "1.5:9", "-1:9"])
def test_a_bad_window_is_named(text):
    with pytest.raises(wl.InputError, match=text):
        parse_window(text)
