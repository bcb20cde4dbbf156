"""The score, and the rule by which it would be recommended.

Both were committed before anything was computed on the held-out runs or on the public run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from experiments.choice.experience import Array
from experiments.choice.results import Measured
from experiments.choice.scores import combined, correlation

SCORE = ("bias", "promise")
"""What `fitting.best_contender` gives on the fitting runs."""
BLOCK, RESAMPLES = 10, 4000
PUBLIC_EPISODES = 20


def spearman(x: Array, y: Array) -> float:
    """ρ, and 0 if either does not vary."""
    return correlation(stats.rankdata(x), stats.rankdata(y))


def chosen(score: Array) -> int:
    """The place of the highest score, and of the latest if several tie."""
    return int(np.flatnonzero(score == score.max())[-1])


def resampled_spearman(x: Array, y: Array, block: int = BLOCK) -> Array:
    """ρ of circular block resamples, which keep `block` neighbouring checkpoints together.

    Series of one length get the same resamples, so that two results can be subtracted.
    """
    count = len(x)
    firsts = np.random.default_rng(0).integers(count, size=(RESAMPLES, -(-count // block), 1))
    drawn = (firsts + np.arange(block)).reshape(RESAMPLES, -1)[:, :count] % count
    ranks = (stats.rankdata(series[drawn], axis=1) for series in (x, y))
    return np.asarray(stats.pearsonr(*ranks, axis=1).statistic)


def split_half(returns: Array, splits: int = 200) -> float:
    """The mean ρ between random halves of the episodes, of returns (checkpoints, episodes)."""
    random, found = np.random.default_rng(0), []
    for _ in range(splits):
        halves = np.split(random.permutation(returns, axis=1), 2, axis=1)
        found.append(spearman(*(half.mean(1) for half in halves)))
    return float(np.mean(found))


def interval(resampled: Array) -> tuple[float, float]:
    """The middle 95%."""
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)


@dataclass(frozen=True)
class Condition:
    """It is met if the `margin` is positive, and its whole interval if it has one."""

    text: str
    margin: float
    interval: tuple[float, float] | None = None

    @property
    def met(self) -> bool:
        return min([self.margin, *(self.interval or ())]) > 0


def conditions(held_out: Sequence[Measured], public: Measured) -> list[Condition]:
    """The report may recommend a checkpoint only if all four are met."""
    runs = [pool for pool in held_out if pool.family != "across"]
    edges = [_edge(run) for run in runs]
    gains = [_gain(run) / run.columns["return"].std() for run in runs]
    score, returns = combined(public.columns, SCORE), public.columns["return"]
    resampled = resampled_spearman(score, returns)
    resampled -= resampled_spearman(public.columns["step"], returns)
    gain = _gain(public)
    reach = stats.t.ppf(0.975, PUBLIC_EPISODES - 1) * public.columns["gain_error"][chosen(score)]
    return [
        Condition("Held-out runs: the score's ρ less the step's", float(np.mean(edges))),
        Condition(
            "Held-out runs: the chosen return less the last, in standard deviations of the run",
            float(np.mean(gains)),
        ),
        Condition("Public run: the score's ρ less the step's", _edge(public), interval(resampled)),
        Condition(
            "Public run: the chosen return less the last", gain, (gain - reach, gain + reach)
        ),
    ]


def _edge(run: Measured) -> float:
    score, returns = combined(run.columns, SCORE), run.columns["return"]
    return spearman(score, returns) - spearman(run.columns["step"], returns)


def _gain(run: Measured) -> float:
    returns = run.columns["return"]
    return float(returns[chosen(combined(run.columns, SCORE))] - returns[-1])
