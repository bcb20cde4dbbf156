"""How much of the latent space is in use: spread, effective rank, dormant and copied units."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.encoder.scatter import Scatter
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured, unmeasured

NAMES = ("spread", "relative_spread", "dormant", "effective_rank", "duplicated")
DORMANT_BELOW = 0.025
"""A unit is dormant if its standard deviation is at most this share of the mean unit's."""
COPY_ABOVE = 0.9999
"""A unit is a copy if it correlates with another beyond this, with either sign."""

_RANK_ROWS = 256
_BLOCKS = 16
_SKETCH = 64
_COPY_CANDIDATES = 512
_FEW_COPIES = 0.05


def measure_occupancy(scatter: Scatter, deviations: Tensor, rng: np.random.Generator) -> Figures:
    """For latents in time order, of inputs with those principal standard deviations."""
    figures = _spread_and_dormant(scatter)
    if scatter.units == 0:
        return figures | unmeasured("No unit varies.", "effective_rank", "duplicated")
    return figures | {
        "effective_rank": _effective_rank(scatter),
        "duplicated": _duplicated(scatter, deviations, rng),
    }


def effective_rank(singular_values: Tensor) -> float:
    """exp of the entropy of the normalised singular values."""
    shares = singular_values / singular_values.sum().clamp(min=1e-300)
    return float(torch.special.entr(shares).sum().exp())


def _active(variances: Tensor, width: int) -> Tensor:
    deviations = variances.sqrt()
    return deviations > DORMANT_BELOW * deviations.sum() / width


def _spread_and_dormant(scatter: Scatter) -> Figures:
    def statistics(variances: Tensor) -> tuple[float, float]:
        active = int(_active(variances, scatter.width).sum())
        return math.sqrt(variances.sum()), 1 - active / scatter.width

    samples = scatter.samples
    length = max(1, min(64, samples // _BLOCKS))
    left_out = []
    for start in np.linspace(0, samples - length, min(samples, _BLOCKS)).astype(int):
        share = scatter.standardised(slice(start, start + length)).square_().sum(0)
        kept = (1 - share).clamp(min=0) * samples / (samples - length)
        left_out.append(statistics(scatter.variances * kept))
    whole, dormant = statistics(scatter.variances)
    spreads, dormants = zip(*left_out, strict=True)
    spread = estimate.jackknife(whole, spreads, samples / length).clipped(0, math.inf)
    return {
        "spread": spread,
        "relative_spread": spread.through(lambda s: s and s / math.hypot(s, scatter.centre)),
        "dormant": estimate.jackknife(dormant, dormants, samples / length).clipped(0, 1),
    }


def _effective_rank(scatter: Scatter) -> Estimate:
    """That of up to 256 centred latents."""
    rows = np.linspace(0, scatter.samples - 1, min(scatter.samples, _RANK_ROWS)).astype(np.int64)
    z = scatter.standardised(torch.from_numpy(rows)) * scatter.variances.sqrt()
    blocks = min(len(z), _BLOCKS // 2)
    block_of = torch.arange(len(z)) * blocks // len(z)
    gram = z @ z.T if len(z) < scatter.units else None  # the smaller of the two will do

    def rank(kept: Tensor) -> float:
        if gram is None:
            part = z[kept] - z[kept].mean(0)
            centred = part.T @ part
        else:
            part = gram[kept][:, kept]
            centred = part - part.mean(0) - part.mean(1, keepdim=True) + part.mean()
        return effective_rank(torch.linalg.eigvalsh(centred).clamp(min=0).sqrt())

    left_out = [rank(block_of != block) for block in range(blocks)]
    return estimate.jackknife(rank(block_of >= 0), left_out, blocks).clipped(1, math.inf)


def _duplicated(
    scatter: Scatter, deviations: Tensor, rng: np.random.Generator
) -> Estimate | Unmeasured:
    """The share of active units that have a copy, from up to 512 checked against all.

    A random projection of the rows nominates each unit's closest other; the full rows decide.
    """
    active = _active(scatter.variances, scatter.width).nonzero()[:, 0]
    draws = rng.standard_normal((_SKETCH, scatter.samples), dtype=np.float32)
    projection = torch.from_numpy(draws).to(scatter.latents)
    projection -= projection.mean(1, keepdim=True)  # which centres the units
    chosen = torch.from_numpy(rng.permutation(len(active))[:_COPY_CANDIDATES]).to(active)
    likeness, closest = _closest((projection @ scatter.latents)[:, active], chosen)
    close = likeness > 0.99
    units, partners = active[chosen[close]], active[closest[close]]
    correlations = (scatter.standardised(units=units) * scatter.standardised(units=partners)).sum(0)
    share = estimate.proportion(int((correlations.abs() > COPY_ABOVE).sum()), len(chosen))
    if share.value > _FEW_COPIES and len(deviations):
        # As many linear units, with random weights, on the same inputs.
        weights = torch.from_numpy(rng.standard_normal((len(deviations), len(active))))
        likeness, _ = _closest(deviations[:, None] * weights, chosen.cpu())
        if (chance := float((likeness > COPY_ABOVE).double().mean())) > share.value / 4:
            return Unmeasured(
                f"The inputs vary in so few directions that {chance:.0%} of random units would "
                "look like copies."
            )
    return share


def _closest(columns: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each chosen column, the largest |cosine| with another, and that column's index."""
    unit = normalize(columns.double(), dim=0, eps=1e-300)
    likeness = (unit[:, chosen].T @ unit).abs_().scatter_(1, chosen[:, None], 0)
    return likeness.max(1)
