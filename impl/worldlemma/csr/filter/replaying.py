"""Running a model over whole stored episodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from worldlemma.csr.checks import Array, float_like, no_overflow
from worldlemma.csr.episodes import Episode
from worldlemma.csr.filter.corrected import CorrectedModel
from worldlemma.csr.filter.model import Model

_EPISODES_AT_ONCE = 512
_STEPS_AT_ONCE = 8192


class Replayed(NamedTuple):
    """An episode as the filter sees it now."""

    features: Array
    """(T, feature_dim), one row to an observation."""
    denoised: Array
    """(T, D)"""
    rewards: Array
    """Denoised, one to an action."""
    state: torch.Tensor
    """(state_dim,): the recurrent state after the last observation."""
    latents: Array
    """(T, ·): the memory, or ζ(o) in the paper's variant."""
    std: Array | None
    """(T, D): the standard deviation of each estimate. None for a filter without the guard."""
    accepted: Array
    """(T, D): false where the reading was missing or a spike, so that the estimate fills it in."""


@torch.no_grad()
def replay_episodes(
    model: Model, episodes: Sequence[Episode], start: torch.Tensor | None = None
) -> list[Replayed]:
    """Filter checked episodes of any lengths, in time proportional to their steps.

    Each begins in the state `start` (1, ·), by default the initial one.
    """
    order = sorted(range(len(episodes)), key=lambda i: -len(episodes[i].observations))
    results: dict[int, Replayed] = {}
    for first in range(0, len(order), _EPISODES_AT_ONCE):
        group = order[first : first + _EPISODES_AT_ONCE]
        results.update(
            zip(group, _replay_sorted(model, [episodes[i] for i in group], start), strict=True)
        )
    return [results[i] for i in range(len(episodes))]


@torch.no_grad()
def representation(
    model: Model, remembering: Model, episodes: Sequence[Episode]
) -> tuple[Array, Array, Array | None]:
    """The observations, latents and codes that `assess` takes. `remembering` has the codes."""
    latents = np.concatenate([each.latents for each in replay_episodes(model, episodes)])
    codes = None
    if isinstance(remembering, CorrectedModel) and remembering.metric is not None:
        codes = (
            remembering.metric.embed(torch.from_numpy(latents).to(remembering.ready.device))
            .cpu()
            .numpy()
        )
    observations = np.concatenate([model.screened(each.observations) for each in episodes])
    return observations, latents, codes


def _replay_sorted(
    model: Model, episodes: Sequence[Episode], first: torch.Tensor | None
) -> list[Replayed]:
    """Longest episode first. The batch loses rows as episodes end, so nothing is padded."""
    device = next(model.parameters()).device
    lengths = np.array([len(episode.observations) for episode in episodes])
    offsets = np.cumsum(lengths) - lengths

    def joined(parts: Sequence[Array]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts, dtype=np.float64)).to(device)

    observations = joined([episode.observations for episode in episodes])
    # One spare row after the last action keeps actions and rewards in line with the observations.
    spare = [len(episode.observations) - len(episode.actions) for episode in episodes]
    pairs = list(zip(episodes, spare, strict=True))
    actions = joined([np.pad(each.actions, ((0, extra), (0, 0))) for each, extra in pairs])
    rewards = joined([np.pad(each.rewards, (0, extra)) for each, extra in pairs])
    gaps = joined([model.gaps(episode.elapsed) for episode in episodes])

    state = observations.new_zeros(len(episodes), sum(model.state_sizes), dtype=torch.float32)
    if first is not None:
        state[:] = first
    columns: list[Array] = []
    start = 0
    while rows := int((lengths > start).sum()):
        stop = min(lengths[rows - 1], start + max(1, _STEPS_AT_ONCE // rows))
        places = offsets[:rows, None] + np.arange(start, stop)
        steps = torch.from_numpy(places).to(device)
        # At an episode's first step the previous action is another's, and the model ignores it.
        features, denoised, latents, state[:rows], std, accepted = model(
            state[:rows], observations[steps], actions[steps - 1], gaps[steps]
        )
        flat = steps.flatten()
        paid = model.denoise_rewards(latents.flatten(0, 1), actions[flat], rewards[flat])
        found = [
            x.cpu().numpy()
            for x in (features, denoised, paid.view(steps.shape), latents, std, accepted)
        ]
        columns = columns or [np.empty((len(rewards), *x.shape[2:]), x.dtype) for x in found]
        for column, values in zip(columns, found, strict=True):
            column[places] = values
        start = stop

    no_overflow(*columns)
    split = [np.split(column, offsets[1:]) for column in columns]
    return [
        Replayed(
            features,
            float_like(denoised, episode.observations),
            float_like(paid[: len(episode.rewards)], episode.rewards),
            last,
            latents,
            float_like(std, episode.observations) if std.size else None,
            accepted,
        )
        for episode, last, features, denoised, paid, latents, std, accepted in zip(
            episodes, state, *split, strict=True
        )
    ]
