"""How much of the latent space is in use: spread, effective rank, dormant and copied units."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from worldlemma.audit import estimate
from worldlemma.audit.estimate import Estimate, Figures, unmeasured
from worldlemma.audit.inputs import evenly_spaced
from worldlemma.audit.scatter import Scatter

DORMANT_BELOW = 0.025
"""A unit is dormant if its standard deviation is at most this share of the mean unit's."""
COPY_ABOVE = 0.999
"""A unit is a copy if it correlates with another beyond this, with either sign."""

_RANK_ROWS = 256
_BLOCKS = 8
_SKETCH = 64
_COPY_CANDIDATES = 1024


def measure_occupancy(latents: Tensor, scatter: Scatter, generator: torch.Generator) -> Figures:
    """The four figures, for latents (B, D) in time order."""
    figures = _spread_and_dormant(scatter)
    if not scatter.varies.any():
        return figures | unmeasured("No unit varies.", "effective_rank", "duplicated")
    return figures | {
        "effective_rank": _effective_rank(latents),
        "duplicated": _duplicated(scatter, generator),
    }


def _spread_and_dormant(scatter: Scatter) -> Figures:
    def statistics(variances: Tensor) -> tuple[float, float]:
        deviations = variances.sqrt()
        dormant = deviations <= DORMANT_BELOW * deviations.mean()
        return float(variances.sum().sqrt()), float(dormant.double().mean())

    samples = len(scatter.unit_columns)
    blocks = scatter.unit_columns.tensor_split(min(samples, 2 * _BLOCKS))
    left_out = []
    for block in blocks:
        kept = (1 - block.square().sum(0).double()).clamp(min=0) * samples / (samples - len(block))
        variances = scatter.variances.clone()
        variances[scatter.varies] *= kept
        left_out.append(statistics(variances))
    spread, dormant = statistics(scatter.variances)
    spreads, dormants = zip(*left_out, strict=True)
    return {
        "spread": estimate.jackknife(spread, spreads, len(blocks)).clipped(0, math.inf),
        "dormant": estimate.jackknife(dormant, dormants, len(blocks)).clipped(0, 1),
    }


def _effective_rank(latents: Tensor) -> Estimate:
    """exp of the entropy of the normalised singular values of up to 256 centred latents."""

    def rank(gram: Tensor) -> float:
        centred = gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()
        singular = torch.linalg.eigvalsh(centred).clamp(min=0).sqrt()
        return float(torch.special.entr(singular / singular.sum().clamp(min=1e-300)).sum().exp())

    z = latents[evenly_spaced(len(latents), _RANK_ROWS)].double()
    z -= z.mean(0)
    gram = (z @ z.T).cpu()
    block_of = torch.arange(len(z)) * min(len(z), _BLOCKS) // len(z)
    left_out = [rank(gram[block_of != b][:, block_of != b]) for b in block_of.unique()]
    return estimate.jackknife(rank(gram), left_out, len(left_out)).clipped(1, math.inf)


def _duplicated(scatter: Scatter, generator: torch.Generator) -> Estimate:
    """The share of active units that have a copy, from up to 1,024 checked against all.

    A random projection of the rows nominates each unit's closest other; the full rows decide.
    """
    deviations = scatter.variances.sqrt()
    active = (deviations > DORMANT_BELOW * deviations.mean())[scatter.varies].nonzero()[:, 0]
    columns = scatter.unit_columns
    projection = torch.randn(_SKETCH, len(columns), generator=generator).to(columns)
    sketch = torch.nn.functional.normalize((projection @ columns)[:, active], dim=0)
    chosen = torch.randperm(len(active), generator=generator)[:_COPY_CANDIDATES].to(active.device)
    likeness = (sketch[:, chosen].T @ sketch).abs_()
    likeness[torch.arange(len(chosen)), chosen] = 0
    best, partners = likeness.max(1)
    close = best > 0.99
    pairs = columns[:, active[chosen[close]]] * columns[:, active[partners[close]]]
    copies = int((pairs.sum(0).abs() > COPY_ABOVE).sum())
    return estimate.proportion(copies, len(chosen))
