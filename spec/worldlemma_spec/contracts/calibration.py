"""The contract for calibrating β on a window of checkpoints (the auditing paper's Table 2).

Gaps lie in [0, 1] and right-hand sides are positive. The function returns a mapping, or an object
with attributes. It may be wrong by a part in a million, which leaves room for the paper's ε.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from worldlemma_spec.audit.calibration import GAPS, RHS, beta_fit, beta_quantile, beta_star
from worldlemma_spec.contract import Contract
from worldlemma_spec.outcome import Outcome
from worldlemma_spec.strategies.runs import Window, calibration_windows
from worldlemma_spec.subject import Subject

contract = Contract(
    "calibration", "calibrate(gaps (N,), rhs (N,)) -> beta_star, beta_50, beta_90 and beta_fit"
)

# Four and ten checkpoints make ⌈qN⌉ a whole number, where ranks are easily off by one.
_PINNED = [{"window": Window(GAPS, RHS)}, {"window": Window(np.linspace(0, 1, 10), np.ones(10))}]


@contract.clause(window=calibration_windows(), pinned=_PINNED)
def covers_all(calibrate: Subject, window: Window) -> Outcome:
    """beta_star is the least β that covers every checkpoint."""
    return beta_star(*window, calibrate(*window).field("beta_star").scalar())


@contract.clause(window=calibration_windows(), pinned=_PINNED)
def covers_a_share(calibrate: Subject, window: Window) -> Iterator[Outcome]:
    """beta_50 and beta_90 are the least that cover 50% and 90%."""
    answer = calibrate(*window)
    yield beta_quantile(*window, 0.5, answer.field("beta_50").scalar())
    yield beta_quantile(*window, 0.9, answer.field("beta_90").scalar())


@contract.clause(window=calibration_windows(), pinned=_PINNED)
def fits_through_the_origin(calibrate: Subject, window: Window) -> Outcome:
    """beta_fit is the least-squares slope with no intercept."""
    return beta_fit(*window, calibrate(*window).field("beta_fit").scalar())
