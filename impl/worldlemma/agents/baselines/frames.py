"""The baselines that learn no state: the raw observation, and a stack of the latest ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from worldlemma.agents.front_end import FrontEnd

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


class FrameStack(FrontEnd):
    """The last `frames` observations, newest first, with the actions between them.

    Before an episode's start, its first observation repeats and the actions are zero.
    """

    def __init__(self, observation_dim: int, action_dim: int, frames: int) -> None:
        self._frames = frames
        self.feature_dim = frames * observation_dim + (frames - 1) * action_dim

    def advance(
        self, memory: Tensor | None, observations: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        frame = torch.cat([observations, actions], dim=1)
        frames = frame.repeat(1, self._frames) if memory is None else torch.cat([frame, memory], 1)
        return frames[:, : self.feature_dim], frames[:, : self.feature_dim]


def raw(observation_dim: int, action_dim: int, *_: object) -> FrameStack:
    """The front end of the method "raw"."""
    return FrameStack(observation_dim, action_dim, 1)


def stacked(observation_dim: int, action_dim: int, config: TrainConfig, _: object) -> FrameStack:
    """The front end of the method "stack"."""
    return FrameStack(observation_dim, action_dim, config.frames)
