"""SAC's networks and its update. `losses` has the equations.

All the gradients of an update are taken at the same weights, and Adam's steps follow.
Shape letters: B batch, F features, A actions.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.agents.experience import Batch, Transitions
from worldlemma.agents.front_end import FrontEnd
from worldlemma.agents.sac.adam import Adam
from worldlemma.agents.sac.compiled import CompiledGradients
from worldlemma.agents.sac.losses import (
    LOG_STD_RANGE,
    ActorTerms,
    CriticTerms,
    Gradients,
    Networks,
)
from worldlemma.agents.sac.perceptrons import Perceptrons
from worldlemma.csr.filter.health import Health

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


class SAC:
    """The networks, their optimisers and one update. `generator` is a CPU generator.

    Attributes:
        actor: What explores and learns.
        policy: What is evaluated and kept: a running average of the actor, or the actor itself.
    """

    encoder: nn.Module | None = None
    """In a subclass, what maps features to the latents that the policy sees."""
    model: nn.Module | None = None
    """In a subclass, what maps latents and actions to the next latent's mean and standard
    deviation, and the reward."""
    actor_inputs = critic_inputs = slice(None)
    """The columns of the features that each is given."""
    trains_inputs = False
    """Whether a subclass needs the losses' gradients at the features."""

    def __init__(
        self,
        feature_dim: int,
        action_dim: int,
        config: TrainConfig,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        settings = self.settings = config.sac
        self.horizon = config.horizon_steps
        self._generator, self._action_dim, self.updates = generator, action_dim, 0

        def network(columns: slice, extra: int, outputs: int, count: int) -> Perceptrons:
            sizes = (len(range(feature_dim)[columns]) + extra, *settings.hidden, outputs)
            normalised = settings.layer_norm and count == 2
            return Perceptrons(
                sizes, count=count, normalised=normalised, generator=generator, device=device
            )

        self.actor = self.policy = network(self.actor_inputs, 0, 2 * action_dim, 1)
        self.critics, self.targets = (network(self.critic_inputs, action_dim, 1, 2) for _ in "QT")
        self.targets.weights.copy_(self.critics.weights)
        if settings.policy_rate < 1:
            self.policy = network(self.actor_inputs, 0, 2 * action_dim, 1)
            self.policy.weights.copy_(self.actor.weights)
        self.log_temperature = self.actor.weights.new_tensor(math.log(settings.initial_temperature))
        self.temperature_gradient = torch.zeros_like(self.log_temperature)
        entropy, by_size = settings.target_entropy, settings.entropy_per_action * action_dim
        self.target_entropy = by_size if entropy is None else entropy

        rate, last_layers = settings.learning_rate, 2 * (settings.hidden[-1] + 1)
        self._optimisers = (
            Adam(self.actor.weights, self.actor.gradient, rate),
            Adam(self.critics.weights, self.critics.gradient, rate, last_layers),
            Adam(self.log_temperature, self.temperature_gradient, rate),
        )
        networks = Networks(
            self.actor, self.critics, self.targets, self.actor_inputs, self.critic_inputs
        )
        kind = CompiledGradients if device.type == "cpu" else Gradients
        self.gradients = kind(networks, settings, slopes=self.trains_inputs)
        self._critic_terms: CriticTerms | None = None
        self._actor_terms: ActorTerms | None = None

    @classmethod
    def behind(
        cls,
        front_end: FrontEnd,
        action_dim: int,
        config: TrainConfig,
        generator: torch.Generator,
        device: torch.device,
    ) -> Self:
        """The learner of this front end's features."""
        return cls(front_end.feature_dim, action_dim, config, generator, device)

    @torch.inference_mode()
    def act(self, features: Tensor, *, explore: bool) -> Tensor:
        """Actions (B, A) for features (B, F): the actor's draws, or the policy's squashed mean."""
        network = self.actor if explore else self.policy
        mean, log_std = network(features[:, self.actor_inputs])[0].chunk(2, dim=1)
        if explore:
            mean = mean + log_std.clamp(*LOG_STD_RANGE).exp() * self._noise(len(mean))
        return mean.tanh()

    def health(self, observations: Tensor, features: Tensor) -> Health | None:
        """The spread and rank of a state learned from the features (B, F). SAC learns none."""
        return None

    def learn(self, replay: Transitions, random: np.random.Generator) -> None:
        """Draw a batch, and take one update on it."""
        settings = self.settings
        self.update(replay.sample(settings.batch_size, random, self.horizon, settings.discount))

    def update(self, batch: Batch) -> tuple[CriticTerms, ActorTerms | None]:
        """Take a step on the critics' loss, and when it is their turn on the other two."""
        settings, temperature = self.settings, self.log_temperature.exp()
        actor_adam, critic_adam, temperature_adam = self._optimisers
        size, acted = len(batch.rewards), None
        if self.updates % settings.actor_every == 0:
            acted = self.gradients.of_actor(batch.features, self._noise(size), temperature)
        self._critic_terms = self.gradients.of_critics(batch, self._noise(size), temperature)
        if acted is not None:
            self.temperature_gradient.copy_(-self.target_entropy - acted.log_density.mean())
            actor_adam.step()
            temperature_adam.step()
            if self.policy is not self.actor:
                self.policy.weights.lerp_(self.actor.weights, settings.policy_rate)
            self._actor_terms, self._temperature = acted, temperature
        # Behind normalised units, a value of 100 needs large last weights. Steps in proportion to
        # their size get there in hundreds of updates, whatever the rewards' scale.
        boost = 1 + self.critics.layers[-1][0].norm().item() if settings.layer_norm else 1
        critic_adam.step(boost)
        self.targets.weights.lerp_(self.critics.weights, settings.target_rate)
        self.updates += 1
        return self._critic_terms, acted

    def substitute(self, matrix: Tensor, offset: Tensor) -> None:
        """From now on, treat features x as x `matrix` + `offset` were treated."""
        for network in {self.actor, self.policy, self.critics, self.targets}:
            network.substitute(matrix, offset)

    def _noise(self, rows: int) -> Tensor:
        noise = torch.randn((rows, self._action_dim), generator=self._generator)
        return noise.to(self.log_temperature.device)

    def metrics(self) -> dict[str, float]:
        """Values from the latest update; none before the first."""
        if self._critic_terms is None or self._actor_terms is None:
            return {}
        entropy = -self._actor_terms.log_density.mean()
        objective = self._temperature * entropy + self._actor_terms.values.amin(dim=0).mean()
        return {
            "sac/actor_loss": -objective.item(),
            "sac/critic_loss": self._critic_terms.errors.square().mean().item(),
            "sac/value": self._critic_terms.values.mean().item(),
            "sac/entropy": entropy.item(),
            "sac/temperature": self.log_temperature.exp().item(),
        }

    def policy_tensors(self) -> dict[str, Tensor]:
        """The weights that acting needs, by name. They share memory with the networks."""
        return {"actor": self.policy.weights}

    def other_tensors(self) -> dict[str, Tensor]:
        """Likewise, those that only an audit needs."""
        return {"critics": self.critics.weights, "log_temperature": self.log_temperature}

    def state_dict(self) -> dict[str, Any]:
        """All that training needs to continue, except the generator's state."""
        moments = {index: adam.state for index, adam in enumerate(self._optimisers)}
        return {"weights": self._weights(), "optimiser": {"state": moments}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`."""
        for ours, stored in zip(self._weights(), state["weights"], strict=True):
            ours.copy_(stored)
        for index, moments in state["optimiser"]["state"].items():
            self._optimisers[index].load(moments)
        self.updates = int(self._optimisers[1].state["step"])

    def _weights(self) -> list[Tensor]:
        averaged = [self.policy.weights] if self.policy is not self.actor else []
        networks = (self.actor, self.critics, self.targets)
        return [*(network.weights for network in networks), self.log_temperature, *averaged]
