"""Whether the critic agrees with the returns that the agent imagines, and with recorded ones.

A return is some discounted rewards R, and then the critic's own value of the rest. The critic
without skill is zero everywhere, and so its error is R.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from worldlemma.audit.measures.estimate import Estimate, NotMeasurable, attempt_each
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.imagination import HORIZON
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.sample import require_rewards, scored_steps
from worldlemma.audit.measures.skill import (
    by_clip,
    deviations,
    mean_over,
    on_grid,
    over_baseline,
    require_clips,
)
from worldlemma.protocols import Clips

_RECORDED_STEPS = 8
_RELIABLE = 0.3  # the correlation between two futures' returns

METRICS = {
    "critic_error": Metric(
        "Critic error",
        f"Squared error against {HORIZON} imagined steps, less their luck, over a zero critic's.",
        1,
    ),
    "critic_correlation": Metric(
        "Critic correlation", "Of its values with those returns, across states.", 0
    ),
    "recorded_critic_error": Metric(
        "Critic error on record",
        f"Against up to {_RECORDED_STEPS} recorded steps of the newer half of the replay. It "
        "includes their luck, and any difference from the policies that played them.",
        1,
    ),
    "foreseeable_critic_error": Metric(
        "Critic error on record, foreseeable",
        "The same, with the value of the rest put at what the first value leads one to expect. "
        "An end that nothing foretold then costs little.",
        1,
    ),
}


def measure(examination: Examination) -> Readings:
    """They need the discount that the critic was trained with."""
    values = examination.checked().value(examination.starts())
    if examination.traits.discount is None:
        raise NotMeasurable("The critic's discount is not known. Give it in `traits`, or --assume.")
    exhibits: dict[str, Any] = {}

    def imagined() -> Estimate:
        (first, second), returns = examination.policy_rollouts(), _imagined_returns(examination)
        exhibits["values"] = {"value": values.tolist(), "imagined": returns.mean(0).tolist()}
        # The two futures' luck is independent, so it drops out of the mean of a product.
        places, shape = examination.start_steps(), examination.sample().clips.is_first.shape
        errors, counted = on_grid((values - returns[0]) * (values - returns[1]), places, shape)
        baseline, _ = on_grid(first.rewards * second.rewards, places, shape)
        require_clips(counted)
        totals = by_clip(baseline, counted)
        if totals.mean() <= 3 * totals.std() / len(totals) ** 0.5:
            raise NotMeasurable("The imagined rewards are too small or too uneven to judge it by.")
        return over_baseline(errors, baseline, counted, "")

    figures = attempt_each(
        critic_error=imagined,
        critic_correlation=lambda: _correlation(examination, values),
        recorded_critic_error=lambda: _recorded(examination),
        foreseeable_critic_error=lambda: _recorded(examination, foreseeable=True),
    )
    return Readings(figures, exhibits=exhibits)


def _imagined_returns(examination: Examination) -> Tensor:
    """(2, B): of two independent futures of each start."""
    futures = examination.policy_rollouts()
    returns = [
        future.rewards + future.remainder for future in futures if future.remainder is not None
    ]
    if len(returns) < len(futures):
        raise NotMeasurable("The critic fails on imagined states.")
    return torch.stack(returns)


def _correlation(examination: Examination, values: Tensor) -> Estimate:
    """Pearson's, where the two futures show that some states are better than others."""
    returns, places = _imagined_returns(examination), examination.start_steps()

    def standardised(x: Tensor) -> tuple[Tensor, Tensor]:
        grid, counted = on_grid(x, places, examination.sample().clips.is_first.shape)
        centred = deviations(grid, counted)
        return centred / centred[counted].square().mean().sqrt().clamp(min=1e-300), counted

    (first, counted), (second, _) = map(standardised, returns)
    if (first * second)[counted].mean() < _RELIABLE:
        raise NotMeasurable("The imagined return hardly depends on the state.")
    products = standardised(values)[0] * standardised(returns.mean(0))[0]
    return mean_over(products, counted).clipped(-1, 1)


def _recorded(examination: Examination, *, foreseeable: bool = False) -> Estimate:
    clips, states = examination.sample().clips, examination.states()
    require_rewards(clips)
    values = examination.checked().value(states.flatten(0, 1)).view(states.shape[:2]).cpu().double()
    rewards, remainder, steps = recorded_returns(clips, values, examination.discount)
    counted = scored_steps(clips) & (steps > 0)
    counted[: len(counted) // 2] = False
    if foreseeable:
        remainder = _regressed(remainder, values, counted)
    errors = values - rewards - remainder
    if examination.traits.entropy_in_value:  # the bonus is not on record, and mostly an offset
        errors, rewards = deviations(errors, counted), deviations(rewards, counted)
    return over_baseline(errors.square(), rewards.square(), counted, "The rewards do not vary.")


def _regressed(y: Tensor, x: Tensor, counted: Tensor) -> Tensor:
    """The line in x that fits y best on the counted steps."""
    dx = deviations(x, counted)
    slope = (dx * y)[counted].sum() / dx[counted].square().sum().clamp(min=1e-300)
    return y[counted].mean() + slope * dx


def recorded_returns(
    clips: Clips, values: Tensor, discount: float, horizon: int = _RECORDED_STEPS
) -> tuple[Tensor, Tensor, Tensor]:
    """For each step (N, T): Σ_{k ≤ n} γ^(k-1) r_(t+k), then γ^n V_(t+n), and n.

    n is `horizon`, or less where the clip or the episode ends first. A terminal state has no value.
    """
    rewards, goes_on = (
        torch.tensor(clips.rewards).double(),
        torch.tensor(~clips.is_first).roll(-1, 1),
    )
    goes_on[:, -1] = False
    if clips.is_terminal is not None:
        values = values * torch.tensor(~clips.is_terminal)
        goes_on &= torch.tensor(~clips.is_terminal)
    earned, remainder, steps = torch.zeros_like(values), values, torch.zeros_like(values)
    for _ in range(horizon):
        earned = torch.where(goes_on, (rewards + discount * earned).roll(-1, 1), 0)
        remainder = torch.where(goes_on, discount * remainder.roll(-1, 1), values)
        steps = torch.where(goes_on, 1 + steps.roll(-1, 1), 0)
    return earned, remainder, steps


FAMILY = Family("critic", METRICS, measure)
