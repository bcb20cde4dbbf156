"""Rolling an agent forward in its own model, under its policy and under random actions."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from worldlemma.audit.measures.agent import Absent, CheckedAgent
from worldlemma.audit.measures.estimate import NotMeasurable

HORIZON = 15
STARTS = 256


@dataclass(frozen=True)
class Rollout:
    """What B imagined futures of H steps earn."""

    rewards: Tensor
    """(B,): Σ_k γ^(k-1) c_1 ... c_(k-1) r_k, where c is the chance that a state is not terminal."""
    remainder: Tensor | None
    """(B,): γ^H c_1 ... c_H V(s_H), the critic's estimate of the rest. None without a critic."""


def roll_out(
    agent: CheckedAgent,
    state: Tensor,
    choose: Callable[[Tensor, int], Tensor],
    discount: float,
    seed: int,
    horizon: int = HORIZON,
) -> Rollout:
    """Imagine from `state` (B, S) with the actions `choose(state, step)`.

    Rollouts of one `seed` share the model's luck, so that they differ by their actions alone.
    """
    earned, weight = state.new_zeros(len(state)), state.new_ones(len(state))
    for step in range(horizon):
        state = agent.imagine(state, choose(state, step), seed + step)
        earned += weight * agent.reward(state)
        weight *= discount
        with suppress(Absent):
            weight *= agent.continuation(state)
    try:
        return Rollout(earned, weight * agent.value(state))
    except NotMeasurable:
        return Rollout(earned, None)


def random_actions(recorded: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """(count, A) actions without skill, of the kind of the `recorded` ones (B, A).

    A discrete choice is uniform, and a continuous one uniform over the recorded range. Several
    discrete choices side by side are drawn from the distinct ones on record.
    """
    if not len(recorded):
        raise NotMeasurable("The experience holds no two consecutive steps.")
    size = recorded.shape[1]
    if not ((recorded == 0) | (recorded == 1)).all():
        low, high = recorded.aminmax(dim=0)
        return low + (high - low) * torch.rand(count, size, generator=generator)
    choices = torch.eye(size) if size > 1 and recorded.sum(1).max() <= 1 else recorded.unique(dim=0)
    drawn: Tensor = choices[torch.randint(len(choices), (count,), generator=generator)]
    return drawn
