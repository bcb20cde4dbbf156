"""The filter's linear path: a fitted Kalman filter."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from worldlemma.csr.arrays import Values, at_least, cast, library
from worldlemma.csr.checks import Array
from worldlemma.csr.linear.statespace import HORIZON, MAX_STATES, StateSpace, covariances

_NEGLIGIBLE = 1e-6  # an excess variance, over what one reading takes away
_WIDEST = 1e6  # the total excess variance, which an unstable model would otherwise let overflow
_ROUNDING = 2e-6  # keeps a covariance that was stored in float32 positive


class KalmanPath(nn.Module):
    """The filter's matrices, with one gain for each of an episode's first steps.

    They are padded with zeros to `capacity` states and to all channels, so that the size of the
    recurrent state is known before the model is fitted. Units are the standardised ones.
    """

    def __init__(self, obs_dim: int, input_dim: int, *, variances: bool) -> None:
        super().__init__()
        self.capacity = states = min(MAX_STATES, 8 + 4 * obs_dim)
        self.state_size = states * (1 + states)
        """Of the `state` of a `LinearStep`."""
        shapes = {
            "transition": (states, states),
            "control": (states, input_dim),
            "drift": (states,),
            "readout": (obs_dim, states),
            "offset": (obs_dim,),
            "initial": (states,),
            "gains": (HORIZON, states, obs_dim),
            "shrinkage": (HORIZON, obs_dim, obs_dim),
        }
        for name, shape in (
            shapes | ({"variances": (HORIZON, obs_dim)} if variances else {})
        ).items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def adopt(self, model: StateSpace, noise_std: Array, channels: Array, inputs: Array) -> None:
        """Become the filter of `model`, whose observations and actions go in these places."""
        order, spreads = len(model.dynamics), covariances(model, HORIZON)
        states, ages = np.arange(order), np.arange(HORIZON)
        errors = np.linalg.inv(spreads.precisions).diagonal(axis1=1, axis2=2)
        placed = {
            "transition": (model.dynamics[:, :order], states, states),
            "control": (model.dynamics[:, order:-1], states, inputs),
            "drift": (model.dynamics[:, -1], states),
            "readout": (model.readout[:, :order], channels, states),
            "offset": (model.readout[:, order], channels),
            "initial": (model.initial_mean, states),
            "gains": (spreads.gains, ages, states, channels),
            "shrinkage": (noise_std[:, None] ** 2 * spreads.precisions, ages, channels, channels),
            "variances": (np.maximum(errors / noise_std**2 - 1, 0), ages, channels),
        }
        for name, buffer in self.named_buffers():
            value, *places = placed[name]
            padded = np.zeros(buffer.shape, np.float32)
            padded[np.ix_(*places)] = value
            buffer.copy_(torch.from_numpy(padded))


class LinearStep:
    """One step of the Kalman filter of a `KalmanPath`, exact whichever readings are missing.

    The path holds the gain K₀ and the error's covariance S₀ for complete readings. A gap leaves the
    state's covariance above theirs by an excess E, which is carried along until it has died away:

        S = S₀ + C E Cᵀ        K = (K₀ S₀ + E Cᵀ) S⁻¹, over the channels that are present
        E ← (I - K C) E (I - K C)ᵀ + (K - K₀) S₀ (K - K₀)ᵀ

    Args:
        path: The path's weights.
        state: (B, state_size): the last filtered mean and E. Zero before an episode.
        inputs: (B, ·), since the last step.
        ages: (B,): the episode's earlier steps, up to HORIZON - 1.
        noise: (D,): the σ that the path adopted. Any positive number for other channels.
    """

    def __init__(
        self, path: SimpleNamespace, state: Values, inputs: Values, ages: Values, noise: Values
    ) -> None:
        xp, size = library(state), len(path.initial)
        self._path, self._ages, self._noise = path, ages, noise
        moved = state[:, :size] @ path.transition.T + inputs @ path.control.T + path.drift
        self._mean = xp.where(ages[:, None] == 0, path.initial, moved)
        self._stored, self._shrinkage = state[:, size:], path.shrinkage[ages]
        self.prediction = self._mean @ path.readout.T + path.offset
        self._excess = self._moved_excess() if self._stored.any() else None

    @property
    def variance(self) -> Values:
        """(B, D): of the prediction, over the noise's. The path must have `variances`."""
        variance = self._path.variances[self._ages]
        if self._excess is None:
            return variance
        readout = _double(self._path.readout / self._noise[:, None])
        return variance + cast(((readout @ self._excess) * readout).sum(-1), variance)

    def update(self, readings: Values, present: Values) -> tuple[Values, Values, Values]:
        """The change -σ² S⁻¹ (o - ô) to each reading (B, D), σ² diag S⁻¹, and the next state.

        Where a reading is missing, its "change" is the estimate itself, and the second is the share
        that it would have had beside complete readings.
        """
        xp, errors = library(readings), ((readings - self.prediction) * present)[..., None]
        shrinkage = self._shrinkage.diagonal(0, 1, 2)
        modelled = shrinkage > 0
        if self._excess is None and (present | ~modelled).all():
            change = xp.where(present, -(self._shrinkage @ errors)[..., 0], self.prediction)
            mean = self._mean + (self._path.gains[self._ages] @ errors)[..., 0]
            return change, shrinkage, xp.concatenate([mean, self._stored], 1)
        total, precision, gain, excess = self._riccati(modelled, present & modelled)
        errors, variance = _double(errors), _double(self._noise) ** 2
        solved = precision @ errors
        change = xp.where(
            present, -variance * solved[..., 0], self.prediction + (total @ solved)[..., 0]
        )
        shrinkage = xp.where(present, variance * precision.diagonal(0, 1, 2), shrinkage)
        state = [self._mean + (gain @ errors)[..., 0], excess.reshape(len(excess), -1)]
        return (
            cast(change, readings),
            cast(shrinkage, readings),
            cast(xp.concatenate(state, 1), self._stored),
        )

    def _moved_excess(self) -> Values:
        transition = _double(self._path.transition)
        excess = _double(self._stored).reshape(-1, *transition.shape)
        return transition @ (excess * (1 + _ROUNDING * _identity(transition))) @ transition.T

    def _riccati(self, modelled: Values, seen: Values) -> tuple[Values, Values, Values, Values]:
        """S; its inverse over the `seen` (B, D) channels, and zero elsewhere; K; and the new E."""
        readout = _double(self._path.readout)
        usual_gain, variance = _double(self._path.gains[self._ages]), _double(self._noise) ** 2
        usual_total = _inverse(_double(self._shrinkage) / variance[:, None], modelled)
        total, cross = usual_total, usual_gain @ usual_total
        resolved = (cross * usual_gain).sum(-1)
        if self._excess is not None:
            extra = self._excess @ readout.T
            total, cross = total + readout @ extra, cross + extra
        precision = _inverse(total, seen)
        gain = cross @ precision
        excess = (gain - usual_gain) @ usual_total @ (gain - usual_gain).mT
        if self._excess is not None:
            kept = _identity(readout.T) - gain @ readout
            excess = excess + kept @ self._excess @ kept.mT
        sizes = excess.diagonal(0, 1, 2)
        scale = (sizes > _NEGLIGIBLE * resolved).any(-1) / at_least(sizes.sum(-1) / _WIDEST, 1)
        return total, precision, gain, excess * scale[:, None, None]


def _inverse(matrices: Values, chosen: Values) -> Values:
    """Of the `chosen` (B, D) rows and columns of each matrix (B, D, D), with zeros elsewhere."""
    xp, block = library(matrices), chosen[:, :, None] & chosen[:, None]
    return xp.linalg.inv(xp.where(block, matrices, _identity(matrices[0]))) * block


def _identity(like: Values) -> Values:
    return library(like).diag(library(like).ones_like(like[:, 0]))


def _double(values: Values) -> Values:
    return values.double() if isinstance(values, torch.Tensor) else values.astype(np.float64)
