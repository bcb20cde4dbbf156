"""The calibration part of audit.json, from its checkpoint rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.storage import strict_json
from worldlemma._core.wording import LARGEST_STEP, parse_step
from worldlemma.audit.calibration.formulas import Array
from worldlemma.audit.calibration.procedure import CalibrationError, calibrate
from worldlemma.audit.calibration.ranks import rank_correlation
from worldlemma.audit.measures.catalogue import CORRECTED_CHANNELS, METRICS, PRINTED_CHANNELS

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
    checkpoints: Sequence[Mapping[str, Any]],
    *,
    window: tuple[int, int] | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Calibrate on the printed and on the corrected channels, and correlate every metric.

    Gives strict JSON with the keys `calibration`, `calibration_corrected`, `uncalibrated` (the
    reason for each of the two that is null) and `correlations`.
    """
    rows = sorted(checkpoints, key=lambda row: row["step"])
    steps, returns = _column(rows, "step"), _column(rows, "return")
    result: dict[str, Any] = dict.fromkeys(_CHANNELS) | {"uncalibrated": {}}
    for key, names in _CHANNELS.items():
        channels = {name: _column(rows, name) for name in names}
        try:
            result[key] = asdict(calibrate(steps, returns, channels, window=window, seed=seed))
        except CalibrationError as error:
            result["uncalibrated"][key] = str(error)
    series = {name: _column(rows, name) for name in METRICS} | {"step": steps}
    result["correlations"] = {
        name: _correlations(values, returns, seed, changes=name != "step")
        for name, values in series.items()
        if not np.isnan(values).all()
    }
    return dict(strict_json(result))


def _column(rows: Sequence[Mapping[str, Any]], name: str) -> Array:
    return np.array([row.get(name) for row in rows], dtype=np.float64)


def _correlations(values: Array, returns: Array, seed: int, *, changes: bool) -> dict[str, Any]:
    """Spearman's ρ with the return: of the levels, as printed, and of the successive changes.

    Any two series that drift have correlated levels. Their changes lose the shared trend.
    """
    result = {"levels": asdict(rank_correlation(values, returns, seed=seed))}
    if changes:
        known = ~(np.isnan(values) | np.isnan(returns))
        with np.errstate(invalid="ignore"):  # ∞ − ∞ is a change that is not known
            differences = np.diff(values[known]), np.diff(returns[known])
        result["changes"] = asdict(rank_correlation(*differences, seed=seed))
    return result
