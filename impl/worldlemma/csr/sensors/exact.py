"""Telling, from its values alone, that a channel carries no noise."""

from __future__ import annotations

import math

import numpy as np

from worldlemma.csr.checks import Array

_FEW_VALUES = 8
_ORDER = 6
_QUARTILE = 0.6745  # of a standard normal


def is_label(values: Array) -> bool:
    """Whether the channel takes only a few values, as a flag, a label or a constant does."""
    return len(np.unique(values)) <= min(_FEW_VALUES, max(1, len(values) // 2))


def is_held(steps: Array) -> bool:
    """Whether a channel with these changes from step to step stands still as noise cannot.

    A noisy sensor that counts in whole numbers repeats itself too, but it moves by one count
    about as often.
    """
    if not len(steps) or (still := np.mean(steps == 0)) < 0.3:
        return False
    sizes = np.abs(steps[steps != 0])
    return bool(still > 0.8 or still > 2 * np.sum(sizes < 1.5 * sizes.min()) / len(steps))


def is_counter(steps: Array) -> bool:
    """Whether a channel with these changes runs one way, but for restarts: a clock or a counter."""
    moves = steps[steps != 0]
    if len(moves) < 2:
        return False
    usual = np.isclose(moves, np.median(moves), rtol=1e-6, atol=0).mean()
    one_way = max(np.mean(moves > 0), np.mean(moves < 0))
    return bool(usual == 1 or (len(moves) >= 10 and (usual > 0.75 or one_way > 0.9)))


def roughness(values: Array) -> float:
    """A bound from above on the white noise in a sequence, which spikes and jumps hardly move.

    Differences of order k remove smooth motion and multiply the noise's variance by C(2k, k).
    """
    bounds = [
        np.median(np.abs(np.diff(values, order))) / math.sqrt(math.comb(2 * order, order))
        for order in (2, _ORDER)
        if len(values) > order
    ]
    return float(min((bound for bound in bounds if bound), default=0.0)) / _QUARTILE


def is_only_rounded(values: Array, noise_std: float, spread: float) -> bool:
    """Whether such noise is no more than rounding, or nothing beside whole numbers' `spread`."""
    spacing = np.diff(np.unique(values))
    whole = np.array_equal(values, np.round(values))
    rounding = len(spacing) > 0 and noise_std < 0.35 * spacing.min()  # its own is 1/√12
    return bool(rounding or (whole and noise_std < 0.1 * spread))
