"""The calibration procedure (Secs. 2.3 and 3): fit on a window, then hold everything fixed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError
from worldlemma._core.wording import steps_text
from worldlemma.audit.calibration import formulas
from worldlemma.audit.calibration.controls import leave_one_out, permutation_null, permutation_p
from worldlemma.audit.calibration.formulas import Array, as_vector, beta_quantile, bound, coverage
from worldlemma.audit.calibration.ranks import rank_correlation
from worldlemma.audit.calibration.results import (
    Calibration,
    Conformal,
    ConstantBaseline,
    ForwardChained,
    HeldOut,
    Permutation,
    Point,
    Refit,
    Width,
)

FEWEST_CHECKPOINTS = 3

_FLAT = 1e-6  # of the returns' size: sums of float32 rewards differ by this much from round-off

Mask = NDArray[np.bool_]


class CalibrationError(InputError):
    """These checkpoints cannot be calibrated. The message says why."""


@dataclass(frozen=True)
class _Scales:
    """Every checkpoint's gap and scaled channels, on the scales of those in `window`."""

    window: Mask
    gap: Array
    scaled: dict[str, Array]
    rhs: Array

    @property
    def inside(self) -> tuple[Array, Array]:
        return self.gap[self.window], self.rhs[self.window]

    @property
    def outside(self) -> tuple[Array, Array]:
        return self.gap[~self.window], self.rhs[~self.window]


@dataclass(frozen=True)
class _History:
    """Checkpoints in step order."""

    steps: NDArray[np.int64]
    returns: Array
    channels: dict[str, Array]

    def within(self, window: tuple[int, int] | None) -> Mask:
        first, last = window or (-math.inf, math.inf)
        return (first <= self.steps) & (self.steps <= last)

    def named(self, some: Mask) -> str:
        return steps_text(self.steps[some].tolist())

    def scales(self, window: Mask) -> _Scales:
        returns = self.returns[window]
        if len(returns) < FEWEST_CHECKPOINTS:
            raise CalibrationError(
                f"Calibration needs {FEWEST_CHECKPOINTS} checkpoints with a return and every "
                f"channel, and the window has {len(returns)}. Widen it, supply the "
                "missing values, or keep more checkpoints with `worldlemma watch`."
            )
        gap = formulas.performance_gap(self.returns, returns)
        if gap is None or np.ptp(returns) <= _FLAT * np.abs(returns).max():
            raise CalibrationError(
                f"The returns are flat: {returns[0]:g} at every checkpoint in the window, so the "
                "gap is 0/0. Choose a window in which the return changes, or train for longer."
            )
        scaled = {
            name: formulas.robust_scale(values, values[window])
            for name, values in self.channels.items()
        }
        return _Scales(window, gap, scaled, np.sum(list(scaled.values()), axis=0))


def calibrate(
    steps: ArrayLike,
    returns: ArrayLike,
    channels: Mapping[str, ArrayLike],
    *,
    window: tuple[int, int] | None = None,
    seed: int = 0,
) -> Calibration:
    """Find the β for which gap ≤ β · RHS on a window of checkpoints, and test it on the rest.

    Args:
        steps: Shape (N,), distinct, in any order.
        returns: Shape (N,). NaN or None where there is none.
        channels: Shape (N,) each, such as kappa, tc and lee. They may be infinite. A checkpoint
            that lacks one is left out, and so is a channel that nearly every checkpoint lacks.
        window: The first and last step to calibrate on, both included. By default, all.
        seed: Of the bootstrap.

    Raises:
        CalibrationError: If there are too few checkpoints, or their returns are flat.
    """
    if window is not None and window[0] > window[1]:
        raise InputError(f"The window {window[0]}:{window[1]} ends before it starts.")
    history, notes = _usable(_history(steps, returns, channels), window)
    scales = history.scales(history.within(window))
    gap, rhs = scales.inside
    inside_steps, inside_returns = history.steps[scales.window], history.returns[scales.window]
    star = formulas.beta_star(gap, rhs)
    held_out = _held_out(scales)
    forward_chained = _forward_chained(history)
    percentiles = {
        name: formulas.percentile_range(values[scales.window])
        for name, values in history.channels.items()
    }
    return Calibration(
        channels=tuple(history.channels),
        window=(int(inside_steps[0]), int(inside_steps[-1])),
        count=len(gap),
        return_range=(float(inside_returns.min()), float(inside_returns.max())),
        percentiles=percentiles,
        beta_fit=formulas.beta_fit(gap, rhs),
        beta_50=beta_quantile(gap, rhs, 0.5),
        beta_90=beta_quantile(gap, rhs, 0.9),
        beta_star=star,
        r2_centered=formulas.r_squared(gap, rhs),
        r2_uncentered=formulas.r_squared(gap, rhs, centered=False),
        held_out_coverage=None if held_out is None else held_out.coverage_star,
        held_out=held_out,
        forward_chained=forward_chained,
        constant_baseline=_constant_baseline(scales),
        width=Width(float(bound(rhs, star).mean()), float(np.mean(bound(rhs, star) >= 1 - 1e-9))),
        conformal=Conformal(
            formulas.conformal_level(len(gap)),
            *(formulas.conformal_beta(gap, rhs, level) for level in (0.8, 0.9, 0.95)),
        ),
        leave_one_out=leave_one_out(
            gap, {name: values[scales.window] for name, values in scales.scaled.items()}, star
        ),
        permutation=Permutation(
            permutation_p(gap, rhs),
            permutation_p(gap, np.arange(len(gap), 0, -1)),
            permutation_null(gap, rhs),
        ),
        spearman=rank_correlation(rhs, gap, seed=seed),
        kendall=rank_correlation(rhs, gap, method="kendall", seed=seed),
        window_stability=_window_stability(history, inside_steps),
        points=_points(history, scales, star),
        notes=notes + _scaling_notes(history, scales, percentiles),
        unmeasured=_unmeasured(scales, forward_chained),
    )


