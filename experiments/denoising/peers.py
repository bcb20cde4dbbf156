"""What a robotics user would try instead. Like the filter, both use no later reading."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[Any]
Peer = Callable[[Array], Array]
"""From the readings (T, D) of one episode, with NaN where missing, to estimates."""

_EM_ITERATIONS = 8
_HAMPEL = [(1, 0.0), *product((3, 5, 7, 11), (3.0, 6.0))]  # windows, and limits in deviations
_AVERAGES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


def kalman_by_em(readings: Array, *, dynamics: bool) -> Peer:
    """pykalman, fitted to one episode. It starts with a level and a slope for each channel.

    EM learns the two covariances, and with `dynamics` the transition matrix too.
    """
    from pykalman import KalmanFilter

    centre, scale, dim = np.nanmean(readings, 0), np.nanstd(readings, 0), readings.shape[1]
    scaled = (readings - centre) / scale
    noise = (np.nanmedian(np.abs(np.diff(scaled, 2, axis=0)), 0) / 1.65) ** 2
    model = KalmanFilter(
        transition_matrices=np.kron([[1, 1], [0, 0.95]], np.eye(dim)),
        observation_matrices=np.eye(dim, 2 * dim),
        transition_covariance=np.diag(np.concatenate([0.05 * noise, 0.02 * noise])),
        observation_covariance=np.diag(noise),
        initial_state_covariance=np.diag(np.concatenate([np.full(dim, 4), noise])),
        em_vars=["transition_covariance", "observation_covariance"]
        + ["transition_matrices"] * dynamics,
    ).em(np.ma.masked_invalid(scaled), n_iter=_EM_ITERATIONS)

    def run(episode: Array) -> Array:
        means = model.filter(np.ma.masked_invalid((episode - centre) / scale))[0]
        return np.asarray(centre + means[:, :dim] * scale)

    return run


def hampel_and_average(readings: Sequence[Array], clean: Sequence[Array]) -> Peer:
    """A Hampel filter and a moving average, tuned for each channel on the *clean* values."""
    candidates = [(*hampel, average) for hampel in _HAMPEL for average in _AVERAGES]
    errors = np.zeros((len(_HAMPEL), len(_AVERAGES), readings[0].shape[1]))
    for episode, truth in zip(readings, clean, strict=True):
        for row, hampel in zip(errors, _HAMPEL, strict=True):
            kept = _hampel(episode, *hampel)
            row += [np.square(_average(kept, window) - truth).sum(0) for window in _AVERAGES]
    chosen = [candidates[index] for index in errors.reshape(len(candidates), -1).argmin(0)]

    def run(episode: Array) -> Array:
        return np.hstack(
            [
                _average(_hampel(episode[:, [channel]], window, limit), average)
                for channel, (window, limit, average) in enumerate(chosen)
            ]
        )

    return run


def _recent(values: Array, window: int) -> Array:
    padded = np.pad(values, ((window - 1, 0), (0, 0)), constant_values=np.nan)
    return sliding_window_view(padded, window, axis=0)


def _hampel(values: Array, window: int, limit: float) -> Array:
    """Readings over `limit` deviations from the recent median become that median."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of empty windows
        recent = _recent(values, window)
        median = np.nanmedian(recent, -1)
        deviation = 1.4826 * np.nanmedian(np.abs(recent - median[..., None]), -1)
    return np.where(np.abs(values - median) > limit * deviation, median, values)


def _average(values: Array, window: int) -> Array:
    """The mean of the recent readings. Without any, the last such mean, or at first 0."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        means = np.nanmean(_recent(values, window), -1)
    latest = np.maximum.accumulate(np.arange(len(means))[:, None] * ~np.isnan(means))
    return np.asarray(np.nan_to_num(np.take_along_axis(means, latest, 0)))
