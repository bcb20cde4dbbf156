"""DBC, the baseline that only learns a bisimulation metric.

Zhang et al., "Learning Invariant Representations for Reinforcement Learning without
Reconstruction". An encoder φ is trained by the critics and, on pairs from a permuted batch, by

    (|φ(o_i) - φ(o_j)|_1 - |r_i - r_j| - γ W_2(P(· | z_i, a_i), P(· | z_j, a_j)))²

where P is a learned Gaussian model of the next latent, and the target carries no gradient. The
actor does not train φ.

Departures:

- The encoder is a perceptron, not convolutional, and the reward model is given the action.
- The networks work with φ times its length. An L1 distance of one reward, spread over 50 units,
  would leave each too small for SAC to learn from.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, softplus

from worldlemma.agents.baselines.frames import FrameStack
from worldlemma.agents.perceptrons import autograd_perceptron
from worldlemma.agents.sac import SAC, Batch
from worldlemma.csr.diffusion.losses import gaussian_w2
from worldlemma.csr.filter.health import Health, assess

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


def front_end(observation_dim: int, action_dim: int, config: TrainConfig, _: object) -> FrameStack:
    """What the encoder sees."""
    return FrameStack(observation_dim, action_dim, config.dbc.frames)


def bisimulation_loss(
    latents: Tensor, rewards: Tensor, mean: Tensor, std: Tensor, discount: float
) -> Tensor:
    """The loss above, pairing each row with the next. Replay batches are in random order."""
    transport = gaussian_w2(mean, std, mean.roll(1, 0), std.roll(1, 0)).detach()
    target = (rewards - rewards.roll(1)).abs() + discount * transport
    return mse_loss((latents - latents.roll(1, 0)).abs().sum(dim=1), target)


class LatentModel(nn.Module):
    """P, and the reward."""

    def __init__(self, latent: int, actions: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        self.dynamics = autograd_perceptron((latent + actions, hidden, 2 * latent), generator)
        self.reward = autograd_perceptron((latent + actions, hidden, 1), generator)

    def forward(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next latent's mean and standard deviation (B, Z), and the reward (B,)."""
        situations = torch.cat([latents, actions], dim=1)
        mean, spread = self.dynamics(situations).chunk(2, dim=1)
        return mean, softplus(spread), self.reward(situations)[:, 0]


class DBC(SAC):
    """SAC on the latents of an encoder that learns with it, so the replay holds its inputs."""

    encoder: nn.Sequential
    model: LatentModel

    def __init__(
        self,
        feature_dim: int,
        action_dim: int,
        config: TrainConfig,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        settings = config.dbc
        latent, hidden = settings.latent_dim, settings.hidden_dim
        super().__init__(latent, action_dim, config, generator, device)
        self._weight = settings.bisimulation_weight
        self.encoder = autograd_perceptron((feature_dim, hidden, latent), generator)
        self.encoder.append(nn.LayerNorm(latent))
        self.model = LatentModel(latent, action_dim, hidden, generator)
        self._target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        learned = nn.ModuleList([self.encoder, self.model.dynamics, self.model.reward])
        self._modules = nn.ModuleList([learned, self._target_encoder]).to(device)
        self._model_optimiser = torch.optim.Adam(
            learned.parameters(), lr=settings.learning_rate, fused=True
        )
        self._losses: dict[str, Tensor] = {}

    @torch.inference_mode()
    def act(self, features: Tensor, *, explore: bool) -> Tensor:
        return super().act(self.encoder(features), explore=explore)

    @torch.no_grad()
    def health(self, observations: Tensor, features: Tensor) -> Health:
        latents = self.encoder(features).cpu().numpy()
        # Layer normalisation starts each unit at size 1, so the spread is taken per unit.
        health = assess(observations.cpu().numpy(), latents / np.sqrt(latents.shape[1]), None)
        reason = (
            f"DBC's encoder has collapsed: its spread is {health.spread:.2g} and its rank "
            f"{health.rank:.2f}, where the raw observations have rank "
            f"{health.observation_rank:.2f}. Where rewards hardly vary, a constant encoder "
            "minimises its loss. Compare with the method raw."
        )
        return replace(health, reason=reason) if health.collapsed else health

    @torch.enable_grad()
    def update(self, batch: Batch) -> None:
        latents, next_latents = (
            self.encoder(batch.features),
            self._target_encoder(batch.next_features),
        )
        encoded = batch._replace(features=latents.detach(), next_features=next_latents)
        critic_gradient = self.fill_gradients(encoded).clone()
        self.apply_gradients()

        (mean, std, rewards), size = self.model(latents, batch.actions), latents.shape[1]
        # A Gaussian's mean absolute deviation is sqrt(2 / π) of its standard deviation.
        deviation = (next_latents - mean.detach()).abs() * (torch.pi / 2) ** 0.5
        losses = {
            "bisimulation": bisimulation_loss(
                latents / size, batch.rewards, mean / size, std / size, self.settings.discount
            ),
            "dynamics": mse_loss(mean, next_latents) + mse_loss(std, deviation),
            "reward": mse_loss(rewards, batch.rewards),
        }
        total = self._weight * losses["bisimulation"] + losses["dynamics"] + losses["reward"]
        self._model_optimiser.zero_grad()
        (total + (latents * critic_gradient).sum()).backward()
        self._model_optimiser.step()
        self._losses = {name: loss.detach() for name, loss in losses.items()}
        for target, learned in zip(
            self._target_encoder.parameters(), self.encoder.parameters(), strict=True
        ):
            target.lerp_(learned.detach(), self.settings.target_rate)

    def metrics(self) -> dict[str, float]:
        own = {f"dbc/{name}_loss": loss.item() for name, loss in self._losses.items()}
        return super().metrics() | own

    def policy_tensors(self) -> dict[str, Tensor]:
        return super().policy_tensors() | self.encoder.state_dict(prefix="encoder.")

    def other_tensors(self) -> dict[str, Tensor]:
        return super().other_tensors() | self.model.state_dict(prefix="model.")

    def state_dict(self) -> dict[str, Any]:
        own = {"model": self._modules.state_dict(), "adam": self._model_optimiser.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._modules.load_state_dict(state["model"])
        self._model_optimiser.load_state_dict(state["adam"])
