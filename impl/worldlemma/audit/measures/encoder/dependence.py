"""Total correlation of the latent units: as printed (Section 3.2), and corrected."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.special import digamma
from torch import Tensor

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder.scatter import SMALLEST_PIVOT, LogDet, Scatter
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured, unmeasured

NAMES = ("tc", "tc_debiased", "tc_score", "tc_null")
RIDGE = 1e-3
SHRINKAGE = 0.05

_BLOCKS = 16
SCORE_UNITS = 128
_CONSTANT = "No unit varies over the inputs."


def measure_dependence(scatter: Scatter, rng: np.random.Generator) -> Figures:
    """The printed TC, the debiased TC, and the dependence score with its null."""
    return {"tc": printed_tc(scatter), "tc_debiased": debiased_tc(scatter), **_score(scatter, rng)}


def printed_tc(scatter: Scatter, ridge: float = RIDGE) -> Estimate:
    """TC as printed: Σ_j log Var(Z_j) − log det(Cov(Z) + εI), with the ridge ε.

    It lacks the Gaussian formula's ½, changes with the latent's units, is −∞ if one unit is
    constant, and mostly measures ε when B < D.
    """
    if scatter.units < scatter.width:
        return Estimate(-math.inf)
    # The variances cancel: what is left is −log det(R + diag(ε / Var)).
    log_det = scatter.log_det(ridge / scatter.variances, _blocks(scatter))
    if log_det is not None:
        return _with_interval(-log_det.value, scatter, log_det, weight=1.0)
    if ridge <= 0:
        return Estimate(math.inf)
    # Beside such large variances the ridge is lost in a Gram matrix, but not in singular values.
    singular = torch.linalg.svdvals(scatter.standardised() * (scatter.variances / ridge).sqrt())
    rank = len(scatter.repeats.kept) - 1  # at most, after centring
    joint = singular[:rank].square().log1p().sum()
    return Estimate(float((scatter.variances / ridge).log().sum() - joint))


def gaussian_tc(latents: Tensor, shrinkage: float) -> float:
    """Total correlation of a Gaussian fitted to latents (B, D), in nats.

        TC = −½ log det((1 − shrinkage) R + shrinkage I)

    R is the correlation matrix, in which a constant unit is independent, so rescaling a unit
    changes nothing. Only linear dependence is seen. Without shrinkage, a singular R gives ∞.

    Example:
        Correlation ½ gives −½ log ¾:

        >>> round(gaussian_tc(torch.tensor([[1, 1], [0, -1], [-1, 0]]), 0.0), 4)
        0.1438
    """
    z = latents.to(torch.float64, copy=True)
    z -= z[0].clone()  # makes a constant unit exactly zero
    z -= z.mean(0)
    gram = z.T @ z
    scales = gram.diagonal().rsqrt().nan_to_num(posinf=0)
    shrunk = ((1 - shrinkage) * scales[:, None] * gram * scales).fill_diagonal_(1)
    lower, failed = torch.linalg.cholesky_ex(shrunk)
    pivots = lower.diagonal().square()
    return math.inf if failed or pivots.min() < SMALLEST_PIVOT else -float(pivots.log().sum()) / 2


def debiased_tc(scatter: Scatter) -> Estimate | Unmeasured:
    """The Gaussian TC less `null_bias`: unbiased for independent Gaussian rows."""
    if scatter.units == 0:
        return Unmeasured(_CONSTANT)
    if (distinct := len(scatter.repeats.kept)) <= scatter.units:
        return Unmeasured(
            f"{distinct} distinct latents cannot give a correlation matrix of "
            f"{scatter.units} units. Read the dependence score, or use more inputs."
        )
    log_det = scatter.log_det(torch.zeros_like(scatter.variances), _blocks(scatter))
    if log_det is None:
        return Estimate(math.inf)
    value = -log_det.value / 2 - null_bias(scatter.samples, scatter.units)
    found = _with_interval(value, scatter, log_det, weight=0.5)
    if found.interval is None:
        return found
    # Rows that follow one another count as fewer, which leaves more bias than was taken off.
    low, high = found.interval
    squared = scatter.persistence**2
    independent = round(scatter.samples * (1 - squared) / (1 + squared))  # by Bartlett's formula
    if independent <= scatter.units:
        return Estimate(value, (min(low, 0.0), high))
    left = null_bias(independent, scatter.units) - null_bias(scatter.samples, scatter.units)
    return Estimate(value, (low - left, high))


def null_bias(samples: int, units: int) -> float:
    """The mean Gaussian TC of B samples of d < B independent units.

    (d ψ((B − 1)/2) − Σ_{j=1..d} ψ((B − j)/2)) / 2
    """
    terms = digamma((samples - 1) / 2) - digamma((samples - np.arange(1, units + 1)) / 2)
    return float(terms.sum() / 2)


def _blocks(scatter: Scatter) -> Tensor:
    """16 blocks of consecutive rows for the jackknife, since neighbouring frames are alike."""
    samples, units = scatter.samples, scatter.units
    spare = samples - units if samples > units else samples
    length = max(1, min(8, samples // _BLOCKS, spare // 4))
    starts = np.linspace(0, samples - length, min(samples, _BLOCKS)).astype(np.int64)
    return torch.from_numpy(starts[:, None] + np.arange(length))


def _with_interval(value: float, scatter: Scatter, log_det: LogDet, *, weight: float) -> Estimate:
    blocks = _blocks(scatter)
    shares = scatter.standardised(blocks.flatten()).square_().unflatten(0, blocks.shape).sum(1)
    # A unit active in one block alone would lose all its variance with that block.
    marginals = (-shares.clamp(max=0.9)).log1p().sum(1)
    left_out = weight * (marginals - log_det.changes)
    return estimate.jackknife(value, left_out.cpu(), scatter.samples / blocks.shape[1])


def _score(scatter: Scatter, rng: np.random.Generator) -> Figures:
    """Shrunk TC per unit, less the same with each unit rolled in time by its own amount.

    Rolling keeps each unit's law and autocorrelation and breaks the dependence between units,
    so the score is centred on zero for independent units, however few or alike the samples.
    Each of 16 replicates takes up to 128 units and half the stretches of rows, so they differ
    at least as much as scores on new frame sets would.
    """
    samples, device = scatter.samples, scatter.latents.device
    if scatter.units == 0 or samples < 8:
        reason = _CONSTANT if scatter.units == 0 else "The score needs at least eight inputs."
        return unmeasured(reason, "tc_score", "tc_null")
    stretches = np.array_split(np.arange(samples), min(samples, 4 * _BLOCKS))
    scores, nulls = [], []
    for _ in range(_BLOCKS):
        half = np.sort(rng.permutation(len(stretches))[: len(stretches) // 2])
        chosen = np.sort(rng.permutation(scatter.units)[:SCORE_UNITS])
        rows, units, shifts = (
            torch.from_numpy(indices).to(device)
            for indices in (
                np.concatenate([stretches[i] for i in half]),
                chosen,
                rng.integers(samples, size=len(chosen)),
            )
        )
        series = scatter.latents.gather(1, units.expand(samples, -1))
        rolled = series.repeat(2, 1).gather(0, rows[:, None] + (samples - shifts))
        observed, null = (
            gaussian_tc(z, SHRINKAGE) / len(units) for z in (series.index_select(0, rows), rolled)
        )
        scores.append(observed - null)
        nulls.append(null)
    return {
        name: estimate.with_error(float(np.mean(x)), float(np.std(x, ddof=1)), len(x))
        for name, x in {"tc_score": scores, "tc_null": nulls}.items()
    }
