"""Soft actor-critic with a learned temperature.

Haarnoja et al., "Soft Actor-Critic Algorithms and Applications". With α the temperature,
a~ and a~' drawn from the policy at s and s', and Q̄ the averaged critics, the three losses are

    critics       ½ Σ_i (Q_i(s, a) - y)²,   y = r + γ continues (min_i Q̄_i(s', a~') - α log π(a~'))
    actor         α log π(a~) - min_i Q_i(s, a~)
    temperature   -log α (log π(a~) + target entropy)

All three gradients are taken at the same weights, and one Adam step follows. Actions lie in
[-1, 1]. Shape letters: B batch, F features, A actions.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Independent, Normal, TanhTransform, TransformedDistribution
from torch.nn.functional import softplus

from worldlemma.agents.perceptrons import Perceptrons
from worldlemma.csr.filter.health import Health

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig

_LOG_STD_RANGE = (-20.0, 2.0)


class Batch(NamedTuple):
    """B transitions."""

    features: Tensor
    actions: Tensor
    rewards: Tensor
    next_features: Tensor
    continues: Tensor
    """(B,): 0 where the episode terminated. A time limit leaves it 1: the future had value."""


class _Draw(NamedTuple):
    """Actions tanh(mean + offset) from the policy, with what their gradient needs."""

    actions: Tensor
    log_density: Tensor
    offset: Tensor
    std_is_free: Tensor
    activations: list[Tensor]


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
    next_value = next_values.amin(dim=0) - temperature * next_log_density
    return rewards + discount * continues * next_value


def squashed_normal(outputs: Tensor) -> TransformedDistribution:
    """The policy that the actor's outputs (B, 2 A) stand for. They need not be finite."""
    mean, log_std = outputs.chunk(2, dim=1)
    std = log_std.clamp(*_LOG_STD_RANGE).exp()
    # torch refuses to sample with a NaN spread, so the mean carries it into the samples.
    normal = Normal(mean + 0 * std, std.nan_to_num(1.0), validate_args=False)
    tanh = TanhTransform(cache_size=1)  # so that a draw that rounds to ±1 keeps a finite density
    return TransformedDistribution(Independent(normal, 1), [tanh], validate_args=False)


