"""What the policy really earns in an environment, beside what its model imagines."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import signal
from torch import Tensor

from worldlemma.audit.measures.estimate import (
    Figures,
    NotMeasurable,
    attempt,
    signed_mean,
    signed_ratio,
    unmeasured,
)
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.family import Family, Readings
from worldlemma.audit.measures.film import as_strip, column_names
from worldlemma.audit.measures.imagination import HORIZON, STARTS, roll_out
from worldlemma.audit.measures.inputs import as_float, as_tensor, evenly_spaced
from worldlemma.audit.measures.metric import Metric
from worldlemma.audit.measures.played import Episode

_FRAMES, _COLUMNS = 10, 3

METRICS = {
    "real_return": Metric("Real return", "Of whole episodes, played with draws of its policy."),
    "real_random_return": Metric("Real random return", "The same under random actions."),
    "real_ahead": Metric(
        f"Real return over {HORIZON} steps", "Discounted, from states that it reached in play."
    ),
    "imagined_ahead": Metric("Imagined from the same states", "The same in its own model."),
    "optimism": Metric("Optimism", "The imagined less the real. A true model has 0."),
}
_AHEAD = ("real_ahead", "imagined_ahead", "optimism")


def measure(examination: Examination) -> Readings:
    """Episodes are the independent samples."""
    if (played := examination.played) is None:
        raise NotMeasurable("The checkpoint was not played. Name an environment with --env.")
    figures: Figures = {"real_random_return": signed_mean(played.random_returns)}
    if played.failure is not None:
        return Readings(figures | unmeasured(played.failure, "real_return", *_AHEAD))
    episodes = sorted(played.episodes, key=lambda episode: episode.total)
    figures["real_return"] = signed_mean([episode.total for episode in episodes])
    figures |= attempt(_AHEAD, lambda: _ahead(examination, played.episodes))
    shown = _exhibit(examination, episodes[len(episodes) // 2]) | {"episodes": len(episodes)}
    return Readings(figures, exhibits={"episode": shown})


def returns_ahead(episode: Episode, discount: float, horizon: int) -> NDArray[np.float64]:
    """Σ_{k < horizon} γ^k r_(t+k) for each action t. NaN where a time limit hides some of them."""
    rewards = np.array(episode.rewards + [0.0 if episode.terminal else np.nan] * (horizon - 1))
    return np.correlate(rewards, discount ** np.arange(horizon))


def _ahead(examination: Examination, episodes: list[Episode]) -> Figures:
    """Each start stands for the steps until the next, so that every step counts alike."""
    starts, real, weights, owners = [], [], [], []
    for number, episode in enumerate(episodes):
        ahead = returns_ahead(episode, examination.discount, HORIZON)
        for moment in (m for m in episode.moments if np.isfinite(ahead[m.step])):
            starts.append(moment.state)
            real.append(ahead[moment.step])
            weights.append(episode.stride)
            owners.append(number)
    if not starts:
        raise NotMeasurable(f"A time limit ends every episode within {HORIZON} steps.")
    agent, seed = examination.checked(), examination.method.seed + 3000
    # At random, since evenly spaced ones could all fall on one step of equally long episodes.
    chosen = np.random.default_rng(seed).permutation(len(starts))[: 4 * STARTS]
    states = torch.stack([starts[n] for n in chosen]).to(examination.device)

    def choose(state: Tensor, step: int) -> Tensor:
        return agent.act(state, seed + 500 + step)[0]

    imagined = roll_out(agent, states, choose, examination.discount, seed).rewards.cpu().numpy()
    owner = np.unique(np.array(owners)[chosen], return_inverse=True)[1]
    weight, earned = np.array(weights)[chosen], np.array(real)[chosen]
    return {
        name: signed_ratio(np.bincount(owner, weight * values), np.bincount(owner, weight))
        for name, values in zip(_AHEAD, (earned, imagined, imagined - earned), strict=True)
    }


def _exhibit(examination: Examination, episode: Episode) -> dict[str, Any]:
    """The episode of median return: what the agent saw, what it earned and what it expected."""
    steps = [moment.step for moment in episode.moments]
    seen = as_float(as_tensor(np.stack([moment.observation for moment in episode.moments])))
    earned = np.cumsum([0, *episode.rewards])
    shown: dict[str, Any] = {
        "return": episode.total,
        "length": len(episode.rewards),
        "terminal": episode.terminal,
        "steps": steps,
        "earned": earned[[*steps, -1]].tolist(),
    }
    if seen.ndim == 4:
        picked = evenly_spaced(len(steps), _FRAMES)
        shown |= {"strip": as_strip(seen[picked]), "strip_steps": [steps[n] for n in picked]}
    else:
        names = column_names(examination, seen.shape[1])
        varied = sorted(seen.var(0, correction=0).argsort(descending=True)[:_COLUMNS].tolist())
        shown["columns"] = {names[column]: seen[:, column].tolist() for column in varied}
    with suppress(NotMeasurable):
        states = torch.stack([moment.state for moment in episode.moments]).to(examination.device)
        values = examination.checked().value(states).cpu().double().numpy()
        shown |= {"value": values.tolist(), "to_go": _to_go(episode, examination.discount)[steps]}
        shown["to_go"] = shown["to_go"].tolist()
    return shown


def _to_go(episode: Episode, discount: float) -> NDArray[np.float64]:
    """The discounted return after each step. NaN where a time limit hides a twentieth of it."""
    ahead = signal.lfilter([1], [1, -discount], episode.rewards[::-1])[::-1]
    hidden = discount ** np.arange(len(ahead), 0, -1) * (not episode.terminal)
    return np.where(hidden < 0.05, ahead, np.nan)


FAMILY = Family("actor", METRICS, measure)
