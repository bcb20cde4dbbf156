"""Whether actions and rewards are stored beside the frames that they belong to.

A shift of k pairs frame t with what is stored in row t + k, so −1 means "stored one step early".
A world model would adapt to a shifted replay and hide it, so simple predictors are fitted here.
"""

from __future__ import annotations

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from worldlemma.audit.measures import regression
from worldlemma.audit.measures.estimate import Estimate, NotMeasurable, unmeasured
from worldlemma.audit.measures.family import Readings
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.sample import inputs_of
from worldlemma.audit.measures.skill import complement, deviations, over_baseline, require_clips
from worldlemma.protocols import Clips

SHIFTS = (-2, -1, 0, 1, 2)
_COMPONENTS = 24
_NEIGHBOURS = 5
_FEWEST_STEPS = 300

METRICS = {
    "action_fit": Metric(
        "Action fit",
        "Share of what is unforeseen in an action that the change into its frame reveals.",
        0,
    ),
    "action_shift": Metric("Best action shift", "The shift at which that share is highest."),
    "shifted_action_fit": Metric("Best action fit", "The share at that shift.", 0),
    "reward_fit": Metric("Reward fit", "R² of a reward from those of the most similar frames.", 0),
    "reward_shift": Metric("Best reward shift", "The shift at which that R² is highest."),
    "shifted_reward_fit": Metric("Best reward fit", "The R² at that shift.", 0),
}


def measure(clips: Clips) -> Readings:
    """The fit at each shift, for actions and for rewards."""
    readings, curves = Readings({}), {}
    for noun, fit in (("action", action_fits), ("reward", reward_fits)):
        names = f"{noun}_fit", f"{noun}_shift", f"shifted_{noun}_fit"
        try:
            fits = fit(clips)
        except NotMeasurable as error:
            readings |= Readings(unmeasured(str(error), *names))
            continue
        best = max(SHIFTS, key=lambda shift: (fits[shift].value, -abs(shift)))
        readings |= Readings(dict(zip(names, (fits[0], Estimate(best), fits[best]), strict=True)))
        curves[f"{noun}s"] = [asdict(fits[shift]) for shift in SHIFTS]
    exhibits = {"alignment": {"shifts": SHIFTS, **curves}} if curves else {}
    return readings | Readings({}, exhibits=exhibits)


def action_fits(clips: Clips) -> dict[int, Estimate]:
    """For each shift k, the partial R² of action t + k on the change from frame t − 1 to t.

    The frame and the change before, and the neighbouring actions, are accounted for first. So a
    policy that looks at the frames or repeats itself is not taken for a cause of them.
    """
    clip, step, counted = _windows(clips)
    frames, actions = _rows(clips), torch.tensor(clips.actions).double()
    if not actions.isfinite().all():
        raise NotMeasurable("The actions hold NaN or infinity.")
    change, before = (_components(x) for x in (frames - frames.roll(1, 1), frames))
    known = [before[clip, step - 1], change[clip, step - 1]]
    fits = {}
    for shift in SHIFTS:
        others = [actions[clip, step + other] for other in SHIFTS if other != shift]
        target, errors = actions[clip, step + shift], []
        for columns in ([*known, *others, change[clip, step]], [*known, *others]):
            residuals = regression.held_out_residuals(torch.cat(columns, 1), target, clip)
            errors.append(torch.zeros(counted.shape).double())
            errors[-1][clip, step] = residuals.square().sum(1)
        flat = "The actions do not vary."
        if not deviations(actions, counted).any():
            raise NotMeasurable(flat)
        fits[shift] = complement(over_baseline(errors[0], errors[1], counted, flat))
    return fits


def reward_fits(clips: Clips) -> dict[int, Estimate]:
    """For each shift k, the R² of reward t + k from the frames most like frame t."""
    clip, step, counted = _windows(clips)
    rewards = torch.tensor(clips.rewards).double()
    if not rewards.isfinite().all():
        raise NotMeasurable("The frames came without their rewards.")
    frames = _components(_rows(clips))[clip, step]
    if clips.observations.ndim == 3:
        frames = regression.standardised(frames)
    targets = torch.stack([rewards[clip, step + shift] for shift in SHIFTS], 1)
    squares = (regression.neighbour_means(frames, targets, clip, _NEIGHBOURS) - targets).square()
    fits = {}
    for shift, square in zip(SHIFTS, squares.T, strict=True):
        errors = torch.zeros(counted.shape).double()
        errors[clip, step] = square
        baseline = deviations(rewards.roll(-shift, 1), counted).square()
        fits[shift] = complement(
            over_baseline(errors, baseline, counted, "The rewards do not vary.")
        )
    return fits


def _windows(clips: Clips) -> tuple[Tensor, Tensor, Tensor]:
    """The clip and step of each frame whose shifts all lie in its episode, and their mask."""
    reach, inside = max(SHIFTS), torch.tensor(~clips.is_first)
    counted = torch.stack([inside.roll(-shift, 1) for shift in SHIFTS]).all(0)
    counted[:, : reach + 1] = counted[:, -reach:] = False
    require_clips(counted)
    if counted.sum() < _FEWEST_STEPS:
        raise NotMeasurable(f"It takes {_FEWEST_STEPS} steps that lie well inside their episodes.")
    clip, step = counted.nonzero().T
    return clip, step, counted


def _rows(clips: Clips) -> Tensor:
    """(N, T, D): the observations, flattened."""
    count = len(clips.is_first)
    rows = torch.stack([regression.flattened(inputs_of(clips, [n])[0]) for n in range(count)])
    if not np.isfinite(float(rows.sum())):
        raise NotMeasurable("The observations hold NaN or infinity.")
    return rows


def _components(rows: Tensor) -> Tensor:
    """(N, T, ·): the leading principal components of rows (N, T, D)."""
    return regression.leading_components(rows.flatten(0, 1), _COMPONENTS).view(*rows.shape[:2], -1)
