"""Calibrating the auditing paper's bound, gap ≤ β · RHS, with the baselines needed to judge it.

The bound describes the checkpoints that it was fitted on. It promises nothing about others:
checkpoints are not exchangeable, and the channels are scaled on the same window.
"""

from worldlemma.audit.calibration.checkpoints import calibrate_checkpoints, parse_window
from worldlemma.audit.calibration.controls import leave_one_out, permutation_p
from worldlemma.audit.calibration.formulas import (
    beta_fit,
    beta_quantile,
    beta_star,
    bound,
    conformal_beta,
    conformal_level,
    coverage,
    coverage_scores,
    percentile_range,
    performance_gap,
    r_squared,
    robust_scale,
)
from worldlemma.audit.calibration.procedure import CalibrationError, calibrate
from worldlemma.audit.calibration.ranks import rank_correlation
from worldlemma.audit.calibration.results import Calibration, Calibrations

__all__ = [
    "Calibration",
    "CalibrationError",
    "Calibrations",
    "beta_fit",
    "beta_quantile",
    "beta_star",
    "bound",
    "calibrate",
    "calibrate_checkpoints",
    "conformal_beta",
    "conformal_level",
    "coverage",
    "coverage_scores",
    "leave_one_out",
    "parse_window",
    "percentile_range",
    "performance_gap",
    "permutation_p",
    "r_squared",
    "rank_correlation",
    "robust_scale",
]