def _history(steps: ArrayLike, returns: ArrayLike, channels: Mapping[str, ArrayLike]) -> _History:
    steps, returns = as_vector(steps, "steps"), as_vector(returns, "returns")
    if not isinstance(channels, Mapping) or not channels:
        raise InputError('Give the channels by name, as in {"kappa": ..., "tc": ..., "lee": ...}.')
    series = {name: as_vector(values, name) for name, values in channels.items()}
    for name, values in [("returns", returns), *series.items()]:
        if len(values) != len(steps):
            raise InputError(f"There are {len(steps)} steps but {len(values)} values of {name}.")
    if not (np.isfinite(steps).all() and (steps == np.round(steps)).all()):
        raise InputError("Steps must be whole numbers.")
    if len(np.unique(steps)) < len(steps):
        raise InputError("A step is repeated. Give one return and one set of channels per step.")
    if np.isinf(returns).any():
        raise InputError("A return is infinite. Give NaN for a checkpoint that has none.")
    return _subset(_History(steps.astype(np.int64), returns, series), np.argsort(steps))


def _subset(history: _History, index: Mask | NDArray[np.intp]) -> _History:
    channels = {name: values[index] for name, values in history.channels.items()}
    return _History(history.steps[index], history.returns[index], channels)


def _usable(history: _History, window: tuple[int, int] | None) -> tuple[_History, list[str]]:
    """The checkpoints and channels with enough values, and a note on each that is left out."""
    count, scored = len(history.steps), ~np.isnan(history.returns)
    if count < FEWEST_CHECKPOINTS:
        raise CalibrationError(
            f"Calibration needs {FEWEST_CHECKPOINTS} checkpoints or more, and there "
            f"{'is only one' if count == 1 else f'are only {count}'}. Have the trainer save "
            "often, and if it overwrites its saves, run `worldlemma watch RUN` beside it."
        )
    if not scored.any():
        raise CalibrationError(
            "No checkpoint has a return, so there is no gap to bound. Give the returns in a "
            "table, with `worldlemma audit --returns FILE`."
        )
    candidates = scored & history.within(window)
    needed = min(FEWEST_CHECKPOINTS, int(candidates.sum()))
    channels = {
        name: values
        for name, values in history.channels.items()
        if np.sum(candidates & ~np.isnan(values)) >= needed
    }
    if not channels:
        raise CalibrationError(
            f"None of the channels ({', '.join(history.channels)}) has values at enough "
            "checkpoints in the window."
        )
    notes = [
        f"The RHS leaves out {name}, which "
        + ("was not measured." if np.isnan(values).all() else "has too few values in the window.")
        for name, values in history.channels.items()
        if name not in channels
    ]
    kept = np.ones(count, dtype=np.bool_)
    for name, values in [("return", history.returns), *channels.items()]:
        if (lacking := kept & np.isnan(values)).any():
            notes.append(f"Left out for lack of {name}: {history.named(lacking)}.")
            kept &= ~lacking
    return _subset(_History(history.steps, history.returns, channels), kept), notes


def _held_out(scales: _Scales) -> HeldOut | None:
    gap, rhs = scales.outside
    if not gap.size:
        return None
    betas = [beta_quantile(*scales.inside, share) for share in (0.5, 0.9, 1.0)]
    median, most, all_of_them = (coverage(gap, rhs, beta) for beta in betas)
    mean_bound = float(bound(rhs, betas[-1]).mean())
    return HeldOut(len(gap), int(np.sum(gap > 0)), median, most, all_of_them, mean_bound)


