"""The paper's baselines: one-step, reconstruction and reward error (Figure 2)."""

from __future__ import annotations

from worldlemma.audit.measures.estimate import Unmeasured
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings, on_track

METRICS = on_track(
    "as printed",
    one_step_mse=("One-step MSE", "Mean squared difference between prior and posterior latents."),
    reconstruction_mse=("Reconstruction MSE", "Mean squared error of the decoded input."),
    reward_mae=("Reward MAE", "Mean absolute error of the predicted reward."),
)


def measure(examination: Examination) -> Readings:
    """The errors of the agent's pass over the clips."""
    filtered = examination.filtered
    if isinstance(filtered, Unmeasured):
        return Readings(dict.fromkeys(METRICS, filtered))
    return Readings(filtered.figures)


FAMILY = Family(METRICS, measure)
