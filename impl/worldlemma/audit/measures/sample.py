"""The experience that an agent's parts are judged on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from worldlemma.audit.measures import regression
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.inputs import as_float, as_tensor
from worldlemma.protocols import Clips, EventReplay, Replay

CLIPS, LENGTH = 64, 24
EVENT_LENGTH = 8
OUTLINE = 20_000
_COMPONENTS = 32
WARM_UP = 4
"""A clip starts with an empty memory in mid-episode, so its first predictions are not scored."""


@dataclass(frozen=True, eq=False)
class ReplaySample:
    """Three draws from a replay.

    Attributes:
        clips: Spread evenly, oldest first.
        events: Clips that end on a rare reward or a terminal frame. None if there is none.
        outline: Whole episodes end to end, without their observations.
    """

    clips: Clips
    events: Clips | None = None
    outline: Clips | None = None

    @classmethod
    def draw(cls, replay: Replay, seed: int, count: int = CLIPS) -> ReplaySample:
        """`count` clips, and three quarters as many events. One seed gives one sample."""
        clips = replay.sample(count, LENGTH, seed)
        if not isinstance(replay, EventReplay):
            return cls(clips)
        return cls(
            clips, replay.sample_events(count * 3 // 4, EVENT_LENGTH, seed), replay.outline(OUTLINE)
        )

    @property
    def draws(self) -> list[Clips]:
        """Those of the three that there are."""
        return [clips for clips in (self.clips, self.outline, self.events) if clips is not None]

    @cached_property
    def mean_input(self) -> Tensor:
        """The mean frame, shaped and scaled as `encode` takes one."""
        clips = range(len(self.clips.is_first))
        return torch.stack([inputs_of(self.clips, [n])[0].mean(0) for n in clips]).mean(0)

    @cached_property
    def components(self) -> Tensor:
        """(B, ·): the leading principal components of the observations at the scored steps."""
        scored = enumerate(scored_steps(self.clips))
        rows = [regression.flattened(inputs_of(self.clips, [n])[0][kept]) for n, kept in scored]
        return regression.leading_components(torch.cat(rows), _COMPONENTS)

    @cached_property
    def usual_reward(self) -> float:
        """The commonest reward."""
        values, counts = np.unique(self.clips.rewards, return_counts=True)
        return float(values[counts.argmax()])


def inputs_of(clips: Clips, which: slice | list[int], steps: slice = slice(None)) -> Tensor:
    """Some clips' observations as an agent takes them: (N, T, C, H, W) or (N, T, D)."""
    observations = clips.observations[which][:, steps]
    flat = as_tensor(observations.reshape(-1, *observations.shape[2:]))
    return as_float(flat).view(*observations.shape[:2], *flat.shape[1:])


def require_rewards(clips: Clips) -> None:
    """Refuse clips in which an action has no finite reward."""
    if not np.isfinite(clips.rewards[~clips.is_first]).all():
        raise NotMeasurable("The frames came without finite rewards.")


def scored_steps(clips: Clips) -> Tensor:
    """(N, T): the steps that follow another of their episode, with the memory warmed up."""
    scored = torch.tensor(~clips.is_first)
    scored[:, : min(WARM_UP, scored.shape[1] - 1)] = False
    return scored
