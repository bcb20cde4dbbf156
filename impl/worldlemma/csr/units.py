"""Bringing data of any offset and scale to zero mean and unit variance."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.csr.checks import Array


def centre_and_scale(rows: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation, in float64 and skipping NaN.

    A constant column has scale 1.
    """
    present = ~np.isnan(rows)
    counts = np.maximum(present.sum(0), 1)
    centre = rows.sum(0, np.float64, where=present) / counts
    scale = np.sqrt(np.square(rows - centre).sum(0, where=present) / counts)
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
