"""Second moments of a batch of latents, and the determinants built on them.

Everything is in float64, on the CPU: the correlation matrix of a convolutional encoder has
eigenvalues far below what float32 resolves.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, lapack, solve_triangular

Array = NDArray[np.float64]
Indices = NDArray[np.intp]

_PANEL = 256  # rows or columns converted to float64 at a time
# A squared pivot is the share of a unit's variance that the earlier units leave unexplained.
_SMALLEST_PIVOT = 1e-12


class Scatter:
    """Latents (B, D), seen as d varying units at mean 0 and length 1.

    The Gram matrix of those standardised columns is the correlation matrix R.

    Attributes:
        samples: B.
        width: D.
        units: d.
        variances: (d,) with ddof=1.
    """

    def __init__(self, z: NDArray[Any]) -> None:
        varies = z.min(0) < z.max(0)
        self.latents = z if varies.all() else z[:, varies]
        self.width = z.shape[1]
        self.samples, self.units = self.latents.shape
        self._means = self.latents.mean(0, dtype=np.float64)
        centred = (self.latents[rows] - self._means for rows in _panels(self.samples))
        squares = np.sum([np.einsum("bd,bd->d", panel, panel) for panel in centred], axis=0)
        self.variances: Array = squares / (self.samples - 1)
        self._scales = 1 / np.sqrt(squares)

    def standardised(
        self, rows: slice | Indices = slice(None), units: slice | Indices = slice(None)
    ) -> Array:
        """Part of the standardised (B, d) matrix."""
        part: Array = self.latents[rows][:, units] - self._means[units]
        part *= self._scales[units]
        return part

    @cached_property
    def distinct_rows(self) -> int:
        """How many of the latents differ."""
        return len({hash(row.tobytes()) for row in self.latents})

    def factor(self, ridge: Array) -> Factor | None:
        """Factor R + diag(ridge), for a ridge (d,); None if it is singular."""
        if self.samples > self.units:
            return self._cholesky(self._correlations.copy(order="F"), ridge, offset=0.0)
        if not (ridge > 0).all():
            return None
        # det(ZᵀZ + Λ) = det Λ · det(I + Z Λ⁻¹ Zᵀ), which is only B × B.
        gram = np.zeros((self.samples, self.samples), order="F")
        for units in _panels(self.units):
            panel = self.standardised(units=units) / np.sqrt(ridge[units])
            blas.dsyrk(1.0, panel.T, 1.0, gram, trans=True, lower=True, overwrite_c=True)
        return self._cholesky(gram, np.ones(self.samples), offset=float(np.log(ridge).sum()))

    @cached_property
    def _correlations(self) -> Array:
        """The lower triangle of R."""
        gram = np.zeros((self.units, self.units), order="F")
        for rows in _panels(self.samples if self.units else 0):
            blas.dsyrk(1.0, self.standardised(rows).T, 1.0, gram, lower=True, overwrite_c=True)
        return gram

    def _cholesky(self, gram: Array, ridge: Array, *, offset: float) -> Factor | None:
        diagonal = gram.diagonal() + ridge
        np.fill_diagonal(gram, diagonal)
        lower, failed = lapack.dpotrf(gram, lower=True, clean=False, overwrite_a=True)
        pivots = lower.diagonal() ** 2
        if failed or (pivots < _SMALLEST_PIVOT * diagonal).any():
            return None
        return Factor(self, offset + float(np.log(pivots).sum()), lower)


@dataclass(frozen=True)
class Factor:
    """The Cholesky factor of R + diag(ridge), or of its B × B dual when B ≤ d."""

    scatter: Scatter
    log_det: float
    lower: Array

    def log_det_changes(self, blocks: Indices) -> Array:
        """The change in `log_det` on removing each block (blocks, length) of rows from R."""
        rows = blocks.ravel()
        dual = self.scatter.samples <= self.scatter.units
        right = (
            np.arange(len(self.lower)) == rows[:, None] if dual else self.scatter.standardised(rows)
        )
        solved = solve_triangular(self.lower, right.T, lower=True, check_finite=False)
        solved = solved.T.reshape(*blocks.shape, -1)
        kept = solved @ solved.mT if dual else np.eye(blocks.shape[1]) - solved @ solved.mT
        # A block that alone spans some direction would take the determinant to rounding error.
        changes: Array = np.log(np.linalg.eigvalsh(kept).clip(min=1e-6)).sum(1)
        return changes


def _panels(total: int) -> list[slice]:
    return [slice(start, start + _PANEL) for start in range(0, total, _PANEL)]
