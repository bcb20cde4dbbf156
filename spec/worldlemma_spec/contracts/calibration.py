"""Calibrating β

The four factors of the auditing paper's Table 2, from a window of checkpoints. Gaps lie in [0, 1]
and right-hand sides are positive. The function returns a mapping, or an object with attributes.
It may be wrong by a part in a million, which leaves room for the paper's ε.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from worldlemma_spec.audit.calibration import GAPS, RHS, beta_fit, beta_quantile, beta_star
from worldlemma_spec.contract import Contract, within
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.runs import Window, calibration_windows
from worldlemma_spec.subject import Subject

contract = Contract(
    "calibration",
    "calibrate(gaps (N,), rhs (N,)) -> beta_star, beta_50, beta_90 and beta_fit",
    alike=within(1e-12, 1e-6),
)

# Four and ten checkpoints make ⌈qN⌉ a whole number, where ranks are easily off by one.
_PINNED = [{"window": Window(GAPS, RHS)}, {"window": Window(np.linspace(0, 1, 10), np.ones(10))}]


@contract.clause(window=calibration_windows(), pinned=_PINNED)
def covers_all(calibrate: Subject, window: Window) -> Outcome:
    """beta_star is the least β that covers every checkpoint."""
    return beta_star(*window, calibrate(*window).field("beta_star").scalar()).about("beta_star")


@contract.clause(window=calibration_windows(), pinned=_PINNED)
def covers_a_share(calibrate: Subject, window: Window) -> Iterator[Outcome]:
    """beta_50 and beta_90 are the least that cover 50% and 90%."""
    answer = calibrate(*window)
    yield beta_quantile(*window, 0.5, answer.field("beta_50").scalar()).about("beta_50")
    yield beta_quantile(*window, 0.9, answer.field("beta_90").scalar()).about("beta_90")


@contract.clause(window=calibration_windows(), pinned=_PINNED)
def fits_through_the_origin(calibrate: Subject, window: Window) -> Outcome:
    """beta_fit is the least-squares slope with no intercept."""
    return beta_fit(*window, calibrate(*window).field("beta_fit").scalar()).about("beta_fit")


def _betas(gaps: Array, rhs: Array, method: Any = "inverted_cdf") -> dict[str, Any]:
    """Right, with the default `method` of taking quantiles."""
    median, most, largest = np.quantile(gaps / rhs, [0.5, 0.9, 1], method=method)
    fit = gaps @ rhs / (rhs @ rhs)
    return {"beta_star": largest, "beta_50": median, "beta_90": most, "beta_fit": fit}


@contract.mistake("interpolates the percentiles")
def _interpolated(gaps: Array, rhs: Array) -> dict[str, Any]:
    """That is NumPy's default. Take the ⌈qN⌉-th smallest score: method="inverted_cdf"."""
    return _betas(gaps, rhs, "linear")


@contract.mistake("takes a neighbouring rank")
def _off_by_one(gaps: Array, rhs: Array) -> Iterator[dict[str, Any]]:
    """Counting from 1, the rank is ⌈qN⌉."""
    for method in ("higher", "lower"):
        yield _betas(gaps, rhs, method)


@contract.mistake("divides the largest gap by the largest right-hand side")
def _ratio_of_maxima(gaps: Array, rhs: Array) -> dict[str, Any]:
    """They may belong to different checkpoints. Take the largest ratio."""
    return _betas(gaps, rhs) | {"beta_star": gaps.max() / rhs.max()}


@contract.mistake("divides the mean gap by the mean right-hand side")
def _ratio_of_means(gaps: Array, rhs: Array) -> dict[str, Any]:
    """Least squares through the origin gives Σ gap · RHS / Σ RHS²."""
    return _betas(gaps, rhs) | {"beta_fit": gaps.mean() / rhs.mean()}
