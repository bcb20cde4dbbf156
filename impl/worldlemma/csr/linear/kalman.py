"""The filter's linear path: a fitted Kalman filter, as a differentiable module."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from worldlemma.csr.checks import Array
from worldlemma.csr.linear.statespace import HORIZON, MAX_STATES, StateSpace, covariances


class KalmanPath(nn.Module):
    """Predicts each observation linearly, and takes the Tweedie step of that Gaussian prior.

    Its matrices are padded with zeros to `capacity` states, so that the size of the recurrent
    state is known before the model is fitted. Units are the standardised ones.
    """

    transition: Tensor
    control: Tensor
    drift: Tensor
    readout: Tensor
    offset: Tensor
    initial: Tensor
    gains: Tensor
    shrinkage: Tensor

    def __init__(self, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.capacity = states = min(MAX_STATES, 8 + 4 * obs_dim)
        shapes = {
            "transition": (states, states),
            "control": (states, action_dim),
            "drift": (states,),
            "readout": (obs_dim, states),
            "offset": (obs_dim,),
            "initial": (states,),
            "gains": (HORIZON, states, obs_dim),
            "shrinkage": (HORIZON, obs_dim, obs_dim),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float32))

    def adopt(self, model: StateSpace, noise_std: Array) -> None:
        """Become the filter of `model`, for a sensor whose noise is `noise_std` (D,)."""
        order, spreads = len(model.dynamics), covariances(model, HORIZON)
        values = {
            "transition": model.dynamics[:, :order],
            "control": model.dynamics[:, order:-1],
            "drift": model.dynamics[:, -1],
            "readout": model.readout[:, :order],
            "offset": model.readout[:, order],
            "initial": model.initial_mean,
            "gains": spreads.gains,
            "shrinkage": noise_std[:, None] ** 2 * spreads.precisions,
        }
        for name, value in values.items():
            corner = tuple(slice(size) for size in value.shape)
            self.get_buffer(name).zero_()[corner] = torch.from_numpy(np.array(value))

    def predict(self, mean: Tensor, actions: Tensor) -> Tensor:
        """The observation (B, D) expected after taking `actions` at the filtered `mean`."""
        following = mean @ self.transition.T + functional.linear(actions, self.control, self.drift)
        return functional.linear(following, self.readout, self.offset)

    def forward(
        self, mean: Tensor, observations: Tensor, previous_actions: Tensor, ages: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The change -σ² S⁻¹ (o - ô) to each observation (B, T, D), and the last filtered mean.

        `ages` (B, T) counts the episode's earlier steps, up to HORIZON - 1.
        """
        drives = functional.linear(previous_actions, self.control, self.drift)
        changes = []
        for t, age in enumerate(ages.unbind(1)):
            mean = torch.addmm(drives[:, t], mean, self.transition.T)
            if t == 0:
                mean = torch.where(age[:, None] == 0, self.initial, mean)
            error = observations[:, t] - functional.linear(mean, self.readout, self.offset)
            mean = mean + (self.gains[age] * error[:, None]).sum(-1)
            changes.append((self.shrinkage[age] * error[:, None]).sum(-1))
        return -torch.stack(changes, 1), mean
