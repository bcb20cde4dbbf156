"""Second moments of a batch of latents, and the determinants built on them.

Everything stays on the latents' device, in float64: the correlation matrix of a convolutional
encoder has eigenvalues far below what float32 resolves.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import blas, lapack
from torch import Tensor

from worldlemma.audit.measures.inputs import Repeats

SMALLEST_PIVOT = 1e-12
"""A squared pivot is the share of a unit's variance that the earlier units leave unexplained."""

_PANEL = 256  # rows or columns converted to float64 at a time
_CACHED_ENTRIES = 2**17
_WIDE, _AMPLE_RIDGE = 1024, 1e-3
_SOME_UNITS = 128
_ALL = slice(None)


@dataclass(frozen=True)
class LogDet:
    """The log determinant of R + diag(ridge)."""

    value: float
    changes: Tensor
    """(blocks,): its change on removing each block of rows from R."""


class Scatter:
    """Latents (B, D), seen as d varying units at mean 0 and length 1.

    The Gram matrix of those standardised columns is the correlation matrix R.

    Attributes:
        samples: B.
        width: D.
        units: d.
        variances: (d,) with ddof=1.
        centre: The length of the mean latent.
    """

    def __init__(self, z: Tensor) -> None:
        varies = z.amin(0) < z.amax(0)
        self.latents = z if varies.all() else z[:, varies]
        self.width = z.shape[1]
        self.samples, self.units = self.latents.shape
        pieces = z.split(max(1, _CACHED_ENTRIES // self.width))
        zeros = z.new_zeros(self.width, dtype=torch.float64)
        means = sum((piece.double().sum(0) for piece in pieces), zeros) / len(z)
        squares = sum((piece.double().sub(means).square_().sum(0) for piece in pieces), zeros)[
            varies
        ]
        self.centre, self._means = float(means.norm()), means[varies]
        self.variances = squares / (self.samples - 1)
        self._scales = squares.rsqrt()

    def standardised(self, rows: slice | Tensor = _ALL, units: slice | Tensor = _ALL) -> Tensor:
        """Part of the standardised (B, d) matrix."""
        part = self.latents[rows][:, units].to(torch.float64, copy=True)
        return part.sub_(self._means[units]).mul_(self._scales[units])

    @cached_property
    def repeats(self) -> Repeats:
        """Which latents are the same. Each enters a Gram matrix once, with a weight."""
        return Repeats.of(self.latents)

    @cached_property
    def persistence(self) -> float:
        """The correlation of a unit with its value in the row before, averaged over some units."""
        if self.units == 0:
            return 0.0
        z = self.standardised(units=slice(None, None, math.ceil(self.units / _SOME_UNITS)))
        return float((z[1:] * z[:-1]).sum(0).mean())

    def log_det(self, ridge: Tensor, blocks: Tensor) -> LogDet | None:
        """For a ridge (d,) and blocks (blocks, length) of rows. None if the matrix is singular."""
        if len(self.repeats.kept) <= self.units:
            return self._dual_log_det(ridge, blocks) if (ridge > 0).all() else None
        gram = self._correlations
        if ridge.any():
            # Such a ridge keeps every pivot so far from zero that float32 gives six digits.
            ample = self.units > _WIDE and ridge.min() > _AMPLE_RIDGE
            gram = _lower_triangle(gram, torch.float32 if ample else torch.float64)
        else:
            del self._correlations  # it is factored in place
        gram.diagonal().copy_(1 + ridge)
        if (lower := _cholesky(gram)) is None:
            return None
        leverages = _inverse_forms(lower, self.standardised(blocks.flatten()), blocks)
        return _log_det(lower, 0.0, leverages)

    def _dual_log_det(self, ridge: Tensor, blocks: Tensor) -> LogDet | None:
        """By det(ZᵀZ + Λ) = det Λ · det(I + Z Λ⁻¹ Zᵀ), which has a row for each distinct latent."""
        kept, weights = self.repeats.kept, self.repeats.counts.double().sqrt()
        gram = _blank(weights, torch.float64).fill_diagonal_(1)
        for start in range(0, self.units, _PANEL):
            units = slice(start, start + _PANEL)
            panel = self.standardised(units=units)[kept] * weights[:, None] * ridge[units].rsqrt()
            _add_gram(gram, panel.T.contiguous())
        if (lower := _cholesky(gram)) is None:
            return None
        groups = self.repeats.groups[blocks.flatten()]
        picked = (torch.arange(len(kept), device=groups.device) == groups[:, None]) / weights
        by_block = picked.unflatten(0, blocks.shape)
        leverages = by_block @ by_block.mT - _inverse_forms(lower, picked, blocks)
        return _log_det(lower, float(ridge.log().sum()), leverages)

    @cached_property
    def _correlations(self) -> Tensor:
        """The lower triangle of R."""
        gram = _blank(self.variances, torch.float64)
        kept, weights = self.repeats.kept, self.repeats.counts.double().sqrt()
        for rows, weight in zip(kept.split(_PANEL), weights.split(_PANEL), strict=True):
            _add_gram(gram, self.standardised(rows).mul_(weight[:, None]))
        return gram


def _blank(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A square of zeros, stored by columns. On a CPU, what is never written takes no memory."""
    if like.device.type == "cpu":
        kind = np.float32 if dtype == torch.float32 else np.float64
        return torch.from_numpy(np.zeros((len(like), len(like)), kind, order="F"))
    return like.new_zeros(len(like), len(like), dtype=dtype).T


def _lower_triangle(gram: Tensor, dtype: torch.dtype) -> Tensor:
    copy = _blank(gram, dtype)
    for start in range(0, len(gram), _PANEL):
        copy[start:, start : start + _PANEL] = gram[start:, start : start + _PANEL]
    return copy


def _inverse_forms(lower: Tensor, rows: Tensor, blocks: Tensor) -> Tensor:
    """X (L Lᵀ)⁻¹ Xᵀ for each block X of the rows."""
    solved: Tensor = torch.linalg.solve_triangular(lower, rows.T.to(lower), upper=False)
    by_block: Tensor = solved.T.double().unflatten(0, blocks.shape)
    return by_block @ by_block.mT


def _log_det(lower: Tensor, offset: float, leverages: Tensor) -> LogDet:
    # A block that alone spans some direction would take the determinant to rounding error.
    changes = (1 - torch.linalg.eigvalsh(leverages)).clamp(min=1e-6).log().sum(1)
    return LogDet(offset + 2 * float(lower.diagonal().double().log().sum()), changes)


# On a CPU, BLAS and LAPACK work on one triangle in place, in half of torch's time and memory.


def _add_gram(gram: Tensor, panel: Tensor) -> None:
    """Add panelᵀ panel to the lower triangle of `gram` at least."""
    if gram.device.type == "cpu":
        blas.dsyrk(1.0, panel.numpy().T, 1.0, gram.numpy(), lower=True, overwrite_c=True)
    else:
        gram.addmm_(panel.T, panel)


def _cholesky(gram: Tensor) -> Tensor | None:
    """The factor of the lower triangle, which it may overwrite. None if that is singular."""
    diagonal = gram.diagonal().clone()
    if gram.device.type == "cpu":
        potrf = lapack.spotrf if gram.dtype == torch.float32 else lapack.dpotrf
        factor, failed = potrf(gram.numpy(), lower=True, clean=False, overwrite_a=True)
        lower = torch.from_numpy(factor)
    else:
        lower, failed = torch.linalg.cholesky_ex(gram)
    singular = failed or (lower.diagonal().square() < SMALLEST_PIVOT * diagonal).any()
    return None if singular else lower
