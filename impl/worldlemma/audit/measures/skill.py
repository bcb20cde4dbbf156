"""Scores against a predictor without skill, with clips as the independent samples."""

from __future__ import annotations

import torch
from torch import Tensor

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.estimate import Estimate, NotMeasurable

FEWEST_CLIPS = 8
_ROUND_OFF = 1e-10


def by_clip(values: Tensor, counted: Tensor) -> Tensor:
    """(N,): the sum of the counted ones of the values (N, T)."""
    return torch.where(counted, values.cpu().double(), 0).sum(1)


def require_clips(counted: Tensor) -> None:
    """Refuse too few clips for an interval."""
    if (count := int(counted.any(1).sum())) < FEWEST_CLIPS:
        raise NotMeasurable(
            f"It takes {FEWEST_CLIPS} clips of consecutive steps, and the experience gives {count}."
        )


def over_baseline(errors: Tensor, baseline: Tensor, counted: Tensor, flat: str) -> Estimate:
    """Σ errors / Σ baseline over the counted steps. All three are (N, T).

    Args:
        flat: The reason to give if the baseline makes no error.
    """
    require_clips(counted)
    above, below = by_clip(errors, counted), by_clip(baseline, counted)
    if not below.sum() > 0:
        raise NotMeasurable(flat)
    ratio = estimate.ratio if above.min() >= 0 else estimate.signed_ratio
    return ratio(above[counted.any(1)].numpy(), below[counted.any(1)].numpy())


def mean_over(values: Tensor, counted: Tensor) -> Estimate:
    """The mean of the counted ones of the values (N, T)."""
    return over_baseline(values, torch.ones_like(values), counted, "")


def complement(share: Estimate) -> Estimate:
    """1 − share: from an error over a constant's to R²."""
    ends = share.interval and (1 - share.interval[1], 1 - share.interval[0])
    return Estimate(1 - share.value, ends)


def deviations(values: Tensor, counted: Tensor) -> Tensor:
    """Values (N, T, ...) less the mean of the counted ones. Round-off becomes exactly zero."""
    values = values.cpu().double()
    centred = values - values[counted].mean(0)
    flat = centred[counted].square().mean() <= _ROUND_OFF * values[counted].square().mean()
    return torch.zeros_like(centred) if flat else centred


def on_grid(values: Tensor, places: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Values (B,) at `places` (B, 2) of an (N, T) grid, with the mask of those places."""
    grid, counted = torch.zeros(shape, dtype=torch.float64), torch.zeros(shape, dtype=torch.bool)
    grid[places[:, 0], places[:, 1]] = values.cpu().double()
    counted[places[:, 0], places[:, 1]] = True
    return grid, counted