def _constant_baseline(scales: _Scales) -> ConstantBaseline:
    gap, later = scales.inside[0], scales.outside[0]
    median, most, star = (beta_quantile(gap, np.ones_like(gap), q) for q in (0.5, 0.9, 1.0))
    held_out = coverage(later, np.ones_like(later), star) if later.size else None
    conformal = formulas.conformal_beta(gap, np.ones_like(gap), 0.9)
    return ConstantBaseline(float(gap.mean()), median, most, star, conformal, held_out)


def _forward_chained(history: _History) -> ForwardChained | None:
    judged = []
    for index, step in enumerate(history.steps):
        try:
            scales = history.scales(history.steps < step)
        except CalibrationError:
            continue
        beta = formulas.beta_star(*scales.inside)
        judged.append((scales.gap[index], bound(scales.rhs, beta)[index]))
    if not judged:
        return None
    gaps, bounds = np.array(judged).T
    return ForwardChained(
        count=len(gaps),
        positive_gaps=int(np.sum(gaps > 0)),
        infinite_bounds=int(np.isinf(bounds).sum()),
        coverage=float(np.mean(gaps <= bounds * (1 + formulas.TIE))),
        constant_coverage=coverage(gaps, np.ones_like(gaps), 1.0),
        median_bound=float(np.median(bounds)),
    )


def _window_stability(history: _History, steps: NDArray[np.int64]) -> list[Refit]:
    """Refits on the paper's three windows (Sec. C.2), in proportion, and on the two halves."""
    count = len(steps)
    overlapping = [steps[: math.ceil(count * 6 / 10)], steps, steps[math.ceil(count / 10) :]]
    halves = [steps[: count // 2], steps[count // 2 :]]
    refits = []
    for disjoint, parts in ((False, overlapping), (True, halves)):
        for part in parts:
            window = int(part[0]), int(part[-1])
            try:
                gap, rhs = history.scales(history.within(window)).inside
            except CalibrationError:
                reason = "too few checkpoints" if len(part) < FEWEST_CHECKPOINTS else "flat returns"
                refits.append(Refit(window, len(part), disjoint, None, None, reason))
            else:
                most, star = (beta_quantile(gap, rhs, share) for share in (0.9, 1.0))
                refits.append(Refit(window, len(part), disjoint, most, star, None))
    return refits


def _points(history: _History, scales: _Scales, beta: float) -> list[Point]:
    bounds = bound(scales.rhs, beta)
    covered = formulas.coverage_scores(scales.gap, scales.rhs) <= beta * (1 + formulas.TIE)
    return [
        Point(
            step=int(step),
            in_window=bool(scales.window[index]),
            gap=float(scales.gap[index]),
            rhs=float(scales.rhs[index]),
            bound=float(bounds[index]),
            covered=bool(covered[index]),
            scaled={name: float(values[index]) for name, values in scales.scaled.items()},
        )
        for index, step in enumerate(history.steps)
    ]


def _scaling_notes(
    history: _History, scales: _Scales, percentiles: Mapping[str, tuple[float, float] | None]
) -> list[str]:
    notes = []
    for name, ends in percentiles.items():
        infinite = np.isinf(history.channels[name])
        if ends is None:
            notes.append(f"{name} is infinite throughout the window, and adds nothing to the RHS.")
        elif ends[0] == ends[1]:
            notes.append(f"{name} has no range in the window, and adds nothing to the RHS.")
        elif infinite.any():
            where = history.named(infinite)
            notes.append(f"{name} is infinite at {where}: −∞ is scaled to 0, and ∞ to 1.")
    uncoverable = scales.window & (scales.rhs == 0) & (scales.gap > 0)
    if uncoverable.any():
        notes.append(
            f"β* is infinite because at {history.named(uncoverable)} every channel "
            "is at or below its 5th percentile, so the RHS is 0 while the gap is not."
        )
    return notes


def _unmeasured(scales: _Scales, forward_chained: ForwardChained | None) -> dict[str, str]:
    reasons: dict[str, str] = {}
    if not scales.inside[1].any():
        reason = "The RHS is 0 at every checkpoint in the window."
        reasons |= dict.fromkeys(["beta_fit", "r2_centered", "r2_uncentered"], reason)
    if scales.window.all():
        reason = "Every checkpoint is in the window. Hold some out with --window FIRST:LAST."
        reasons |= dict.fromkeys(["held_out", "held_out_coverage"], reason)
    if forward_chained is None:
        reasons["forward_chained"] = (
            f"No checkpoint has {FEWEST_CHECKPOINTS} earlier ones whose returns differ."
        )
    return reasons
