"""What the corrected and the printed model have in common.

Shape letters: B batch, T time, D observation channels, A actions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.csr.checks import Array
from worldlemma.csr.episodes import Episode
from worldlemma.csr.filter.settings import Settings


class Batch(NamedTuple):
    """`Windows` on the model's device: values in float64, actions as vectors."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    observed: Tensor
    acted: Tensor
    gaps: Tensor
    """The time before each observation, in typical steps."""


class Pass(NamedTuple):
    """A model's pass over T steps."""

    features: Tensor
    """(B, T, ·): what the agent is given."""
    denoised: Tensor
    """(B, T, D), in float64 and the observations' units."""
    latents: Tensor
    """(B, T, ·): what the reward denoiser and the distances are computed from."""
    state: Tensor
    """(B, ·): the recurrent state after the last step."""
    std: Tensor
    """(B, T, D): of each estimate. (B, T, 0) without the guard."""
    accepted: Tensor
    """(B, T, D): false where the reading was missing or a spike."""


class Quick(NamedTuple):
    """A model's `step` and `step_reward` in NumPy, as `stepping.Stepper` defines them."""

    step: Callable[..., Any]
    step_reward: Callable[..., Any]


class Model(nn.Module):
    """A recurrent model whose whole state is one row of numbers, zero at an episode's start."""

    feature_names: list[str]
    state_sizes: list[int]

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def forward(
        self, state: Tensor, observations: Tensor, previous_actions: Tensor, gaps: Tensor
    ) -> Pass:
        """Continue from `state` over float64 observations (B, T, D).

        They come with the actions before them, and the `gaps` (B, T) that `self.gaps` gives.
        """
        raise NotImplementedError

    def anticipate(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The features (B, ·) and rewards (B,) expected to follow `actions`."""
        raise NotImplementedError

    def latent(self, state: Tensor) -> Tensor:
        """The row of `Pass.latents` that goes with `state`."""
        raise NotImplementedError

    def std(self, state: Tensor) -> Tensor:
        """The standard deviation (B, D) of the latest estimate, for a model with the guard."""
        raise NotImplementedError

    def codes(self, latents: Tensor) -> Tensor:
        """Points whose Euclidean distances estimate the bisimulation metric."""
        raise NotImplementedError

    def denoise_rewards(self, latents: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        """Float64 rewards (B,), denoised given the latents and the actions taken in them."""
        raise NotImplementedError

    def losses(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        """The named terms of the training loss."""
        raise NotImplementedError

    def quick(self) -> Quick | None:
        """Its NumPy form, if it has one. Training makes that stale."""
        return None

    def with_evidence(self, state: Tensor, source: Tensor) -> Tensor:
        """`state`, given what `source` knows of the sensors beyond its own episode."""
        return state

    def second_start(self, states: Tensor) -> Tensor | None:
        """Given where some episodes ended, a better state (1, ·) to have begun them in, if any."""
        return None

    def gaps(self, elapsed: Array) -> Array:
        """Times between observations, as `forward` takes them."""
        return np.ones(elapsed.shape)

    def screened(self, observations: Array) -> Array:
        """Consecutive observations (T, D) to train on, with NaN for those that are faulty."""
        return observations

    def calibrate(self, episodes: Sequence[Episode]) -> None:
        """Fix units and noise levels, once, before the first update."""

    def identify(self, episodes: Sequence[Episode]) -> None:
        """Fit whatever is not learned by gradient descent."""

    def reweigh(self, batch: Batch, *, forget: bool) -> None:
        """Adjust to steps that no update has seen. `forget` discards earlier such evidence."""


def delayed(values: Tensor, first: Tensor | None = None) -> Tensor:
    """`values` (B, T, ·) one step later, beginning with `first` (B, ·) or zeros."""
    start = torch.zeros_like(values[:, :1]) if first is None else first[:, None]
    return start if values.shape[1] == 1 else torch.cat([start, values[:, :-1]], 1)


def recur(lstm: nn.LSTM, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The LSTM's outputs (B, T, H) and last cell (B, H).

    A single step bypasses the fused kernel, which is slower there and has no second derivative.
    """
    if inputs.shape[1] == 1:
        hidden, cell = torch.lstm_cell(inputs[:, 0], (hidden, cell), *lstm.parameters())
        return hidden[:, None], cell
    outputs, (_, cell) = lstm(inputs, (hidden[None].contiguous(), cell[None].contiguous()))
    return outputs, cell[0]


def some_steps(present: Tensor, limit: int, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Indices of up to `limit` of the places where `present` (B, T) is true, in random order."""
    places = present.nonzero()
    chosen = torch.randperm(len(places), generator=generator)[:limit]
    return places[chosen.to(places.device)].unbind(1)
