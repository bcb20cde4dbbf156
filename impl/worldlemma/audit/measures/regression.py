"""Simple predictors, fitted on some clips and scored on the others."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

_FOLDS = 4
_RIDGE = 1e-3
_WIDEST_IMAGE = 32


def flattened(inputs: Tensor) -> Tensor:
    """Inputs (B, ...) as rows. Large images are first averaged down."""
    if inputs.ndim == 4 and max(inputs.shape[2:]) > _WIDEST_IMAGE:
        size = [min(side, _WIDEST_IMAGE) for side in inputs.shape[2:]]
        inputs = functional.adaptive_avg_pool2d(inputs, (size[0], size[1]))
    return inputs.flatten(1)


def leading_components(rows: Tensor, count: int) -> Tensor:
    """The centred rows (B, D) on their `count` leading principal directions, in float64.

    The directions come from two rounds of subspace iteration with a fixed start.
    """
    x = rows.float() - rows[0].float()  # makes a constant column exactly zero
    x -= x.mean(0)
    if x.shape[1] > count:
        start = torch.randn(x.shape[1], count, generator=torch.Generator().manual_seed(0))
        basis = start.to(x)
        for _ in range(2):
            basis = torch.linalg.qr(x.T @ (x @ basis / x.abs().max().clamp(min=1e-30))).Q
        x = x @ basis
    return x.cpu().double()


def standardised(x: Tensor) -> Tensor:
    """Centred columns of unit variance. Those with next to none are dropped."""
    x = x - x.mean(0)
    spread = x.square().mean(0).sqrt()
    kept = spread > 1e-6 * spread.max() if x.shape[1] else spread > 0
    return x[:, kept] / spread[kept]


def held_out_residuals(x: Tensor, y: Tensor, clip: Tensor) -> Tensor:
    """y (B, K) less its ridge regression on x (B, D), fitted without the row's `clip` (B,)."""
    x = functional.pad(standardised(x), (0, 1), value=1.0)
    ridge = _RIDGE * len(x) * torch.eye(x.shape[1], dtype=x.dtype)
    ridge[-1, -1] = 1e-9
    gram, moments, residuals = x.T @ x + ridge, x.T @ y, y.clone()
    for fold in range(_FOLDS):
        own = clip % _FOLDS == fold
        weights = torch.linalg.solve(gram - x[own].T @ x[own], moments - x[own].T @ y[own])
        residuals[own] -= x[own] @ weights
    return residuals


def neighbour_means(x: Tensor, y: Tensor, clip: Tensor, count: int) -> Tensor:
    """For each row of x (B, D), the mean of y (B, K) over the nearest rows of other clips."""
    distances = torch.cdist(x.float(), x.float()).masked_fill_(clip[:, None] == clip, torch.inf)
    return y[distances.topk(count, largest=False).indices].mean(1)
