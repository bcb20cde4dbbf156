"""How much of the latent space is in use: spread, effective rank, dormant and copied units."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder.scatter import Array, Scatter
from worldlemma.audit.measures.estimate import Estimate, Figures, unmeasured

DORMANT_BELOW = 0.025
"""A unit is dormant if its standard deviation is at most this share of the mean unit's."""
COPY_ABOVE = 0.9999
"""A unit is a copy if it correlates with another beyond this, with either sign."""

_RANK_ROWS = 256
_BLOCKS = 16
_SKETCH = 64
_COPY_CANDIDATES = 512


def measure_occupancy(scatter: Scatter, rng: np.random.Generator) -> Figures:
    """The four figures, for latents in time order."""
    figures = _spread_and_dormant(scatter)
    if scatter.units == 0:
        return figures | unmeasured("No unit varies.", "effective_rank", "duplicated")
    return figures | {
        "effective_rank": _effective_rank(scatter),
        "duplicated": _duplicated(scatter, rng),
    }


def _active(variances: Array, width: int) -> NDArray[np.bool_]:
    deviations: Array = np.sqrt(variances)
    return deviations > DORMANT_BELOW * float(deviations.sum()) / width


def _spread_and_dormant(scatter: Scatter) -> Figures:
    def statistics(variances: Array) -> tuple[float, float]:
        active = int(_active(variances, scatter.width).sum())
        return math.sqrt(variances.sum()), 1 - active / scatter.width

    samples = scatter.samples
    length = max(1, min(64, samples // _BLOCKS))
    left_out = []
    for start in np.linspace(0, samples - length, min(samples, _BLOCKS)).astype(int):
        share = (scatter.standardised(slice(start, start + length)) ** 2).sum(0)
        kept = (1 - share).clip(min=0) * samples / (samples - length)
        left_out.append(statistics(scatter.variances * kept))
    spread, dormant = statistics(scatter.variances)
    spreads, dormants = zip(*left_out, strict=True)
    return {
        "spread": estimate.jackknife(spread, spreads, samples / length).clipped(0, math.inf),
        "dormant": estimate.jackknife(dormant, dormants, samples / length).clipped(0, 1),
    }


def _effective_rank(scatter: Scatter) -> Estimate:
    """exp of the entropy of the normalised singular values of up to 256 centred latents."""

    def rank(gram: Array) -> float:
        centred = gram - gram.mean(0) - gram.mean(1, keepdims=True) + gram.mean()
        singular = np.sqrt(np.linalg.eigvalsh(centred).clip(min=0))
        return math.exp(entr(singular / max(singular.sum(), 1e-300)).sum())

    rows = np.linspace(0, scatter.samples - 1, min(scatter.samples, _RANK_ROWS)).astype(np.intp)
    z = scatter.standardised(rows) * np.sqrt(scatter.variances)
    gram = z @ z.T
    block_of = np.arange(len(z)) * min(len(z), _BLOCKS // 2) // len(z)
    left_out = [rank(gram[np.ix_(block_of != b, block_of != b)]) for b in np.unique(block_of)]
    return estimate.jackknife(rank(gram), left_out, len(left_out)).clipped(1, math.inf)


def _duplicated(scatter: Scatter, rng: np.random.Generator) -> Estimate:
    """The share of active units that have a copy, from up to 512 checked against all.

    A random projection of the rows nominates each unit's closest other; the full rows decide.
    """
    active = np.flatnonzero(_active(scatter.variances, scatter.width))
    projection = rng.standard_normal((_SKETCH, scatter.samples), dtype=np.float32)
    projection -= projection.mean(1, keepdims=True)  # which centres the units
    sketch = (projection @ scatter.latents)[:, active].astype(np.float64)
    sketch /= np.linalg.norm(sketch, axis=0).clip(min=1e-300)
    chosen = rng.permutation(len(active))[:_COPY_CANDIDATES]
    likeness = np.abs(sketch[:, chosen].T @ sketch)
    likeness[np.arange(len(chosen)), chosen] = 0
    close = likeness.max(1) > 0.99
    units, partners = active[chosen[close]], active[likeness.argmax(1)[close]]
    correlations = (scatter.standardised(units=units) * scatter.standardised(units=partners)).sum(0)
    return estimate.proportion(int((np.abs(correlations) > COPY_ABOVE).sum()), len(chosen))
