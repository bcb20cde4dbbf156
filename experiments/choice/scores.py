"""The candidate scores. Higher is better for each, in a direction that was set beforehand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from experiments.choice.experience import Array
from experiments.choice.rehearsal import REDRAWN, Rehearsal

MEANINGS = {
    "frames": "Low error of the imagined observations",
    "returns": "Low error of the imagined return of recorded actions",
    "bias": "Low mean of that error, with its sign",
    "ranking": "Rank correlation of that return with the real one",
    "surprise": "Low KL from the posterior to the prior",
    "actions": "Error of the observations under random actions, over that under the recorded ones",
    "promise": "Imagined return of its best plan",
    "verdict": "Return of that plan, as the other checkpoints imagine it",
    "modesty": "Small excess of the plan's advantage over what the others grant it",
    "agreement": "Advantages of all plans close to the others'",
    "steadiness": "Correlation of those advantages between two draws of the model's noise",
    "consistency": "Small change in the best plan's return on observing its own imagined frames",
}


def candidates(pool: Sequence[Rehearsal]) -> dict[str, Array]:
    """Each of `MEANINGS` for every checkpoint. It is NaN where the model gives NaN."""
    rows = []
    for own in pool:
        others = [x.plans for x in pool if x is not own and np.isfinite(x.plans).all()]
        sound = np.isfinite(own.plans).all()
        rows.append(_measured(own, np.array(others)) if sound else dict.fromkeys(MEANINGS, np.nan))
    return {name: np.array([row[name] for row in rows]) for name in MEANINGS}


def _measured(own: Rehearsal, others: Array) -> dict[str, float]:
    best = own.plans.argmax(0), np.arange(own.plans.shape[1])
    advantages, granted = _advantages(own.plans), np.median(_advantages(others), 0)
    return {
        "frames": -own.errors[0],
        "returns": -np.abs(own.predicted - own.real).mean(),
        "bias": -abs(np.mean(own.predicted - own.real)),
        "ranking": correlation(stats.rankdata(own.predicted), stats.rankdata(own.real)),
        "surprise": -float(own.surprise),
        "actions": own.errors[1] / own.errors[0],
        "promise": own.plans[best].mean(),
        "verdict": granted[best].mean(),
        "modesty": -np.mean(advantages[best] - granted[best]),
        "agreement": -np.abs(advantages - granted).mean(),
        "steadiness": correlation(_advantages(own.plans[:REDRAWN]), _advantages(own.redrawn)),
        "consistency": -np.abs(own.plans[best] - own.reread).mean(),
    }


def _advantages(returns: Array) -> Array:
    """Returns (..., K, B), less the mean over the plans of each start."""
    return np.asarray(returns - returns.mean(-2, keepdims=True))


def correlation(x: Array, y: Array) -> float:
    """Pearson's, and 0 if either does not vary."""
    x, y = x.ravel() - x.mean(), y.ravel() - y.mean()
    size = np.sqrt((x @ x) * (y @ y))
    return float(x @ y / size) if size > 0 else 0.0


def combined(values: Mapping[str, Array], names: Sequence[str]) -> Array:
    """The mean of each checkpoint's ranks under the named candidates. NaN ranks lowest."""
    ranks = [stats.rankdata(np.nan_to_num(values[name], nan=-np.inf)) for name in names]
    return np.asarray(np.mean(ranks, 0))
