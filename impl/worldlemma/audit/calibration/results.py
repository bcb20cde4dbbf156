"""What a calibration holds. The fields are the keys in audit.json."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Point:
    """One checkpoint on the calibration's scales."""

    step: int
    in_window: bool
    gap: float
    rhs: float
    bound: float
    """β* · RHS."""
    covered: bool
    scaled: dict[str, float]


@dataclass(frozen=True)
class HeldOut:
    """The checkpoints outside the window, judged with the window's scales and β."""

    count: int
    positive_gaps: int
    """How many are worse than the window's best. Any bound covers the rest."""
    coverage_50: float
    coverage_90: float
    coverage_star: float
    mean_bound: float


@dataclass(frozen=True)
class ForwardChained:
    """Each checkpoint judged by a fresh calibration on all earlier ones. Not in the paper."""

    count: int
    positive_gaps: int
    infinite_bounds: int
    coverage: float
    constant_coverage: float
    median_bound: float


@dataclass(frozen=True)
class ConstantBaseline:
    """The same procedure with RHS = 1, which measures nothing. Its bound is its β."""

    beta_fit: float
    beta_50: float
    beta_90: float
    beta_star: float
    conformal_90: float
    held_out_coverage: float | None


@dataclass(frozen=True)
class Width:
    """The bound β* · RHS over the window, where the gap runs from 0 to 1."""

    mean: float
    share_vacuous: float
    """The share of checkpoints whose bound is 1 or more, and so no better than the constant."""


@dataclass(frozen=True)
class Conformal:
    """What this many checkpoints could support, if they were exchangeable with a new one."""

    level: float
    beta_80: float
    beta_90: float
    beta_95: float


@dataclass(frozen=True)
class Ablation:
    """The bound without one channel."""

    coverage: float
    """At the full bound's β*, as printed. It cannot rise, even if the channel is noise."""
    beta_star: float
    """Calibrated again without the channel."""
    mean_bound: float
    """At that β*. A channel that helps leaves a wider bound when it goes."""


@dataclass(frozen=True)
class Permutation:
    """β* against every other way to pair the gaps with the right-hand sides."""

    p: float
    p_step_only: float
    """The same test with the time left in the window as RHS: what a trend alone achieves."""
    null: list[tuple[float, float]]
    """Values b, each with the share of pairings whose β* is at most b."""


@dataclass(frozen=True)
class RankCorrelation:
    """A rank correlation with its block-bootstrap 95% interval."""

    value: float | None
    interval: tuple[float, float] | None
    count: int
    reason: str | None
    """Why the value or the interval is missing."""


@dataclass(frozen=True)
class Refit:
    """The whole calibration done again on a part of the window."""

    window: tuple[int, int]
    count: int
    disjoint: bool
    """One of the window's halves, as opposed to the paper's overlapping windows."""
    beta_90: float | None
    beta_star: float | None
    reason: str | None


@dataclass(frozen=True)
class Calibration:
    """The bound gap ≤ β · RHS on one run, with its baselines and controls."""

    channels: tuple[str, ...]
    window: tuple[int, int]
    """The first and the last step that were calibrated on."""
    count: int
    return_range: tuple[float, float]
    percentiles: dict[str, tuple[float, float] | None]
    beta_fit: float | None
    beta_50: float
    beta_90: float
    beta_star: float
    r2_centered: float | None
    r2_uncentered: float | None
    held_out_coverage: float | None
    held_out: HeldOut | None
    forward_chained: ForwardChained | None
    constant_baseline: ConstantBaseline
    width: Width
    conformal: Conformal
    leave_one_out: dict[str, Ablation]
    permutation: Permutation
    spearman: RankCorrelation
    """Between the RHS and the gap, over the window."""
    kendall: RankCorrelation
    window_stability: list[Refit]
    points: list[Point]
    notes: list[str]
    unmeasured: dict[str, str]
    """For each field that is None, the reason."""


Correlations = dict[Literal["levels", "changes"], RankCorrelation]


@dataclass(frozen=True, kw_only=True)
class Calibrations:
    """A run's bound on the printed and on the corrected channels, and what tracks its return."""

    calibration: Calibration | None = None
    calibration_corrected: Calibration | None = None
    uncalibrated: dict[str, str]
    """For each of the two that is None, the reason."""
    correlations: dict[str, Correlations]
    """Of each measure with the return, and of the step."""