class SAC:
    """The networks, their optimiser and one update. `generator` is a CPU generator."""

    encoder: nn.Module | None = None
    """In a subclass, what maps features to the latents that the networks see."""
    model: nn.Module | None = None
    """In a subclass, what maps latents and actions to the next latent's mean and standard
    deviation, and the reward."""

    def __init__(
        self,
        feature_dim: int,
        action_dim: int,
        config: TrainConfig,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        settings = self.settings = config.sac
        self._generator = generator
        actor_sizes = (feature_dim, *settings.hidden, 2 * action_dim)
        critic_sizes = (feature_dim + action_dim, *settings.hidden, 1)
        self.actor = Perceptrons(actor_sizes, count=1, generator=generator, device=device)
        self.critics = Perceptrons(critic_sizes, count=2, generator=generator, device=device)
        self.targets = Perceptrons(critic_sizes, count=2, generator=generator, device=device)
        self.targets.weights.copy_(self.critics.weights)
        self.log_temperature = self.actor.weights.new_tensor(math.log(settings.initial_temperature))
        entropy = settings.target_entropy
        self.target_entropy = -float(action_dim) if entropy is None else entropy
        self._optimiser = torch.optim.Adam(
            [self.actor.weights, self.critics.weights, self.log_temperature],
            lr=settings.learning_rate,
            fused=True,
        )
        self._latest: dict[str, Tensor] = {}

    @torch.inference_mode()
    def act(self, features: Tensor, *, explore: bool) -> Tensor:
        """Actions (B, A) for features (B, F): drawn from the policy, or its squashed mean."""
        mean, log_std = self.actor.forward(features)[-1][0].chunk(2, dim=1)
        if explore:
            mean = mean + log_std.clamp(*_LOG_STD_RANGE).exp() * self._noise(mean)
        return mean.tanh()

    def health(self, observations: Tensor, features: Tensor) -> Health | None:
        """The spread and rank of a state learned from the features (B, F). SAC learns none."""
        return None

    def update(self, batch: Batch) -> None:
        """Take one step on all three losses."""
        self.fill_gradients(batch)
        self.apply_gradients()

    def apply_gradients(self) -> None:
        """Take Adam's step, and move the averaged critics towards the new ones."""
        self._optimiser.step()
        self.targets.weights.lerp_(self.critics.weights, self.settings.target_rate)

    @torch.inference_mode()
    def fill_gradients(self, batch: Batch) -> Tensor:
        """Set the `grad` of the actor, critics and temperature to those of their mean losses.

        Returns:
            The critic loss's gradient at `batch.features`, with which to train an encoder.
        """
        size, width = batch.features.shape
        now, later = slice(size), slice(size, None)
        temperature = self.log_temperature.exp()
        draw = self._draw(torch.cat([batch.features, batch.next_features]))

        next_pairs = torch.cat([batch.next_features, draw.actions[later]], dim=1)
        target = soft_target(
            batch.rewards,
            batch.continues,
            self.targets.forward(next_pairs)[-1][..., 0],
            draw.log_density[later],
            discount=self.settings.discount,
            temperature=temperature,
        )

        # One pass through the critics serves both losses: first the stored actions, which train
        # the critics, then the drawn ones, whose gradient only passes through to the actor.
        actions = torch.cat([batch.actions, draw.actions[now]])
        pairs = torch.cat([torch.cat([batch.features, batch.features]), actions], dim=1)
        activations = self.critics.forward(pairs)
        stored_values, drawn_values = activations[-1].chunk(2, dim=1)
        error = stored_values - target[:, None]
        first_is_lower = drawn_values[0] <= drawn_values[1]
        is_lower = torch.stack([first_is_lower, ~first_is_lower]).to(error)
        slope = torch.cat([error, -is_lower], dim=1) / size
        pair_gradient = self.critics.backward(activations, slope, learn=size)

        self._train_actor(draw, pair_gradient[later, width:], temperature / size)
        entropy = -draw.log_density[now].mean()
        self.log_temperature.grad = entropy - self.target_entropy
        self._latest = {
            "error": error,
            "value": stored_values,
            "drawn": drawn_values,
            "entropy": entropy,
            "temperature": temperature,
        }
        return pair_gradient[now, :width]

    def _draw(self, features: Tensor) -> _Draw:
        activations = self.actor.forward(features)
        mean, raw_log_std = activations[-1][0].chunk(2, dim=1)
        log_std, noise = raw_log_std.clamp(*_LOG_STD_RANGE), self._noise(mean)
        offset = log_std.exp() * noise
        unsquashed = mean + offset
        # log(1 - tanh² u) = 2 (log 2 + u - softplus 2u), which stays finite where tanh u is ±1.
        minus_log_density = 0.5 * noise * noise + log_std
        minus_log_density += 2 * (unsquashed - softplus(2 * unsquashed))
        constant = mean.shape[1] * math.log(4 * math.sqrt(2 * math.pi))
        log_density = -constant - minus_log_density.sum(dim=1)
        return _Draw(unsquashed.tanh(), log_density, offset, log_std == raw_log_std, activations)

    def _train_actor(self, draw: _Draw, action_gradient: Tensor, weight: Tensor) -> None:
        """Chain the gradient at the first drawn actions, plus `weight` ∇ log π, to the actor.

        With a = tanh u and u = mean + std ε: da/du = 1 - a², and at fixed ε, log π changes by
        2a with u and by -1 with log std.
        """
        size = len(action_gradient)
        actions = draw.actions[:size]
        at_mean = action_gradient * (1 - actions * actions) + 2 * weight * actions
        at_log_std = (at_mean * draw.offset[:size] - weight) * draw.std_is_free[:size]
        slope = torch.cat([at_mean, at_log_std], dim=1)[None]
        self.actor.backward(draw.activations, slope, learn=size)

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator).to(like.device)

    def metrics(self) -> dict[str, float]:
        """Values from the latest update; none before the first."""
        if not self._latest:
            return {}
        bonus = self._latest["temperature"] * self._latest["entropy"]
        return {
            "sac/actor_loss": -(bonus + self._latest["drawn"].amin(dim=0).mean()).item(),
            "sac/critic_loss": self._latest["error"].square().mean().item(),
            "sac/value": self._latest["value"].mean().item(),
            "sac/entropy": self._latest["entropy"].item(),
            "sac/temperature": self.log_temperature.exp().item(),
        }

    def policy_tensors(self) -> dict[str, Tensor]:
        """The weights that acting needs, by name. They share memory with the networks."""
        return {"actor": self.actor.weights}

    def other_tensors(self) -> dict[str, Tensor]:
        """Likewise, those that only an audit needs."""
        return {"critics": self.critics.weights, "log_temperature": self.log_temperature}

    def state_dict(self) -> dict[str, Any]:
        """All that training needs to continue, except the generator's state."""
        return {"weights": self._weights(), "optimiser": self._optimiser.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        for ours, stored in zip(self._weights(), state["weights"], strict=True):
            ours.copy_(stored)
        self._optimiser.load_state_dict(state["optimiser"])

    def _weights(self) -> list[Tensor]:
        networks = (self.actor, self.critics, self.targets)
        return [*(network.weights for network in networks), self.log_temperature]
