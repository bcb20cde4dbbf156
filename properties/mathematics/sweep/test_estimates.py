"""The interval of an interquartile mean over few seeds."""

import numpy as np
import pytest
from scipy import stats

from worldlemma.sweep.estimates import estimate


@pytest.mark.parametrize("seeds", [3, 4, 5, 10])
def test_the_interval_holds_the_truth_about_95_times_in_100(seeds):
    low, high = np.array(
        estimate(np.random.default_rng(7).normal(size=(seeds, 20_000)))["interval"]
    )
    coverage = np.mean((low < 0) & (high > 0))
    print(f"{seeds} seeds: {coverage:.3f}")
    # The trial's standard error is 0.002. With trimming the t law is approximate, by about 0.01.
    assert 0.93 < coverage < 0.96


@pytest.mark.parametrize("seeds", [3, 5, 8, 20])
def test_the_interval_ends_where_yuens_test_rejects(seeds):
    scores = np.random.default_rng(seeds).standard_t(2, seeds)
    for end in estimate(scores)["interval"]:
        test = stats.ttest_ind(scores, np.full(seeds, end), trim=0.25, equal_var=False)
        assert test.pvalue == pytest.approx(0.05)


def test_two_seeds_have_a_mean_and_no_interval():
    assert estimate([1.0, 4.0]) == {"value": 2.5, "interval": None, "reason": "needs 3 seeds"}
