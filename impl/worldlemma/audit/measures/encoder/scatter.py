"""Second moments of a batch of latents, and the determinants built on them.

Everything stays on the latents' device, in float64: the correlation matrix of a convolutional
encoder has eigenvalues far below what float32 resolves.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from scipy.linalg import blas, lapack
from torch import Tensor

from worldlemma.audit.measures.inputs import Repeats

SMALLEST_PIVOT = 1e-12
"""A squared pivot is the share of a unit's variance that the earlier units leave unexplained."""

_PANEL = 256  # rows or columns converted to float64 at a time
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
        means = torch.stack([panel.double().sum(0) for panel in z.split(_PANEL)]).sum(0) / len(z)
        self.centre, self._means = float(means.norm()), means[varies]
        centred = (panel - self._means for panel in self.latents.split(_PANEL))
        squares = torch.stack([panel.square_().sum(0) for panel in centred]).sum(0)
        self.variances = squares / (self.samples - 1)
        self._scales = squares.rsqrt()

    def standardised(self, rows: slice | Tensor = _ALL, units: slice | Tensor = _ALL) -> Tensor:
        """Part of the standardised (B, d) matrix."""
        return (self.latents[rows][:, units] - self._means[units]).mul_(self._scales[units])

    @cached_property
    def repeats(self) -> Repeats:
        """Which latents are the same. Each enters a Gram matrix once, with a weight."""
        return Repeats.of(self.latents)

    def log_det(self, ridge: Tensor, blocks: Tensor) -> LogDet | None:
        """For a ridge (d,) and blocks (blocks, length) of rows. None if the matrix is singular."""
        if len(self.repeats.kept) <= self.units:
            return self._dual_log_det(ridge, blocks) if (ridge > 0).all() else None
        # R is kept above the diagonal, so that each factor can be made below it without a copy.
        gram = self._correlations
        for start in range(0, self.units, _PANEL):
            strip = slice(start, start + _PANEL)
            above = gram[strip, strip].triu(1)
            gram[start:, strip] = gram[strip, start:].T.clone()
            gram[strip, strip] = above + above.T
        gram.diagonal().copy_(1 + ridge)
        if (lower := _cholesky(gram)) is None:
            return None
        leverages = _inverse_forms(lower, self.standardised(blocks.flatten()), blocks)
        return _log_det(lower, 0.0, leverages)

    def _dual_log_det(self, ridge: Tensor, blocks: Tensor) -> LogDet | None:
        """By det(ZᵀZ + Λ) = det Λ · det(I + Z Λ⁻¹ Zᵀ), which has a row for each distinct latent."""
        kept, weights = self.repeats.kept, self.repeats.counts.double().sqrt()
        gram = torch.eye(len(kept), dtype=torch.float64, device=ridge.device).T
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
        """The upper triangle of R, stored by columns as LAPACK wants it."""
        gram = self.variances.new_zeros(self.units, self.units).T
        kept, weights = self.repeats.kept, self.repeats.counts.double().sqrt()
        for rows, weight in zip(kept.split(_PANEL), weights.split(_PANEL), strict=True):
            _add_gram(gram, self.standardised(rows).mul_(weight[:, None]), lower=False)
        return gram


def _inverse_forms(lower: Tensor, rows: Tensor, blocks: Tensor) -> Tensor:
    """X (L Lᵀ)⁻¹ Xᵀ for each block X of the rows."""
    solved: Tensor = torch.linalg.solve_triangular(lower, rows.T, upper=False)
    by_block: Tensor = solved.T.unflatten(0, blocks.shape)
    return by_block @ by_block.mT


def _log_det(lower: Tensor, offset: float, leverages: Tensor) -> LogDet:
    # A block that alone spans some direction would take the determinant to rounding error.
    changes = (1 - torch.linalg.eigvalsh(leverages)).clamp(min=1e-6).log().sum(1)
    return LogDet(offset + 2 * float(lower.diagonal().log().sum()), changes)


# On a CPU, BLAS and LAPACK work on one triangle in place, in half of torch's time and memory.


def _add_gram(gram: Tensor, panel: Tensor, *, lower: bool = True) -> None:
    """Add panelᵀ panel to one triangle of `gram` at least."""
    if gram.device.type == "cpu":
        blas.dsyrk(1.0, panel.numpy().T, 1.0, gram.numpy(), lower=lower, overwrite_c=True)
    else:
        gram.addmm_(panel.T, panel)


def _cholesky(gram: Tensor) -> Tensor | None:
    """The factor of the lower triangle, which it may overwrite. None if that is singular."""
    diagonal = gram.diagonal().clone()
    if gram.device.type == "cpu":
        factor, failed = lapack.dpotrf(gram.numpy(), lower=True, clean=False, overwrite_a=True)
        lower = torch.from_numpy(factor)
    else:
        lower, failed = torch.linalg.cholesky_ex(gram)
    singular = failed or (lower.diagonal().square() < SMALLEST_PIVOT * diagonal).any()
    return None if singular else lower
