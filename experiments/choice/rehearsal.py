"""What one checkpoint imagines from shared starts. It needs no actor, critic or environment.

Shape letters: K plans, B starts, H steps, A actions, S state.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from experiments.choice.experience import Array
from worldlemma.protocols import (
    Clips,
    ContinuationModel,
    Decoder,
    Dynamics,
    RewardModel,
    SequenceModel,
)

STARTS, CONTEXT, HORIZON, PLANS, REDRAWN = 160, 5, 15, 16, 4
DISCOUNT, HOLD = 0.97, 0.5


class WorldModel(SequenceModel, Dynamics, Decoder, RewardModel, ContinuationModel, Protocol):
    """The parts that a rehearsal uses."""


@dataclass(frozen=True)
class Rehearsal:
    """Returns are discounted, over `HORIZON` steps, and weighted by the chance of getting there."""

    plans: Array
    """(K, B): the imagined return of each random plan. The plans of a start share their luck."""
    redrawn: Array
    """(REDRAWN, B): the same for the first few plans, with other luck."""
    reread: Array
    """(B,): the best plan's return, once the model has observed the frames that it imagined."""
    predicted: Array
    """(B,): the imagined return of the recorded actions."""
    real: Array
    """(B,): what they earned."""
    errors: Array
    """(2,): the imagined frames' mean squared error, under recorded actions and under a plan's."""
    surprise: Array
    """(): the mean KL from the posterior to the prior."""


def random_plans(count: int, steps: int, actions: int, generator: torch.Generator) -> Tensor:
    """(count, steps, actions), one-hot. A step repeats the last with chance `HOLD`, or is drawn."""
    drawn = torch.randint(actions, (count, steps), generator=generator)
    fresh = torch.rand(count, steps, generator=generator) >= HOLD
    return torch.eye(actions)[drawn.gather(1, (fresh * torch.arange(steps)).cummax(1).values)]


def discounted(rewards: Tensor, continuations: Tensor) -> Tensor:
    """Σ_k γ^(k-1) c_1 ... c_(k-1) r_k along the last axis."""
    weights = (DISCOUNT * continuations[..., :-1]).cumprod(-1)
    return rewards[..., 0] + (weights * rewards[..., 1:]).sum(-1)


@torch.no_grad()
def rehearse(model: WorldModel, clips: Clips) -> Rehearsal:
    """Observe the first `CONTEXT` steps of each clip, and imagine the other `HORIZON`.

    A clip is left out if an episode ends within its context, or later by a time limit.
    """
    assert clips.is_terminal is not None
    ended = clips.is_terminal.cumsum(1) > clips.is_terminal
    usable = ~((clips.is_first & ~ended)[:, 1:].any(1) | ended[:, CONTEXT])
    arrays = clips.observations, clips.actions, clips.rewards, clips.is_first, ~ended
    seen, actions, rewards, first, live = (torch.tensor(array[usable]) for array in arrays)
    if seen.ndim == 5:
        seen, scale = seen.movedim(-1, 2) / 255, torch.ones(())
    else:
        scale = seen.var((0, 1)).clamp(min=1e-12)
    live = live[:, CONTEXT:]

    def imagined(plan: Tensor, luck: int = 1) -> Tensor:
        torch.manual_seed(luck)
        states = [start]
        for action in plan.unbind(1):
            states.append(_given(model.imagine(states[-1], action)))
        return torch.stack(states[1:], 1)

    def worth(states: Tensor) -> Tensor:
        heads = model.predict_reward, model.predict_continuation
        return discounted(*(_given(head(states.flatten(0, 1))).view(live.shape) for head in heads))

    def frames(states: Tensor) -> Tensor:
        return torch.unflatten(_given(model.decode(states.flatten(0, 1))), 0, live.shape)

    def error(states: Tensor) -> Tensor:
        return ((frames(states) - seen[:, CONTEXT:]).square() / scale)[live].mean()

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        trace = model.trace(seen, actions, rewards, first)
        assert trace.beliefs is not None
        start, count = _given(trace.state)[:, CONTEXT - 1], len(seen)
        generator = torch.Generator().manual_seed(3)
        plans = random_plans(PLANS * count, HORIZON, actions.shape[-1], generator)
        plans = plans.unflatten(0, (PLANS, count))
        values = torch.stack([worth(imagined(plan)) for plan in plans])
        redrawn = torch.stack([worth(imagined(plan, luck=2)) for plan in plans[:REDRAWN]])
        best = plans[values.argmax(0), torch.arange(count)]
        dreamt = torch.cat([seen[:, :CONTEXT], frames(imagined(best))], 1)
        taken = torch.cat([actions[:, :CONTEXT], best], 1)
        torch.manual_seed(0)
        again = model.trace(dreamt, taken, rewards, first & (torch.arange(first.shape[1]) == 0))
        recorded = imagined(actions[:, CONTEXT:])
        parts = (
            values,
            redrawn,
            worth(_given(again.state)[:, CONTEXT:]),
            worth(recorded),
            discounted(rewards[:, CONTEXT:] * live, torch.ones(live.shape)),
            torch.stack([error(recorded), error(imagined(plans[0]))]),
            kl_divergence(*trace.beliefs).sum(-1)[:, CONTEXT:][live].mean(),
        )
    return Rehearsal(*(part.double().numpy() for part in parts))


def _given(answer: Tensor | None) -> Tensor:
    assert answer is not None, "The study needs a decoder, and reward and continuation heads."
    return answer
