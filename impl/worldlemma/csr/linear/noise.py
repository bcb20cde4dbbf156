"""Estimating the sensor noise of sequences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode, pieces
from worldlemma.csr.linear import statespace
from worldlemma.csr.units import centre_and_scale

MIN_TRANSITIONS = 50
_CHANNELS_AT_ONCE = 24
_SHORTEST_STRETCH = 50


def driven(episode: Episode, modelled: Array, inputs: Array) -> Episode:
    """The `modelled` channels alone, with the channels `inputs` as further actions.

    An exact channel needs no model of its own. Its values before and after a step both drive it.
    """
    known, steps = _held(episode.observations[:, inputs]), episode.steps
    following = np.concatenate([known[1:], known[-1:]])
    actions = np.concatenate([episode.actions, known[:steps], following[:steps]], 1)
    return episode._replace(observations=episode.observations[:, modelled], actions=actions)


def _held(values: Array) -> Array:
    """Standardised values (T, D), with each gap filled by the last reading, or else by 0."""
    latest = np.maximum.accumulate(np.arange(len(values))[:, None] * ~np.isnan(values))
    return np.asarray(np.nan_to_num(np.take_along_axis(values, latest, 0)))


def fit_noise(episodes: Sequence[Episode], noisy: Array) -> tuple[Array, Array, Array]:
    """The white part of a linear state-space model of the `noisy` (D,) channels.

    Returns, for each of them: the noise's standard deviation; the share of its variance that
    filtering removes; and the standard deviation of the error in predicting the next reading.
    """
    centre, scale = centre_and_scale(np.concatenate([each.observations for each in episodes]))
    middle, reach = centre_and_scale(np.concatenate([each.actions for each in episodes]))
    scaled = [
        Episode((each.observations - centre) / scale, (each.actions - middle) / reach, each.rewards)
        for each in episodes
    ]
    steps = sum(len(each.observations) for each in episodes)
    # EM's time goes with the length of a stretch, so a short log is cut into short ones.
    length = int(np.clip(steps // 20, _SHORTEST_STRETCH, statespace.HORIZON))
    inputs, found = np.flatnonzero(~noisy)[: statespace.MAX_CHANNELS], []
    for group in np.array_split(np.flatnonzero(noisy), -(-noisy.sum() // _CHANNELS_AT_ONCE)):
        model = statespace.fit_state_space(
            pieces([driven(each, group, inputs) for each in scaled], length), None
        )
        noise = np.diag(model.sensor_root)
        precision = statespace.covariances(model, statespace.HORIZON).precisions[-1]
        error = np.sqrt(np.diag(np.linalg.inv(precision)))
        found.append([noise * scale[group], noise**2 * np.diag(precision), error * scale[group]])
    noise, shares, errors = np.concatenate(found, 1)
    return noise, shares, errors
