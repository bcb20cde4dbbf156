"""Estimating the sensor noise of sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode, as_episodes, parts
from worldlemma.csr.linear.statespace import fit_state_space
from worldlemma.csr.units import centre_and_scale

_MIN_TRANSITIONS = 50
_CHANNELS_AT_ONCE = 24
_SMALLEST_SHARE = 1e-4


def standardised(episodes: Sequence[Episode]) -> tuple[list[Episode], Array]:
    """The episodes at zero mean and unit variance, and the observations' scale (D,)."""
    centre, scale = centre_and_scale(np.concatenate([each.observations for each in episodes]))
    middle, reach = centre_and_scale(np.concatenate([each.actions for each in episodes]))
    return [
        Episode((observations - centre) / scale, (actions - middle) / reach, rewards)
        for observations, actions, rewards in zip(*parts(episodes), strict=True)
    ], scale


def estimate_noise(observations: Any, actions: Any = None) -> Array:
    """The standard deviation (D,) of the sensor noise on each channel of some sequences.

    This is the white part of a linear state-space model fitted by maximum likelihood. Whatever in
    the clean signal is itself independent from step to step cannot be told from noise, so a
    signal that jumps at every step gives too high an estimate.

    Args:
        observations: (N, T, D), or a list of (T, D) episodes of any lengths.
        actions: Likewise, if the system is driven; action t follows observation t.
    """
    episodes, scale = standardised(as_episodes(observations, actions, None))
    transitions = sum(len(episode.observations) - 1 for episode in episodes)
    if transitions < _MIN_TRANSITIONS:
        raise InputError(
            f"The noise cannot be estimated from {transitions} transitions. "
            f"Give at least {_MIN_TRANSITIONS}, or give the noise's standard deviation."
        )
    shares = []
    for group in np.array_split(np.arange(len(scale)), -(-len(scale) // _CHANNELS_AT_ONCE)):
        part = [each._replace(observations=each.observations[:, group]) for each in episodes]
        shares.append(np.diag(fit_state_space(part, None).sensor_root))
    return np.asarray(np.maximum(np.concatenate(shares), _SMALLEST_SHARE) * scale)
