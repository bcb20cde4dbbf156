"""Total correlation of the latent units: as printed (Section 3.2), and corrected."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import digamma
from torch import Tensor

from worldlemma._errors import InputError
from worldlemma.audit import estimate
from worldlemma.audit.estimate import Estimate, Figures, Unmeasured, unmeasured
from worldlemma.audit.inputs import evenly_spaced
from worldlemma.audit.scatter import Factor, Scatter

RIDGE = 1e-3
SHRINKAGE = 0.05

_BLOCKS = 16
_SCORE_UNITS = 128


def paper_total_correlation(latents: Tensor | ArrayLike, *, ridge: float = RIDGE) -> float:
    """TC as printed: Σ_j log Var(Z_j) − log det(Cov(Z) + εI), for latents (B, D).

    It lacks the Gaussian formula's ½, changes with the latent's units, is −∞ if one unit is
    constant, and mostly measures ε when B < D.
    """
    return _Dependence(latents).printed(ridge).value


def gaussian_total_correlation(latents: Tensor | ArrayLike, *, shrinkage: float = 0.0) -> float:
    """Total correlation of a Gaussian fitted to latents (B, D), in nats.

        TC = −½ log det((1 − shrinkage) R + shrinkage I)

    R is the correlation matrix of the units that vary, so rescaling a unit changes nothing.
    Only linear dependence is seen. Without shrinkage, a singular R gives ∞.

    Example:
        Correlation ½ gives −½ log ¾:

        >>> round(gaussian_total_correlation([[1, 1], [0, -1], [-1, 0]]), 4)
        0.1438
    """
    if not 0 <= shrinkage < 1:
        raise InputError(f"shrinkage is {shrinkage}. It must lie in [0, 1).")
    return _Dependence(latents).gaussian(shrinkage)


def debiased_total_correlation(latents: Tensor | ArrayLike) -> float | None:
    """The Gaussian TC less `null_bias`: unbiased for independent Gaussian rows.

    None unless distinct rows outnumber the units that vary.
    """
    result = _Dependence(latents).debiased()
    return result.value if isinstance(result, Estimate) else None


def null_bias(samples: int, units: int) -> float:
    """The mean Gaussian TC of B samples of d < B independent units.

    (d ψ((B − 1)/2) − Σ_{j=1..d} ψ((B − j)/2)) / 2
    """
    if samples <= units:
        raise InputError(f"The bias needs more samples than units; got {samples} and {units}.")
    terms = digamma((samples - 1) / 2) - digamma((samples - np.arange(1, units + 1)) / 2)
    return float(terms.sum() / 2)


def measure_dependence(scatter: Scatter, generator: torch.Generator) -> Figures:
    """The printed TC, the debiased TC, and the dependence score with its null."""
    dependence = _Dependence(scatter)
    figures: Figures = {"tc": dependence.printed(RIDGE), "tc_debiased": dependence.debiased()}
    return figures | _score(scatter, generator)


class _Dependence:
    def __init__(self, latents: Scatter | Tensor | ArrayLike) -> None:
        self._scatter = latents if isinstance(latents, Scatter) else Scatter(latents)
        self._samples, self._units = self._scatter.unit_columns.shape

    def printed(self, ridge: float) -> Estimate:
        scatter = self._scatter
        if not scatter.varies.all():
            return Estimate(-math.inf)
        # The variances cancel: what is left is −log det(R + diag(ε / Var)).
        factor = scatter.factor(ridge / scatter.variances)
        if factor is None:
            return Estimate(math.inf)
        return self._with_interval(-factor.log_det, factor, weight=1.0)

    def gaussian(self, shrinkage: float) -> float:
        ridge = torch.full_like(self._scatter.variances, shrinkage / (1 - shrinkage))
        factor = self._scatter.factor(ridge[self._scatter.varies])
        if factor is None:
            return math.inf
        return -(factor.log_det + self._units * math.log1p(-shrinkage)) / 2

    def debiased(self) -> Estimate | Unmeasured:
        distinct = self._scatter.distinct_rows
        if self._units == 0:
            return Unmeasured(_CONSTANT)
        if distinct <= self._units:
            return Unmeasured(
                f"{distinct} distinct latents cannot give a correlation matrix of {self._units} "
                "units. Read the dependence score, or use more inputs."
            )
        factor = self._scatter.factor(self._scatter.variances.new_zeros(self._units))
        if factor is None:
            return Estimate(math.inf)
        value = -factor.log_det / 2 - null_bias(self._samples, self._units)
        return self._with_interval(value, factor, weight=0.5)

    def _with_interval(self, value: float, factor: Factor, *, weight: float) -> Estimate:
        """Jackknife over blocks of consecutive rows, since neighbouring frames are alike."""
        columns = self._scatter.unit_columns
        squares = columns[self._blocks.to(columns.device)].double().square().sum(1)
        # A unit active in one block alone would lose all its variance with that block.
        marginals = torch.log1p(-squares.clamp(max=0.9)).sum(1)
        left_out = weight * (marginals - factor.log_det_changes(self._blocks))
        return estimate.jackknife(value, left_out.cpu(), self._samples / self._blocks.shape[1])

    @cached_property
    def _blocks(self) -> Tensor:
        """Row numbers of up to 16 blocks: (blocks, length)."""
        spare = self._samples - self._units if self._samples > self._units else self._samples
        length = max(1, min(16, self._samples // _BLOCKS, spare // 4))
        return length * evenly_spaced(self._samples // length, _BLOCKS)[:, None] + torch.arange(
            length
        )


def _score(scatter: Scatter, generator: torch.Generator) -> Figures:
    """Shrunk TC per unit, less the same with each unit rolled in time by its own amount.

    Rolling keeps each unit's law and autocorrelation and breaks the dependence between units,
    so the score is centred on zero for independent units, however few or alike the samples.
    Each of 16 replicates takes up to 128 units and half the stretches of rows, so their
    scatter is that of the score on a new frame set.
    """
    columns = scatter.unit_columns
    samples, units = columns.shape
    if units == 0 or samples < 8:
        reason = _CONSTANT if units == 0 else "The score needs at least eight inputs."
        return unmeasured(reason, "tc_score", "tc_null")
    stretches = torch.arange(samples).tensor_split(min(samples, 4 * _BLOCKS))
    scores, nulls = [], []
    for _ in range(_BLOCKS):
        half = torch.randperm(len(stretches), generator=generator)[: len(stretches) // 2]
        rows = torch.cat([stretches[i] for i in half.sort().values])
        chosen = torch.randperm(units, generator=generator)[:_SCORE_UNITS].sort().values
        z = columns[rows[:, None].to(columns.device), chosen.to(columns.device)]
        shifts = torch.randint(len(z), (len(chosen),), generator=generator)
        rolled = z.gather(0, ((torch.arange(len(z))[:, None] + shifts) % len(z)).to(z.device))
        observed, null = (_Dependence(x).gaussian(SHRINKAGE) / len(chosen) for x in (z, rolled))
        scores.append(observed - null)
        nulls.append(null)
    return {
        name: estimate.with_error(float(np.mean(x)), float(np.std(x, ddof=1)), len(x))
        for name, x in {"tc_score": scores, "tc_null": nulls}.items()
    }


_CONSTANT = "No unit varies over the inputs."
