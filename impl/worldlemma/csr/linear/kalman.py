"""The filter's linear path: a fitted Kalman filter."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from worldlemma.csr.arrays import Values, cast, library
from worldlemma.csr.checks import Array
from worldlemma.csr.linear.statespace import HORIZON, MAX_STATES, StateSpace, covariances


class KalmanPath(nn.Module):
    """The filter's matrices, with one gain for each of an episode's first steps.

    They are padded with zeros to `capacity` states and to all channels, so that the size of the
    recurrent state is known before the model is fitted. Units are the standardised ones.
    """

    def __init__(self, obs_dim: int, input_dim: int, *, variances: bool) -> None:
        super().__init__()
        self.capacity = states = min(MAX_STATES, 8 + 4 * obs_dim)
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


class KalmanStep:
    """One step of a `KalmanPath` with these weights, from the last filtered `mean` (B, S).

    `ages` (B,) counts the episode's earlier steps, up to HORIZON - 1.
    """

    def __init__(self, path: SimpleNamespace, mean: Values, inputs: Values, ages: Values) -> None:
        moved = mean @ path.transition.T + inputs @ path.control.T + path.drift
        self._path, self._ages = path, ages
        self._mean = library(mean).where(ages[:, None] == 0, path.initial, moved)
        self.prediction = self._mean @ path.readout.T + path.offset
        self.shrinkage = path.shrinkage[ages]
        """σ² S⁻¹, of shape (B, D, D), where S is the covariance of the prediction's error."""

    def update(self, readings: Values, present: Values) -> tuple[Values, Values]:
        """The change -σ² S⁻¹ (o - ô) to each reading (B, D), and the filtered mean.

        A missing reading's error is taken to be what the others' imply. That makes this step
        exact, and its "change" is then the estimate itself.
        """
        xp = library(readings)
        errors = ((readings - self.prediction) * present)[..., None]
        if not present.all():
            unknown = ~present & (self.shrinkage.diagonal(0, 1, 2) > 0)
            identity = xp.diag(xp.ones_like(readings[0]))
            errors = xp.linalg.solve(xp.where(unknown[..., None], self.shrinkage, identity), errors)
            errors = cast(errors, readings)
        change = xp.where(
            present, -(self.shrinkage @ errors)[..., 0], self.prediction + errors[..., 0]
        )
        return change, self._mean + (self._path.gains[self._ages] @ errors)[..., 0]
