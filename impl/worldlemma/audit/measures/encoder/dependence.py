"""Total correlation of the latent units: as printed (Section 3.2), and corrected."""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import svdvals
from scipy.special import digamma

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder.scatter import Factor, Scatter
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured, unmeasured

RIDGE = 1e-3
SHRINKAGE = 0.05

_BLOCKS = 16
_SCORE_UNITS = 128
_CONSTANT = "No unit varies over the inputs."


def null_bias(samples: int, units: int) -> float:
    """The mean Gaussian TC of B samples of d < B independent units.

    (d ψ((B − 1)/2) − Σ_{j=1..d} ψ((B − j)/2)) / 2
    """
    terms = digamma((samples - 1) / 2) - digamma((samples - np.arange(1, units + 1)) / 2)
    return float(terms.sum() / 2)


def measure_dependence(scatter: Scatter, rng: np.random.Generator) -> Figures:
    """The printed TC, the debiased TC, and the dependence score with its null."""
    return {
        "tc": printed_tc(scatter),
        "tc_debiased": debiased_tc(scatter),
        **_score(scatter, rng),
    }


def printed_tc(scatter: Scatter, ridge: float = RIDGE) -> Estimate:
    """TC as printed: Σ_j log Var(Z_j) − log det(Cov(Z) + εI), with the ridge ε.

    It lacks the Gaussian formula's ½, changes with the latent's units, is −∞ if one unit is
    constant, and mostly measures ε when B < D.
    """
    if scatter.units < scatter.width:
        return Estimate(-math.inf)
    # The variances cancel: what is left is −log det(R + diag(ε / Var)).
    factor = scatter.factor(ridge / scatter.variances)
    if factor is not None:
        return _with_interval(-factor.log_det, factor, weight=1.0)
    if ridge <= 0:
        return Estimate(math.inf)
    # Beside such large variances the ridge is lost in a Gram matrix, but not in singular values.
    singular = svdvals(scatter.standardised() * np.sqrt(scatter.variances / ridge))
    # The centring leaves a rank of at most B − 1.
    log_det = np.log1p(singular[: scatter.samples - 1] ** 2).sum()
    return Estimate(float(np.log(scatter.variances / ridge).sum() - log_det))


def gaussian_tc(scatter: Scatter, shrinkage: float) -> float:
    """Total correlation of a Gaussian fitted to the latents, in nats.

        TC = −½ log det((1 − shrinkage) R + shrinkage I)

    R is the correlation matrix of the units that vary, so rescaling a unit changes nothing.
    Only linear dependence is seen. Without shrinkage, a singular R gives ∞.
    """
    factor = scatter.factor(np.full(scatter.units, shrinkage / (1 - shrinkage)))
    if factor is None:
        return math.inf
    return -float(factor.log_det + scatter.units * math.log1p(-shrinkage)) / 2


def debiased_tc(scatter: Scatter) -> Estimate | Unmeasured:
    """The Gaussian TC less `null_bias`: unbiased for independent Gaussian rows."""
    if scatter.units == 0:
        return Unmeasured(_CONSTANT)
    if scatter.distinct_rows <= scatter.units:
        return Unmeasured(
            f"{scatter.distinct_rows} distinct latents cannot give a correlation matrix of "
            f"{scatter.units} units. Read the dependence score, or use more inputs."
        )
    factor = scatter.factor(np.zeros(scatter.units))
    if factor is None:
        return Estimate(math.inf)
    value = -factor.log_det / 2 - null_bias(scatter.samples, scatter.units)
    return _with_interval(value, factor, weight=0.5)


def _with_interval(value: float, factor: Factor, *, weight: float) -> Estimate:
    """Jackknife over 16 blocks of consecutive rows, since neighbouring frames are alike."""
    samples, units = factor.scatter.samples, factor.scatter.units
    spare = samples - units if samples > units else samples
    length = max(1, min(8, samples // _BLOCKS, spare // 4))
    starts = np.linspace(0, samples - length, min(samples, _BLOCKS)).astype(np.intp)
    blocks = starts[:, None] + np.arange(length)
    shares = np.array([(factor.scatter.standardised(rows) ** 2).sum(0) for rows in blocks])
    # A unit active in one block alone would lose all its variance with that block.
    marginals = np.log1p(-shares.clip(max=0.9)).sum(1)
    left_out = weight * (marginals - factor.log_det_changes(blocks))
    return estimate.jackknife(value, left_out, samples / length)


def _score(scatter: Scatter, rng: np.random.Generator) -> Figures:
    """Shrunk TC per unit, less the same with each unit rolled in time by its own amount.

    Rolling keeps each unit's law and autocorrelation and breaks the dependence between units,
    so the score is centred on zero for independent units, however few or alike the samples.
    Each of 16 replicates takes up to 128 units and half the stretches of rows, so they differ
    at least as much as scores on new frame sets would.
    """
    if scatter.units == 0 or scatter.samples < 8:
        reason = _CONSTANT if scatter.units == 0 else "The score needs at least eight inputs."
        return unmeasured(reason, "tc_score", "tc_null")
    stretches = np.array_split(np.arange(scatter.samples), min(scatter.samples, 4 * _BLOCKS))
    scores, nulls = [], []
    for _ in range(_BLOCKS):
        half = np.sort(rng.permutation(len(stretches))[: len(stretches) // 2])
        rows = np.concatenate([stretches[i] for i in half])
        units = np.sort(rng.permutation(scatter.units)[:_SCORE_UNITS])
        series = scatter.latents.take(units, axis=1).T.copy()
        rolled = np.array([np.roll(unit, rng.integers(len(unit))) for unit in series])
        observed, null = (
            gaussian_tc(Scatter(z.T[rows]), SHRINKAGE) / len(units) for z in (series, rolled)
        )
        scores.append(observed - null)
        nulls.append(null)
    return {
        name: estimate.with_error(float(np.mean(x)), float(np.std(x, ddof=1)), len(x))
        for name, x in {"tc_score": scores, "tc_null": nulls}.items()
    }
