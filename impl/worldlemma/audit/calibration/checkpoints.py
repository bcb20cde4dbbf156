"""Calibrating a run's checkpoints on both sets of channels."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from worldlemma._core.errors import InputError
from worldlemma._core.wording import LARGEST_STEP, parse_step
from worldlemma.audit.calibration.formulas import Array
from worldlemma.audit.calibration.procedure import CalibrationError, calibrate
from worldlemma.audit.calibration.ranks import rank_correlation
from worldlemma.audit.calibration.results import Calibrations, Correlations
from worldlemma.audit.measures.paper import CORRECTED_CHANNELS, PRINTED_CHANNELS

_CHANNELS = {"calibration": PRINTED_CHANNELS, "calibration_corrected": CORRECTED_CHANNELS}


def parse_window(text: str) -> tuple[int, int]:
    """The steps in FIRST:LAST. An end that is left out is open.

    >>> parse_window("50k:500k")
    (50000, 500000)
    """
    ends = [end.strip() for end in text.split(":")]
    if len(ends) != 2 or not any(ends):
        raise InputError(f"{text!r} is not a window. Write FIRST:LAST, such as 50k:500k.")
    try:
        first = parse_step(ends[0]) if ends[0] else 0
        last = parse_step(ends[1]) if ends[1] else LARGEST_STEP
    except InputError as error:
        raise InputError(f"In the window {text!r}, {error}") from None
    if first > last:
        raise InputError(f"The window {text!r} ends before it starts. Put the earlier step first.")
    return first, last


def calibrate_checkpoints(
    steps: ArrayLike,
    returns: ArrayLike,
    measures: Mapping[str, ArrayLike],
    *,
    window: tuple[int, int] | None = None,
    seed: int = 0,
) -> Calibrations:
    """Calibrate on the printed and on the corrected channels, and correlate every measure.

    Each column has an entry for each checkpoint, NaN or None where there is no value.
    """
    order = np.argsort(steps)
    steps, returns = (np.array(column, np.float64)[order] for column in (steps, returns))
    columns = {name: np.array(column, np.float64)[order] for name, column in measures.items()}
    found, reasons = {}, {}
    for key, names in _CHANNELS.items():
        channels = {name: columns.get(name, np.full(len(order), np.nan)) for name in names}
        try:
            found[key] = calibrate(steps, returns, channels, window=window, seed=seed)
        except CalibrationError as error:
            reasons[key] = str(error)
    correlations = {
        name: _correlations(values, returns, seed, changes=name != "step")
        for name, values in (columns | {"step": steps}).items()
        if not np.isnan(values).all()
    }
    return Calibrations(**found, uncalibrated=reasons, correlations=correlations)


def _correlations(values: Array, returns: Array, seed: int, *, changes: bool) -> Correlations:
    """Spearman's ρ with the return: of the levels, as printed, and of the successive changes.

    Any two series that drift have correlated levels. Their changes lose the shared trend.
    """
    result: Correlations = {"levels": rank_correlation(values, returns, seed=seed)}
    if changes:
        known = ~(np.isnan(values) | np.isnan(returns))
        with np.errstate(invalid="ignore"):  # ∞ − ∞ is a change that is not known
            differences = np.diff(values[known]), np.diff(returns[known])
        result["changes"] = rank_correlation(*differences, seed=seed)
    return result
