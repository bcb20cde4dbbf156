"""Whether the policy is stuck, uniform or blind, and whether it beats random actions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldlemma.audit.measures.estimate import (
    Estimate,
    Figures,
    NotMeasurable,
    attempt,
    attempt_each,
)
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.imagination import HORIZON, random_actions
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.sample import scored_steps
from worldlemma.audit.measures.skill import (
    deviations,
    mean_over,
    on_grid,
    over_baseline,
    require_clips,
)

_DRAWS = 8
_BINS, _DIMENSIONS = 12, 6

METRICS = {
    "top_action": Metric("Top action's share", "How often it takes its commonest discrete action."),
    "action_variety": Metric(
        "Variety of actions", "Their variance over all states, over that of random actions."
    ),
    "state_dependence": Metric(
        "Dependence on the state", "Share of the actions' variance that the state decides.", 0
    ),
    "policy_match": Metric(
        "Match with the replay", "Slope of the newest recorded actions on the policy's means.", 0
    ),
    "imagined_return": Metric("Imagined return", f"Discounted, over {HORIZON} steps of its model."),
    "random_return": Metric("Imagined random return", "The same under random actions."),
    "actor_edge": Metric(
        "Edge over random",
        "The difference of the two, in standard deviations of what random actions earn there.",
        0,
    ),
    "actor_value_edge": Metric("Edge with the critic", "The same with the last state's value.", 0),
}
_IMAGINED = ("imagined_return", "random_return", "actor_edge", "actor_value_edge")


def measure(examination: Examination) -> Readings:
    """On the replay's states, and in imagination from some of them."""
    clips = examination.sample().clips
    counted = scored_steps(clips)
    examination.checked().act(examination.states()[0], 0)  # an absent actor is the first reason
    require_clips(counted)
    mean, variance, exhibit = _moments(examination)
    decided = deviations(mean, counted).square().sum(-1)
    total = decided + variance.sum(-1)
    recorded = torch.tensor(clips.actions[~clips.is_first])
    chance = random_actions(recorded, 4096, torch.Generator().manual_seed(0)).var(0).sum()

    def top_action() -> Estimate:
        if "shares" not in exhibit:
            raise NotMeasurable("The actions are not one discrete choice.")
        return mean_over(mean[..., int(np.argmax(exhibit["shares"]))], counted).clipped(0, 1)

    figures = attempt_each(
        top_action=top_action,
        action_variety=lambda: over_baseline(
            total, chance.expand_as(total), counted, "The recorded actions are all the same."
        ),
        state_dependence=lambda: over_baseline(decided, total, counted, "It has one action."),
        policy_match=lambda: _match(examination, mean),
    )
    figures |= attempt(_IMAGINED, lambda: _in_imagination(examination))
    return Readings(figures, exhibits={"actions": exhibit})


def _moments(examination: Examination) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The mean and the variance (N, T, A) of the action in each state, and how actions spread.

    Where they come from draws, the mean's own variance is not counted twice.
    """
    states, agent = examination.states(), examination.checked()
    clips, flat = examination.sample().clips, states.flatten(0, 1)
    counted, recorded = scored_steps(clips), clips.actions[~clips.is_first]
    if (chances := agent.probabilities(flat)) is not None:
        mean = chances.cpu().double().unflatten(0, counted.shape)
        shares = {"shares": mean[counted].mean(0).tolist(), "recorded": recorded.mean(0).tolist()}
        return mean, mean * (1 - mean), shares
    draws = (
        agent.act(flat, examination.method.seed, _DRAWS).cpu().double().unflatten(1, counted.shape)
    )
    histograms = []
    for own, played in zip(
        draws[:, counted].flatten(0, 1).T[:_DIMENSIONS], recorded.T, strict=False
    ):
        edges = np.histogram_bin_edges(np.concatenate([own.numpy(), played]), _BINS)
        shares = {
            name: (np.histogram(x, edges)[0] / max(len(x), 1)).tolist()
            for name, x in (("shares", own.numpy()), ("recorded", played))
        }
        histograms.append({"edges": edges.tolist(), **shares})
    return *_unbiased_moments(draws, counted), {"dimensions": histograms}


def _unbiased_moments(draws: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """From draws (K, N, T, A). The means are shrunk to the variance of the true ones."""
    mean, variance = draws.mean(0), draws.var(0)
    centre, observed = mean[counted].mean(0), mean[counted].var(0, correction=0)
    kept = (1 - variance[counted].mean(0) / len(draws) / observed).nan_to_num(0).clamp(0, 1)
    return centre + kept.sqrt() * (mean - centre), variance


def _match(examination: Examination, mean: Tensor) -> Estimate:
    """Near 1 if this policy played the newest quarter of the replay, and 0 if it had no part."""
    clips = examination.sample().clips
    counted = scored_steps(clips).roll(-1, 1)  # the action in row t + 1 was chosen in state t
    counted[:, -1] = counted[: len(counted) * 3 // 4] = False
    require_clips(counted)
    taken = deviations(torch.tensor(clips.actions).roll(-1, 1), counted)
    meant = deviations(mean[..., : taken.shape[-1]], counted)
    flat = "The policy does not depend on the state."
    return over_baseline((taken * meant).sum(-1), meant.square().sum(-1), counted, flat)


def _in_imagination(examination: Examination) -> Figures:
    own, randoms = examination.policy_rollouts(), examination.random_rollouts()
    places, shape = examination.start_steps(), examination.sample().clips.is_first.shape

    def mean(values: Tensor) -> Estimate:
        return mean_over(*on_grid(values, places, shape))

    def edge(earned: list[Tensor]) -> Estimate:
        mine, again, first, second = (x.double() for x in earned)
        stakes = math.sqrt((first - second).square().mean() / 2)
        if stakes <= 1e-4 * first.square().mean().sqrt():
            raise NotMeasurable("In the agent's model, the actions do not change the return.")
        return mean((mine + again - first - second) / 2 / stakes)

    def with_critic() -> Estimate:
        returns = [r.rewards + r.remainder for r in own + randoms if r.remainder is not None]
        if len(returns) < 4:
            raise NotMeasurable("The agent has no critic that works on imagined states.")
        return edge(returns)

    return {
        "imagined_return": mean((own[0].rewards + own[1].rewards) / 2),
        "random_return": mean((randoms[0].rewards + randoms[1].rewards) / 2),
        **attempt_each(actor_edge=lambda: edge([r.rewards for r in own + randoms])),
        **attempt_each(actor_value_edge=with_critic),
    }


FAMILY = Family("actor", METRICS, measure)
