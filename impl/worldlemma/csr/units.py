"""Bringing data of any offset and scale to zero mean and unit variance."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.csr.checks import Array


def centre_and_scale(rows: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, in float64. A constant column has scale 1."""
    if not len(rows):
        return np.zeros(rows.shape[1:]), np.ones(rows.shape[1:])
    centre, scale = rows.mean(0, dtype=np.float64), rows.std(0, dtype=np.float64)
    return centre, np.where(scale > 1e-13 * np.abs(centre), scale, 1.0)


class Units(nn.Module):
    """Standardises float64 values to the network's float32."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(dim, dtype=torch.float64))

    def calibrate(self, rows: Array) -> None:
        for buffer, value in zip((self.centre, self.scale), centre_and_scale(rows), strict=True):
            buffer.copy_(torch.from_numpy(value))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.centre) / self.scale).float()

    def restore(self, standardised: Tensor) -> Tensor:
        """The inverse of calling this."""
        return self.centre + standardised * self.scale
