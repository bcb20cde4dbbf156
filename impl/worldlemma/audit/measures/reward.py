"""Whether the reward head does better than a constant, after seeing the frame and before."""

from __future__ import annotations

import torch
from torch import Tensor

from worldlemma.audit.measures.agent import Absent, NotFinite, absence
from worldlemma.audit.measures.estimate import (
    Estimate,
    NotMeasurable,
    attempt_each,
)
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.inputs import evenly_spaced
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.sample import require_rewards, scored_steps
from worldlemma.audit.measures.skill import FEWEST_CLIPS, complement, deviations, over_baseline

_POINTS = 400

METRICS = {
    "reward_r2": Metric("Reward R²", "Of the predicted reward, after seeing the frame.", 0),
    "imagined_reward_r2": Metric("Imagined reward R²", "The same one step ahead, unseen.", 0),
    "reward_recall": Metric(
        "Rare rewards recalled",
        "How much more it predicts at a rare reward, over how much more is.",
        0,
    ),
    "imagined_reward_recall": Metric(
        "Rare rewards imagined", "The same one step ahead, unseen.", 0
    ),
    "reward_error": Metric(
        "Reward error", "Squared error over that of predicting zero. It suits a constant reward.", 1
    ),
}


def measure(examination: Examination) -> Readings:
    """On the evenly spread clips, and on those that end on a rare reward."""
    clips = examination.sample().clips
    seen = _predicted(examination, imagined=False, events=False)
    require_rewards(clips)
    real, counted = torch.tensor(clips.rewards).double(), scored_steps(clips)

    def r_squared(imagined: bool) -> Estimate:
        unusual = int((real != examination.sample().usual_reward)[counted].sum())
        if 0 < unusual < FEWEST_CLIPS:
            raise NotMeasurable(
                f"It takes {FEWEST_CLIPS} rare rewards, and the clips have {unusual}."
            )
        errors = (_predicted(examination, imagined=imagined, events=False) - real).square()
        baseline = deviations(real, counted).square()
        return complement(over_baseline(errors, baseline, counted, "The rewards do not vary."))

    figures = attempt_each(
        reward_r2=lambda: r_squared(False),
        imagined_reward_r2=lambda: r_squared(True),
        reward_recall=lambda: _recall(examination, imagined=False),
        imagined_reward_recall=lambda: _recall(examination, imagined=True),
        reward_error=lambda: over_baseline(
            (seen - real).square(), real.square(), counted, "Every reward is zero."
        ),
    )
    shown = evenly_spaced(int(counted.sum()), _POINTS)
    points = {"real": real[counted][shown].tolist(), "predicted": seen[counted][shown].tolist()}
    return Readings(figures, exhibits={"rewards": points} if len(shown) else {})


def _predicted(examination: Examination, *, imagined: bool, events: bool) -> Tensor:
    """(N, T), in float64 on the CPU."""
    along = examination.along_events() if events else examination.along_clips()
    if imagined or along.reward is None:
        states = examination.one_step_ahead if imagined else examination.states
        if along.state is None and not imagined:
            raise Absent(absence("reward head"))
        found = states(events=events)
        return (
            examination.checked().reward(found.flatten(0, 1)).view(found.shape[:2]).cpu().double()
        )
    if not along.reward.isfinite().all():
        raise NotFinite("reward head")
    return along.reward.cpu().double()


def _recall(examination: Examination, *, imagined: bool) -> Estimate:
    """Σ sign(r − u) (r̂ − û) / Σ |r − u| over the rare rewards r.

    u is the usual reward, and û the mean prediction where it is earned. A constant scores 0.
    """
    sample = examination.sample()
    predicted = _predicted(examination, imagined=imagined, events=True)[:, -1:]
    assert sample.events is not None
    excess = torch.tensor(sample.events.rewards[:, -1:]).double() - sample.usual_reward
    rare = (excess != 0) & excess.isfinite() & torch.tensor(~sample.events.is_first[:, -1:])
    usual = scored_steps(sample.clips) & torch.tensor(sample.clips.rewards == sample.usual_reward)
    if usual.sum() < scored_steps(sample.clips).sum() / 2:
        raise NotMeasurable("Most steps differ in their rewards, so none is rare.")
    if rare.sum() < FEWEST_CLIPS:
        raise NotMeasurable(
            f"It takes {FEWEST_CLIPS} rare rewards, and there are {int(rare.sum())}."
        )
    level = _predicted(examination, imagined=imagined, events=False)[usual].mean()
    return over_baseline(excess.sign() * (predicted - level), excess.abs(), rare, "")


FAMILY = Family("reward", METRICS, measure)
