"""The distributions over actions that DreamerV3's trainers make of an actor's outputs.

Shape letters: B batch, A action values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    Distribution,
    Independent,
    Normal,
    OneHotCategorical,
)

from worldlemma.dreamer.architecture import Gaussian
from worldlemma.dreamer.layers import mixed_softmax, normal_parameters


@dataclass(frozen=True)
class Choice:
    """One of `size` actions, coded one-hot."""

    size: int
    unimix: float = 0.0


@dataclass(frozen=True)
class Control:
    """`size` continuous values."""

    size: int
    gaussian: Gaussian
    bound: Literal["none", "truncate", "tanh"] = "none"
    """Whether the normal is conditioned on [-1, 1], or its draws are squashed into that."""
    clip: float = 0.0
    """If positive, draws are then cut to this magnitude."""


Action = Choice | Control


def output_sizes(actions: Sequence[Action]) -> list[int]:
    """How many of the actor's outputs each part of the action takes."""
    return [part.size * (2 if isinstance(part, Control) else 1) for part in actions]


def action_distribution(outputs: Tensor, actions: Sequence[Action]) -> Distribution:
    """A `Categorical` for one choice, and otherwise a distribution whose draws are (B, A).

    Outputs that are not finite are let through, so that an audit can report them.
    """
    parts: list[Distribution] = []
    for part, own in zip(actions, outputs.split(output_sizes(actions), -1), strict=True):
        if isinstance(part, Control):
            parts.append(_continuous(own, part))
        else:
            kind = Categorical if len(actions) == 1 else OneHotCategorical
            parts.append(kind(mixed_softmax(own, part.unimix), validate_args=False))
    return parts[0] if len(parts) == 1 else Joined(parts)


def _continuous(outputs: Tensor, control: Control) -> Distribution:
    normal = Normal(*normal_parameters(outputs, control.gaussian), validate_args=False)
    if control.bound == "none" and not control.clip:
        return Independent(normal, 1, validate_args=False)
    return BoundedNormal(normal, control)


class _Sampled(Distribution):
    """A distribution over (B, A) that offers draws and no density."""

    def __init__(self, batch_shape: torch.Size, size: int) -> None:
        super().__init__(batch_shape, torch.Size([size]), validate_args=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{(*self.batch_shape, *self.event_shape)}"


class BoundedNormal(_Sampled):
    """Draws of `normal`, kept within the bounds of `control`."""

    def __init__(self, normal: Normal, control: Control) -> None:
        super().__init__(normal.batch_shape[:-1], control.size)
        self.normal, self.control = normal, control

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        mean, deviation = self.normal.loc, self.normal.scale
        shape = (*sample_shape, *mean.shape)  # drawn on the CPU, to be the same on any device
        if self.control.bound == "truncate":
            cumulative: Callable[[Tensor], Tensor] = torch.special.ndtr
            low, high = cumulative((-1 - mean) / deviation), cumulative((1 - mean) / deviation)
            levels = low.lerp(high, torch.rand(shape, device="cpu").to(mean))
            draws: Tensor = (mean + deviation * torch.special.ndtri(levels)).clamp(-1, 1)
        else:
            draws = mean + deviation * torch.randn(shape, device="cpu").to(mean)
            draws = draws.tanh() if self.control.bound == "tanh" else draws
        return draws.clamp(-clip, clip) if (clip := self.control.clip) else draws


class Joined(_Sampled):
    """Independent `parts` of an action, whose draws lie side by side."""

    def __init__(self, parts: Sequence[Distribution]) -> None:
        super().__init__(parts[0].batch_shape, sum(part.event_shape[0] for part in parts))
        self.parts = tuple(parts)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.cat([part.sample(torch.Size(sample_shape)) for part in self.parts], -1)
