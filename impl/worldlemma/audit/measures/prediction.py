"""The paper's baselines: one-step, reconstruction and reward error (Figure 2)."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.paper import PREDICTION_METRICS
from worldlemma.audit.measures.skill import by_clip


def measure(examination: Examination) -> Readings:
    """Steps where the state resets have no history, and count for the reconstruction alone."""
    along, clips = examination.along_paper_clips(), examination.clips
    assert clips is not None
    errors: dict[str, Tensor | None] = dict.fromkeys(PREDICTION_METRICS)
    if along.posterior is not None and along.prior is not None:
        errors["one_step_mse"] = (along.posterior - along.prior).square().mean(-1)
    if along.errors is not None:
        pixels = math.prod(clips.observations.shape[2:-1])
        errors["reconstruction_mse"] = along.errors[:, :, 0].nanmean(-1) / pixels
    if along.reward is not None:
        errors["reward_mae"] = (along.reward.cpu() - torch.tensor(clips.rewards)).abs()

    continued = torch.tensor(~clips.is_first)
    figures: Figures = {
        "one_step_mse": _over_clips(errors["one_step_mse"], continued, "prior"),
        "reconstruction_mse": _over_clips(
            errors["reconstruction_mse"], torch.ones_like(continued), "decoder"
        ),
        "reward_mae": _over_clips(errors["reward_mae"], continued, "reward head"),
    }
    if not np.isfinite(clips.actions).all():  # then the model is not at fault
        given = [name for name, error in errors.items() if error is not None]
        spoilt = [name for name in given if isinstance(figures[name], Unmeasured)]
        figures |= estimate.unmeasured("The actions hold NaN or infinity.", *spoilt)
    if np.isnan(clips.rewards).any():
        figures["reward_mae"] = Unmeasured("The frames came without their rewards.")
    elif np.isinf(clips.rewards[~clips.is_first]).any():
        figures["reward_mae"] = Unmeasured("The rewards hold infinite values.")
    return Readings(figures)


def _over_clips(errors: Tensor | None, counted: Tensor, source: str) -> Estimate | Unmeasured:
    """The mean error over the counted steps, with clips as the independent samples."""
    if errors is None:
        return Unmeasured(f"The agent has no {source}.")
    if not counted.any():
        return Unmeasured("The experience holds no two consecutive steps.")
    totals = by_clip(errors, counted)
    if not totals.isfinite().all():
        return Unmeasured(f"The agent's {source} returned NaN or infinity.")
    return estimate.ratio(totals, counted.sum(1))


FAMILY = Family(None, PREDICTION_METRICS, measure)
