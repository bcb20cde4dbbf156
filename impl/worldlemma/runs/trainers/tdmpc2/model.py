"""TD-MPC2's model: deterministic, without a memory and without a decoder.

A state is the latent z, and then the reward r(z, a) of the step that led to it: TD-MPC2's reward
belongs to a latent and an action, not to the latent that they reach.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Normal

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import Gaussian, Stack
from worldlemma.dreamer.layers import MLP, Norm, symexp
from worldlemma.dreamer.policy import BoundedNormal, Control
from worldlemma.protocols import Trace, Traits

SIDE, STRIDES = 64, (2, 2, 2, 1)
"""Of a frame, and of the encoder's convolutions, which have no padding."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Everything about the model but its weights."""

    observation: int
    """The entries of a vector, or the channels of the stacked frames."""
    actions: int
    latent: int
    simplex: int
    """The latent is a softmax within each group of this many entries."""
    convolutions: tuple[tuple[int, int], ...]
    """Each one's channels and kernel. Empty for vectors."""
    encoder: Stack | None
    dynamics: Stack
    reward: Stack
    termination: Stack | None
    policy: Stack
    critic: Stack
    critics: int
    bins: int
    bin_range: tuple[float, float]
    log_deviations: tuple[float, float]


class _Latent(MLP):
    """Units of which the last has no activation."""

    def __init__(self, inputs: int, stack: Stack) -> None:
        super().__init__(inputs, stack)
        last = self.units[-1].get_submodule("norm")
        assert isinstance(last, Norm)
        last.style = replace(stack.style, activation="none")


class LatentModel(nn.Module):
    """The parts that `protocols` describes. Its weights are left for a load to fill."""

    def __init__(self, shape: Shape, traits: Traits) -> None:
        super().__init__()
        self.shape, self.traits = shape, traits
        pair = shape.latent + shape.actions
        self.encoder: nn.Module = (
            _Latent(shape.observation, shape.encoder) if shape.encoder else _convolutions(shape)
        )
        self.dynamics = _Latent(pair, shape.dynamics)
        self.reward_head = MLP(pair, shape.reward, shape.bins)
        self.termination_head = shape.termination and MLP(shape.latent, shape.termination, 1)
        self.actor = MLP(shape.latent, shape.policy, 2 * shape.actions)
        self.critics = nn.ModuleList(
            MLP(pair, shape.critic, shape.bins) for _ in range(shape.critics)
        )

    def encode(self, inputs: Tensor) -> Tensor:
        """Vectors (B, D), or stacked frames (B, C, 64, 64) in [0, 1], to the latent (B, Z).

        The trainer first shifts each frame at random by up to 3 pixels, which is left out.
        """
        size, images = self.shape.observation, bool(self.shape.convolutions)
        if (given := tuple(inputs.shape[1:])) != (wanted := (size, SIDE, SIDE)[: 1 + 2 * images]):
            kind = f"{size // 3} frames stacked along the channels" if images else "its task's"
            raise InputError(
                f"This model takes inputs of shape {wanted}, not {given}. Use observations "
                f"as it was trained on: {kind}."
            )
        return self._simplices(self.encoder(inputs - 0.5 if images else inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """The same as `encode`."""
        return self.encode(inputs)

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        """The latent, which depends on nothing but the input."""
        return self.encode(inputs)

    @torch.no_grad()
    def trace(self, inputs: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor) -> Trace:
        """The prior and the reward come from the step before. A first step has neither to give."""
        latents = self.encode(inputs.flatten(0, 1)).unflatten(0, is_first.shape)
        first = is_first.bool()[..., None]
        if first.all():  # frames alone may come without actions
            actions = latents.new_zeros(*is_first.shape, self.shape.actions)
        prior, reward = self._follow(latents.roll(1, 1), actions.masked_fill(first, 0))
        reward = reward.masked_fill(first, 0)
        return Trace(
            context=latents[..., :0],
            posterior=latents,
            prior=torch.where(first, latents, prior),
            reward=reward[..., 0],
            state=torch.cat([latents, reward], -1),
        )

    def observe(
        self, memory: Tensor | None, action: Tensor, inputs: Tensor, extras: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The state after `inputs`. The memory is the latent, which the next reward needs."""
        latent = self.encode(inputs)
        reward = latent[:, :1] * 0 if memory is None else self._reward(self._pair(memory, action))
        return torch.cat([latent, reward], -1), latent

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        """The state (B, S) that follows `action` (B, A)."""
        return torch.cat(self._follow(state[:, :-1], action), -1)

    def predict_reward(self, state: Tensor) -> Tensor:
        """What was expected of the action that led to each state, before its result was seen."""
        return state[:, -1]

    def predict_continuation(self, state: Tensor) -> Tensor | None:
        """The probability that each state is not terminal. None unless it trained as episodic."""
        if not self.termination_head:
            return None
        return torch.sigmoid(-self.termination_head(state[:, :-1])[:, 0])

    def policy(self, state: Tensor) -> Distribution:
        """The policy that seeds the planner's search: the tanh of a normal draw."""
        mean, raw = self.actor(state[:, :-1]).chunk(2, -1)
        low, high = self.shape.log_deviations
        deviation = torch.exp(low + (high - low) * (raw.tanh() + 1) / 2)
        control = Control(self.shape.actions, Gaussian(), "tanh")
        return BoundedNormal(Normal(mean, deviation, validate_args=False), control)

    def value(self, state: Tensor) -> Tensor:
        """The mean over all critics of Q(z, a), at the policy's median action.

        The trainer averages two critics that it draws at random, which has the same expectation.
        """
        latent = state[:, :-1]
        pair = self._pair(latent, self.actor(latent)[:, : self.shape.actions].tanh())
        return torch.stack([self._expected(critic(pair)) for critic in self.critics]).mean(0)

    def _follow(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        pair = self._pair(latent, action)
        return self._simplices(self.dynamics(pair)), self._reward(pair)

    def _reward(self, pair: Tensor) -> Tensor:
        return self._expected(self.reward_head(pair))[..., None]

    def _pair(self, latent: Tensor, action: Tensor) -> Tensor:
        if action.shape[-1] != self.shape.actions:
            raise InputError(
                f"This model takes {self.shape.actions} action values a step, and the "
                f"experience has {action.shape[-1]}. Use episodes from the same environment."
            )
        return torch.cat([latent, action], -1)

    def _simplices(self, logits: Tensor) -> Tensor:
        return torch.unflatten(logits, -1, (-1, self.shape.simplex)).softmax(-1).flatten(-2)

    def _expected(self, logits: Tensor) -> Tensor:
        """The bins are evenly spaced in symlog space, and averaged there."""
        bins = torch.linspace(*self.shape.bin_range, self.shape.bins, device="cpu").to(logits)
        return symexp(logits.softmax(-1) @ bins)


def _convolutions(shape: Shape) -> nn.Sequential:
    layers: list[nn.Module] = []
    inputs = shape.observation
    for (channels, kernel), stride in zip(shape.convolutions, STRIDES, strict=True):
        layers += [nn.Conv2d(inputs, channels, kernel, stride), nn.ReLU()]
        inputs = channels
    return nn.Sequential(*layers[:-1], nn.Flatten())
