"""The survey and the guard for independent samples, where there is no past to go by."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from worldlemma.csr.checks import Array
from worldlemma.csr.sensors import exact, faults
from worldlemma.csr.sensors.survey import Channel

_IMPLAUSIBLE = 22.0
"""A squared change, in noise variances, that 3 readings in a million call for."""
_FEWEST_ROWS = 30
_NUDGE = 0.02


def examine(rows: Array, noise_std: Array) -> list[Channel]:
    """What the values of each channel show. Markers in `rows` (N, D) are replaced by NaN."""
    channels = []
    for column, stated in zip(rows.T, noise_std.tolist(), strict=True):
        found = faults.find_markers(column[~np.isnan(column)], in_order=False) if stated else []
        column[np.isin(column, found)] = np.nan
        values, markers = column[~np.isnan(column)], tuple(found)
        if exact.is_label(values):
            channels.append(Channel("discrete", markers=markers))
        elif not stated or exact.is_only_rounded(values, stated, values.std()):
            channels.append(Channel("noise-free", markers=markers))
        else:
            channels.append(Channel("noisy", stated, markers))
    return channels


def guarded_changes(changes: Callable[[Array], Array], rows: Array, noise_std: Array) -> Array:
    """A denoiser's `changes` to rows (N, D), cut back where the rows are not like those it knows.

    A change is minus the expected noise, so a row that calls for an implausible one is left as it
    is. Across many rows, Stein's lemma gives the excess over the raw error, E[c²] + 2 E[∂c/∂y] in
    units of the noise. Where it is clearly positive, the changes are scaled to minimise it.
    """

    def plausible(points: Array) -> Array:
        found = changes(points) / noise_std
        limit = _IMPLAUSIBLE + 2 * np.log(len(noise_std))
        return np.asarray(found * expit(limit - np.square(found).max(1, keepdims=True)))

    found = plausible(rows)
    if len(rows) >= _FEWEST_ROWS:
        nudge = _NUDGE * np.random.default_rng(0).choice([-1, 1], rows.shape)
        slopes = (plausible(rows + nudge * noise_std) - found) / nudge
        excess = found**2 + 2 * slopes
        harmful = excess.mean(0) > 2 * excess.std(0) / np.sqrt(len(rows))
        best = -slopes.mean(0) / np.maximum(np.mean(found**2, 0), 1e-12)
        found = found * np.where(harmful, np.clip(best, 0, 1), 1)
    return np.asarray(found * noise_std)
