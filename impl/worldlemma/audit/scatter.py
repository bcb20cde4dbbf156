"""Second moments of a batch of latents, and the determinants built on them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from worldlemma._errors import InputError

_PANEL = 512
_LARGE = 1024  # the order of matrix from which float32 is tried first
# A squared pivot is the share of a unit's variance that the earlier units leave unexplained.
# Below these, it is rounding error.
_SMALLEST_PIVOT = {torch.float32: 3e-5, torch.float64: 1e-12}


@dataclass(frozen=True)
class Factor:
    """The Cholesky factor of R + diag(ridge), or with `columns` None, of its B × B dual."""

    log_det: float
    lower: Tensor
    columns: Tensor | None

    def log_det_changes(self, blocks: Tensor) -> Tensor:
        """The change in `log_det` on removing each block (blocks, length) of rows from R."""
        count, length = blocks.shape
        rows = blocks.flatten().to(self.lower.device)
        if self.columns is None:
            right = torch.nn.functional.one_hot(rows, len(self.lower))
        else:
            right = self.columns[rows]
        solved = torch.linalg.solve_triangular(self.lower, right.to(self.lower).T, upper=False)
        solved = solved.T.reshape(count, length, -1).double()
        kept = solved @ solved.mT
        if self.columns is not None:
            kept = torch.eye(length).to(kept) - kept
        # A block that alone spans some direction takes the determinant to rounding error.
        return torch.log(torch.linalg.eigvalsh(kept).clamp(min=1e-6)).sum(1)


class Scatter:
    """Latents (B, D), centred and standardised.

    Attributes:
        varies: (D,) which units are not constant.
        variances: (D,) in float64, with ddof=1.
        unit_columns: (B, d), the varying units at mean 0 and length 1. Their Gram matrix is
            the correlation matrix R.
    """

    def __init__(self, latents: Tensor | ArrayLike) -> None:
        z = latents.detach() if isinstance(latents, Tensor) else torch.tensor(np.array(latents))
        if z.ndim != 2 or len(z) < 2 or z.shape[1] == 0:
            raise InputError(f"Latents have shape {tuple(z.shape)}. Give (B, D) with B ≥ 2.")
        self._latents = z
        single = z.dtype == torch.float32 and min(z.shape) >= _LARGE
        self._standardise(torch.float32 if single else torch.float64)
        if not self.variances.isfinite().all():
            raise InputError("The latents hold NaN or infinity. Remove those rows.")

    def _standardise(self, dtype: torch.dtype) -> None:
        z = self._latents.to(dtype)
        z = z - z[0]  # makes a constant unit exactly zero
        z -= z.mean(0)
        squares = torch.stack([panel.square().sum(0) for panel in z.split(128)]).double().sum(0)
        self.variances = squares / (len(z) - 1)
        self.varies = squares > 0
        z = z if self.varies.all() else z[:, self.varies]
        self.unit_columns = z.div_(squares[self.varies].sqrt().to(z))
        self._correlations: Tensor | None = None

    @cached_property
    def distinct_rows(self) -> int:
        """How many of the latents differ."""
        weights = torch.arange(1, self.unit_columns.shape[1] + 1).to(self.unit_columns).sin()
        hashes = [(panel * weights).double().sum(1) for panel in self.unit_columns.split(128)]
        return len(torch.cat(hashes).unique())

    def factor(self, ridge: Tensor) -> Factor | None:
        """Factor R + diag(ridge); None if it is singular.

        A large matrix is tried in float32 first, and again in float64 unless every pivot stands
        well clear of rounding error.
        """
        samples, units = self.unit_columns.shape
        if samples <= units and not (ridge > 0).all():
            return None
        factor = self._primal(ridge) if samples > units else self._dual(ridge)
        if factor is None and self.unit_columns.dtype == torch.float32:
            self._standardise(torch.float64)
            return self.factor(ridge)
        return factor

    def _primal(self, ridge: Tensor) -> Factor | None:
        if self._correlations is None:
            self._correlations = _lower_gram(self.unit_columns.T)
        return _cholesky(self._correlations.clone(), ridge, self.unit_columns)

    def _dual(self, ridge: Tensor) -> Factor | None:
        """det(ZᵀZ + Λ) = det Λ · det(I + Z Λ⁻¹ Zᵀ), which is B × B."""
        gram = _lower_gram(self.unit_columns * ridge.rsqrt().to(self.unit_columns))
        factor = _cholesky(gram, ridge.new_ones(len(gram)), None)
        if factor is None:
            return None
        return Factor(factor.log_det + float(ridge.log().sum()), factor.lower, None)


def _lower_gram(x: Tensor) -> Tensor:
    """The lower triangle of x xᵀ, for about half the work of the whole."""
    gram = x.new_zeros(len(x), len(x))
    for start in range(0, len(x), _PANEL):
        stop = start + _PANEL
        torch.mm(x[start:stop], x[:stop].T, out=gram[start:stop, :stop])
    return gram


def _cholesky(gram: Tensor, ridge: Tensor, columns: Tensor | None) -> Factor | None:
    diagonal = gram.diagonal().add_(ridge.to(gram))
    lower, failed = torch.linalg.cholesky_ex(gram)
    pivots = lower.diagonal().double().square()
    if failed or (pivots < _SMALLEST_PIVOT[gram.dtype] * diagonal).any():
        return None
    return Factor(float(pivots.log().sum()), lower, columns)
