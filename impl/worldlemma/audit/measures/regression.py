"""Simple predictors, fitted on some clips and scored on the others."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

FOLDS = 4
_RIDGE = 1e-3
_WIDEST_IMAGE = 32


def flattened(inputs: Tensor) -> Tensor:
    """Inputs (B, ...) as rows. Large images are first averaged down."""
    if inputs.ndim == 4 and max(inputs.shape[2:]) > _WIDEST_IMAGE:
        size = [min(side, _WIDEST_IMAGE) for side in inputs.shape[2:]]
        inputs = functional.adaptive_avg_pool2d(inputs, (size[0], size[1]))
    return inputs.flatten(1)


def leading_components(rows: Tensor, count: int) -> Tensor:
    """The centred rows (B, D) on their `count` leading principal directions, in float64."""
    x = rows.float() - rows[0].float()  # makes a constant column exactly zero
    x -= x.mean(0)
    if x.shape[1] > count:
        x = x @ leading_directions(x, count)
    return x.cpu().double()


def leading_directions(centred: Tensor, count: int) -> Tensor:
    """(D, count), for rows (B, D): by two rounds of subspace iteration with a fixed start."""
    start = torch.randn(centred.shape[1], count, generator=torch.Generator().manual_seed(0))
    basis, scale = start.to(centred), centred.abs().max().clamp(min=1e-30)
    for _ in range(2):
        basis = torch.linalg.qr(centred.T @ (centred @ basis / scale)).Q
    return basis


def standardised(x: Tensor) -> Tensor:
    """Centred columns of unit variance. Those with next to none are dropped."""
    x = x - x.mean(0)
    spread = x.square().mean(0).sqrt()
    kept = spread > 1e-6 * spread.max() if x.shape[1] else spread > 0
    return x[:, kept] / spread[kept]


def held_out_residuals(x: Tensor, y: Tensor, clip: Tensor) -> Tensor:
    """y (B, K) less its ridge regression on x (B, D), fitted without the row's `clip` (B,)."""
    x = functional.pad(standardised(x), (0, 1), value=1.0)
    residuals = y.clone()
    for fold, weights in enumerate(held_out_weights(x, y, clip)):
        own = clip % FOLDS == fold
        residuals[own] -= x[own] @ weights
    return residuals


def held_out_weights(x: Tensor, y: Tensor, clip: Tensor) -> Tensor:
    """(FOLDS, D, K): ridge regressions of y on x, whose last column is ones and is not shrunk.

    Number f is fitted without the rows whose `clip` leaves the remainder f.
    """
    ridge = _RIDGE * len(x) * torch.eye(x.shape[1], dtype=x.dtype)
    ridge[-1, -1] = 1e-9
    gram, moments = x.T @ x + ridge, x.T @ y
    folds = (clip % FOLDS == fold for fold in range(FOLDS))
    return torch.stack(
        [torch.linalg.solve(gram - x[f].T @ x[f], moments - x[f].T @ y[f]) for f in folds]
    )


def neighbour_means(x: Tensor, y: Tensor, clip: Tensor, count: int) -> Tensor:
    """For each row of x (B, D), the mean of y (B, K) over the nearest rows of other clips."""
    distances = torch.cdist(x.float(), x.float()).masked_fill_(clip[:, None] == clip, torch.inf)
    return y[distances.topk(count, largest=False).indices].mean(1)
