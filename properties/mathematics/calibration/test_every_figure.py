"""Every figure of a calibration, against its definition, on runs with no structure."""

import itertools
import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy import stats

import worldlemma as wl
from worldlemma.audit.calibration import rank_correlation, ranks

COUNT, FIRST, LAST = 27, 1, 21


def run_of(seed):
    """The first four returns are equal, so chaining can begin only at the sixth checkpoint."""
    returns, *channels = np.random.default_rng(seed).normal(size=(4, COUNT))
    returns[:4] = 0.2
    return 10 * np.arange(COUNT), returns, dict(zip("abc", channels, strict=True))


def scales(returns, channels, window):
    gap = (returns[window].max() - returns) / np.ptp(returns[window])
    ends = {name: np.percentile(x[window], [5, 95]) for name, x in channels.items()}
    return gap, {name: np.interp(x, ends[name], [0, 1]) for name, x in channels.items()}, ends


def scores(gap, rhs):
    return np.array([g / r if r else math.inf for g, r in zip(gap, rhs, strict=True)]).clip(0)


def ranked(values, *places):
    return [np.sort(values)[place - 1] for place in places]


def same(found, expected):
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), atol=1e-12)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_on_the_window_and_beyond_it(seed):
    steps, returns, channels = run_of(seed)
    found = wl.calibrate(steps, returns, channels, window=(5, 215), seed=4)
    inside = (steps >= 10 * FIRST) & (steps <= 10 * LAST)
    gap, scaled, ends = scales(returns, channels, inside)
    rhs = sum(scaled.values())
    own, later, g, r = scores(gap, rhs)[inside], scores(gap, rhs)[~inside], gap[inside], rhs[inside]
    *betas, star = ranked(own, 11, 19, 21)
    slope, (errors,) = np.linalg.lstsq(r[:, None], g)[:2]

    assert (found.channels, found.window, found.count) == (("a", "b", "c"), (10, 210), 21)
    assert (found.notes, found.unmeasured) == ([], {})
    same(found.return_range, ranked(returns[inside], 1, 21))
    same(list(found.percentiles.values()), list(ends.values()))
    same([found.beta_fit, found.beta_50, found.beta_90, found.beta_star], [*slope, *betas, star])
    same([found.r2_centered, found.r2_uncentered], 1 - errors / np.array([21 * g.var(), g @ g]))
    covered = [np.mean(later <= beta) for beta in (*betas, star)]
    same(astuple(found.held_out), [6, sum(later > 0), *covered, star * rhs[~inside].mean()])
    constant = [g.mean(), *ranked(g, 11, 19, 21, 20), np.mean(gap[~inside] <= 1)]
    same(astuple(found.constant_baseline), constant)
    same(astuple(found.width), [star * r.mean(), np.mean(star * r > 1 - 1e-9)])
    same(astuple(found.conformal), [21 / 22, *ranked(own, 18, 20, 21)])
    for name, ablation in found.leave_one_out.items():
        rest = sum(x[inside] for other, x in scaled.items() if other != name)
        again = scores(g, rest).max()
        same(
            astuple(ablation),
            [np.mean(scores(g, rest) <= star + 1e-12), again, again * rest.mean()],
        )
    for method in ("spearman", "kendall"):
        assert getattr(found, method) == rank_correlation(r, g, method=method, seed=4)
    columns = steps, inside, gap, rhs, star * rhs, scores(gap, rhs) <= star, *scaled.values()
    same([(*astuple(p)[:-1], *p.scaled.values()) for p in found.points], np.transpose(columns))

    refits = []
    for first, last, disjoint in [(1, 13, 0), (1, 21, 0), (4, 21, 0), (1, 10, 1), (11, 21, 1)]:
        part, count = slice(first, last + 1), last + 1 - first
        gap, scaled, _ = scales(returns, channels, part)
        both = ranked(scores(gap, sum(scaled.values()))[part], math.ceil(0.9 * count), count)
        refits.append([10 * first, 10 * last, count, disjoint, *both])
    same([(*each.window, *astuple(each)[1:-1]) for each in found.window_stability], refits)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_chaining_judges_each_checkpoint_by_those_before_it(seed):
    steps, returns, channels = run_of(seed)
    del channels["c"]  # so that some right-hand sides are 0
    rows = []
    for index in range(5, COUNT):
        gap, scaled, _ = scales(returns, channels, slice(index))
        rhs = sum(scaled.values())
        beta = np.where(gap > 0, scores(gap, rhs), 0)[:index].max()
        rows.append((gap[index], beta * rhs[index] if beta < math.inf else beta))
    gaps, bounds = np.array(rows).T
    expected = [22, sum(gaps > 0), np.isinf(bounds).sum(), np.mean(gaps <= bounds)]
    found = wl.calibrate(steps, returns, channels).forward_chained
    same(astuple(found), [*expected, np.mean(gaps <= 1), np.median(bounds)])


def test_the_permutation_tests_count_every_pairing():
    steps, returns, channels = run_of(3)
    found = wl.calibrate(steps, returns, channels, window=(40, 90))
    gap, rhs = np.array([(point.gap, point.rhs) for point in found.points if point.in_window]).T

    def share(sides, beta):
        return np.mean([max(gap / x) <= beta * (1 + 1e-9) for x in itertools.permutations(sides)])

    countdown = np.arange(6.0, 0, -1)
    same(found.permutation.p, share(rhs, found.beta_star))
    same(found.permutation.p_step_only, share(countdown, max(gap / countdown)))
    betas, shares = np.transpose(found.permutation.null)
    same(betas, sorted({*np.geomspace(1 / rhs.max(), 1 / rhs.min(), 60), found.beta_star}))
    same(shares[::12], [share(rhs, beta) for beta in betas[::12]])


@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")
def test_resamples_are_pairs_of_neighbours_and_those_that_do_not_vary_are_left_out(monkeypatch):
    monkeypatch.setattr(ranks, "RESAMPLES", 40)
    x, y = np.array([[0, 0, 0, 0, 2, 0, 1], [3, 1, 2, 2, 2, 2, 2]])
    starts = np.random.default_rng(0).integers(6, size=(40, 4))
    drawn = np.stack([starts, starts + 1], -1).reshape(40, 8)[:, :7]
    values = [stats.spearmanr(x[row], y[row]).statistic for row in drawn]
    same(rank_correlation(x, y).interval, np.nanpercentile(values, [2.5, 97.5]))


def test_what_a_short_flat_or_infinite_window_cannot_give_has_its_reason():
    channels = {"flat": [1] * 6, "gone": [math.inf] * 6}
    found = wl.calibrate(range(6), [1, 1, 1, 1, 1, 2], channels)
    assert found.unmeasured.keys() > {"beta_fit", "r2_centered", "r2_uncentered", "forward_chained"}
    assert [each.reason for each in found.window_stability][::3] == ["flat returns"] * 2
    assert (found.permutation.p, found.permutation.null) == (1, [])
    short = wl.calibrate(range(5), [1, 2, 3, 5, 4], {"a": [3, 1, 2, 0, 1]}).window_stability
    assert [each.reason for each in short] == [None, None, None, "too few checkpoints", None]
