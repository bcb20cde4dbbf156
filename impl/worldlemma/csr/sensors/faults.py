"""Finding the readings that say nothing of the signal: markers and spikes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import median_filter

from worldlemma.csr.arrays import Values
from worldlemma.csr.checks import Array
from worldlemma.csr.sensors.exact import is_label

MAX_MARKERS = 3
BEYOND = 1e30
"""Infinity, and fill values such as netCDF's 9.97e36, are missing without being learned."""

_WINDOW, _NEIGHBOURS = 7, 21
_NOISES, _MOVES = 5.0, 4.0
_BEYOND_DOUBT = 9.0  # times the roughness; a random walk's largest excursions reach 7


def usable(readings: Values, markers: Values | None = None) -> Values:
    """Which readings (·, D) are numbers, other than their channel's `markers` (D, K)."""
    present = abs(readings) < BEYOND
    if markers is None:
        return present
    # Within float32's rounding, since the same log may come in either precision.
    return present & ~(abs(readings[..., None] - markers) <= 2e-7 * abs(markers)).any(-1)


def marker_table(markers: Sequence[Sequence[float]]) -> Array:
    """Each channel's markers as a row of (D, K), padded with a value that is missing anyway."""
    return np.array([[*each, *[2 * BEYOND] * (MAX_MARKERS - len(each))] for each in markers])


def find_markers(values: Array, *, in_order: bool = True) -> list[float]:
    """Values such as -999: repeated exactly, and far outside the rest of a varied channel.

    A motor at rest also repeats a value far from its running speed. So one that comes in long
    runs, or among samples that are not `in_order`, must be much further out, and cannot be zero.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if is_label(values):
        return []
    low, high = np.quantile(distinct, [0.1, 0.9])
    distances = np.maximum(low - distinct, distinct - high) / (high - low)
    suspect = (counts > 1) & (distances > 2)
    markers = []
    for index in sorted(np.flatnonzero(suspect), key=lambda index: -counts[index]):
        at = values == distinct[index]
        brief = in_order and at.sum() <= 3 * np.count_nonzero(np.diff(at, prepend=False) & at)
        alone = np.sum(np.abs(distinct - distinct[index]) < (high - low) / 2) == 1
        if alone and (brief or (distances[index] > 10 and distinct[index] != 0)):
            markers.append(float(distinct[index]))
    return markers[:MAX_MARKERS]


def excursions(values: Array, roughness: float) -> tuple[Array, Array]:
    """How far each spike in a sequence stands out, 0 for other readings; and where it jumps.

    A spike leaves its neighbours' median by much more than the noise and the local motion. A
    jump is as large, and stays.
    """
    heights, jumps = _stand_out(values, roughness)
    if heights.any():  # spikes that come close together hide one another
        rest = heights == 0
        heights[rest], jumps[rest] = _stand_out(values[rest], roughness)
        jumps &= heights == 0
    return heights, jumps


def _stand_out(values: Array, roughness: float) -> tuple[Array, Array]:
    if len(values) < _WINDOW:
        return np.zeros(len(values)), np.zeros(len(values), bool)
    steps = np.diff(values, prepend=2 * values[0] - values[1])
    steps[0] = np.median(steps[1:_WINDOW])
    slopes = median_filter(steps, _WINDOW, mode="mirror")
    level = values - np.cumsum(slopes)  # on a steep slope, a spike hides among its neighbours
    middle = median_filter(level, _WINDOW, mode="mirror")
    moves = median_filter(np.abs(steps - slopes), _NEIGHBOURS, mode="mirror")
    limit, heights = np.maximum(_NOISES * roughness, _MOVES * moves), level - middle
    jumps = np.abs(np.diff(middle, prepend=middle[0])) > limit
    return heights * (np.abs(heights) > limit), jumps


def are_spikes(values: Array, heights: Array, roughness: float, causes: Array) -> bool:
    """Whether a channel's `excursions` are faults, and not brief events of the signal.

    Events return to one level, as a noisy flag does, or follow from `causes` (N, C), such as
    the actions. One or two prove nothing, unless they dwarf the whole signal.
    """
    found = heights != 0
    # The crest of a fast wave also leaves the median, but a smooth curve passes through it.
    off_curve = np.abs(np.convolve(np.pad(values, 2, "edge"), [1, -4, 6, -4, 1], "valid")) / 6
    if np.sum(np.minimum(np.abs(heights), off_curve) > _BEYOND_DOUBT * roughness) < 3:
        return bool(found.any() and np.abs(heights[found]).min() > 10 * np.ptp(values[~found]))
    if values[found].std() < 2 * roughness or found.mean() > 0.2:
        return False
    inputs = np.column_stack([causes, np.ones(len(causes))])
    by_chance = 3 * causes.shape[1] / len(causes)
    for target in (np.sign(heights), found.astype(float)):
        residual = target - inputs @ np.linalg.lstsq(inputs, target)[0]
        if 1 - residual.var() / target.var() > 0.2 + by_chance:
            return False
    return True
