"""SAC's losses, and their gradients by autograd.

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications". With α the temperature,
a~ and a~' drawn from the policy at s and s', and Q̄ the averaged critics, the three losses are

    critics       ½ Σ_i (Q_i(s, a) - y)²,   y = r + γ continues (min_i Q̄_i(s', a~') - α log π(a~'))
    actor         α log π(a~) - min_i Q_i(s, a~)
    temperature   -log α (log π(a~) + target entropy)

With `sac.bootstrap=mean`, y has the mean of the Q̄_i in place of their minimum.
Actions lie in [-1, 1]. Shape letters: B batch, F features, A actions.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Independent, Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import softplus

from worldlemma.agents.experience import Batch
from worldlemma.agents.sac.perceptrons import Perceptrons

if TYPE_CHECKING:
    from worldlemma.agents.settings import SACSettings

LOG_STD_RANGE = (-20.0, 2.0)


class Networks(NamedTuple):
    """SAC's networks, and which columns of the features each is given."""

    actor: Perceptrons
    critics: Perceptrons
    targets: Perceptrons
    actor_inputs: slice
    critic_inputs: slice


class CriticTerms(NamedTuple):
    """What the critics' loss was made of."""

    values: Tensor
    """(2, B)"""
    errors: Tensor
    """(2, B): the values less y."""
    slope: Tensor | None
    """The loss's gradient at the critics' columns of the features, if asked for."""


class ActorTerms(NamedTuple):
    """Likewise, the actor's."""

    values: Tensor
    """(2, B), of the drawn actions."""
    log_density: Tensor
    """(B,)"""
    slope: Tensor | None
    """The gradient at the actor's own inputs, with the critics' inputs held still."""


def soft_target(
    rewards: Tensor,
    continues: Tensor,
    next_values: Tensor,
    next_log_density: Tensor,
    *,
    discount: float,
    temperature: float | Tensor,
) -> Tensor:
    """y (B,) above, from each averaged critic's value (2, B) of the next state and action."""
    next_value = torch.minimum(*next_values) - temperature * next_log_density
    return torch.addcmul(rewards, continues, next_value, value=discount)


def squashed_normal(outputs: Tensor) -> TransformedDistribution:
    """The policy that the actor's outputs (B, 2 A) stand for. They need not be finite."""
    mean, log_std = outputs.chunk(2, dim=1)
    std = log_std.clamp(*LOG_STD_RANGE).exp()
    # torch refuses to sample with a NaN spread, so the mean carries it into the samples.
    normal = Normal(mean + 0 * std, std.nan_to_num(1.0), validate_args=False)
    tanh = TanhTransform(cache_size=1)  # so that a draw that rounds to ±1 keeps a finite density
    return TransformedDistribution(Independent(normal, 1), [tanh], validate_args=False)


def draw(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The policy's actions (B, A) for standard normal `noise`, and their log density (B,)."""
    mean, log_std = outputs.chunk(2, dim=1)
    log_std = log_std.clamp(*LOG_STD_RANGE)
    raw = mean + log_std.exp() * noise
    # log(1 - tanh² u) = 2 (log 2 + u - softplus 2u), which stays finite where tanh u is ±1.
    surprise = 0.5 * noise * noise + log_std + 2 * (raw - softplus(2 * raw))
    return raw.tanh(), -(surprise + math.log(4 * math.sqrt(2 * math.pi))).sum(dim=1)


class Gradients:
    """Fills the networks' `gradient` with that of their mean losses, on any device.

    With `slopes` it also gives the gradients at the features, with which to train an encoder.
    """

    def __init__(self, networks: Networks, settings: SACSettings, *, slopes: bool) -> None:
        self._networks, self._settings, self._slopes = networks, settings, slopes

    @torch.enable_grad()
    def of_critics(self, batch: Batch, noise: Tensor, temperature: Tensor) -> CriticTerms:
        """`noise` (B, A) draws the next actions."""
        actor, critics, targets, for_actor, for_critics = self._networks
        actions, log_density = draw(actor(batch.next_features[:, for_actor])[0], noise)
        following = targets(torch.cat([batch.next_features[:, for_critics], actions], dim=1))
        target = self._target(batch, following[..., 0], log_density, temperature)
        weights, inputs = _leaves(critics.weights, batch.features[:, for_critics])
        values = critics(torch.cat([inputs, batch.actions], dim=1), weights)[..., 0]
        errors = values - target
        slope = self._fill(critics, errors.square().mean(), weights, inputs)
        return CriticTerms(values.detach(), errors.detach(), slope)

    @torch.enable_grad()
    def of_actor(self, features: Tensor, noise: Tensor, temperature: Tensor) -> ActorTerms:
        """`noise` (B, A) draws the actions."""
        actor, critics, _, for_actor, for_critics = self._networks
        weights, inputs = _leaves(actor.weights, features[:, for_actor])
        actions, log_density = draw(actor(inputs, weights)[0], noise)
        values = critics(torch.cat([features[:, for_critics], actions], dim=1))[..., 0]
        loss = (temperature * log_density - values.amin(dim=0)).mean()
        slope = self._fill(actor, loss, weights, inputs)
        return ActorTerms(values.detach(), log_density.detach(), slope)

    def _target(
        self, batch: Batch, values: Tensor, log_density: Tensor, temperature: Tensor
    ) -> Tensor:
        if self._settings.bootstrap == "mean":
            values = values.mean(dim=0).expand_as(values)
        given = batch.rewards, batch.continues, values, log_density
        return soft_target(*given, discount=self._settings.discount, temperature=temperature)

    def _fill(
        self, network: Perceptrons, loss: Tensor, weights: Tensor, inputs: Tensor
    ) -> Tensor | None:
        gradient, *slope = torch.autograd.grad(loss, [weights, *[inputs] * self._slopes])
        network.gradient.copy_(gradient)
        return slope[0] if slope else None


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in tensors]
