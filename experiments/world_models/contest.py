"""Every measure against the baselines, on the held-out checkpoints of one task."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from experiments.world_models.prediction import (
    Array,
    adjusted_p_values,
    later_error,
    other_seed_errors,
)
from experiments.world_models.results import TRACKS, RunResult
from worldlemma.audit.calibration import performance_gap
from worldlemma.audit.measures.paper import PAPER_METRICS

LEVEL = 0.05
FEWEST_RUNS = 5
"""With fewer, no p-value can reach `LEVEL`."""

LATER, OTHER_SEEDS = "later checkpoints", "other seeds"
BASELINES = {"constant": "a constant", "step": "the step", "last": "the window's last gap"}
MEASURES = {f"rhs {track}": f"RHS, {track}" for track in TRACKS} | {
    name: metric.label
    for name, metric in PAPER_METRICS.items()
    if name != "relative_spread"  # a test for collapse, and no more
}


@dataclass(frozen=True)
class Contest:
    """One way of holding checkpoints out."""

    split: str
    errors: dict[str, Array]
    """For each baseline and measure, the mean absolute error in each run."""
    p_values: dict[str, dict[str, float]]
    """For each baseline, each measure's p-value for a smaller error. Empty with too few runs."""

    def winners(self, baseline: str) -> list[str]:
        """The measures that beat `baseline`, best first."""
        beating = [name for name, p in self.p_values.get(baseline, {}).items() if p <= LEVEL]
        return sorted(beating, key=lambda name: self.errors[name].mean())

    @property
    def best(self) -> str:
        """The measure with the smallest mean error."""
        return min(MEASURES, key=lambda name: np.nan_to_num(self.errors[name].mean(), nan=np.inf))


def hold_contests(runs: list[RunResult]) -> list[Contest]:
    """Both splits, or the first alone for a single run. Runs without a gap are left out.

    The p-values against a baseline are adjusted for all the measures in both splits together.
    """
    runs = [run for run in runs if run.calibrations and not _in_window(run).all()]
    if not runs:
        return []
    splits = {LATER: _later(runs)} | ({OTHER_SEEDS: _other_seeds(runs)} if len(runs) > 1 else {})
    contests = [Contest(split, errors, {}) for split, errors in splits.items()]
    for baseline in BASELINES if len(runs) >= FEWEST_RUNS else ():
        entered = [contest for contest in contests if baseline in contest.errors]
        gains = [c.errors[baseline] - c.errors[name] for c in entered for name in MEASURES]
        p_values = adjusted_p_values(np.stack(gains, axis=1)).reshape(len(entered), -1)
        for contest, row in zip(entered, p_values, strict=True):
            contest.p_values[baseline] = dict(zip(MEASURES, row.tolist(), strict=True))
    return contests


def _later(runs: list[RunResult]) -> dict[str, Array]:
    by_run = []
    for run in runs:
        inside = _in_window(run)
        gap = _gap(run["return"], run["return"][inside])
        errors = {name: later_error(x, gap, inside) for name, x in _predictors(run).items()}
        by_run.append(errors | {"last": np.abs(gap[~inside] - gap[inside][-1]).mean()})
    return {name: np.array([errors[name] for errors in by_run]) for name in by_run[0]}


def _other_seeds(runs: list[RunResult]) -> dict[str, Array]:
    gaps = [_gap(run["return"], run["return"]) for run in runs]
    predictors = [_predictors(run) for run in runs]
    return {name: other_seed_errors([x[name] for x in predictors], gaps) for name in predictors[0]}


def _predictors(run: RunResult) -> dict[str, Array]:
    found = {"constant": np.ones_like(run["step"]), "step": run["step"]}
    for track in TRACKS:
        points = run.calibrations[track].points if track in run.calibrations else []
        rhs = {point.step: point.rhs for point in points}
        found[f"rhs {track}"] = np.array([rhs.get(step, np.nan) for step in run["step"]])
    return found | {name: run[name] for name in PAPER_METRICS}


def _in_window(run: RunResult) -> NDArray[np.bool_]:
    return (run.window[0] <= run["step"]) & (run["step"] <= run.window[1])


def _gap(returns: Array, reference: Array) -> Array:
    gap = performance_gap(returns, reference)
    assert gap is not None, "a calibrated run's returns are not flat"
    return gap
