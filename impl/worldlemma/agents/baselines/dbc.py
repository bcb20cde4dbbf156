"""DBC, the baseline that only learns a bisimulation metric.

Zhang et al., "Learning Invariant Representations for Reinforcement Learning without
Reconstruction", as their code has it (facebookresearch/deep_bisim4control). With z = φ(o), a
Gaussian model N(μ, σ²) of the next latent z', and h Huber's function, there are three losses,
each a mean over the latent's coordinates:

    bisimulation   (h(z_i - z_j) - h(r_i - r_j) - γ sqrt((μ_i - μ_j)² + (σ_i - σ_j)²))²
    dynamics       ½ ((μ - z') / σ)² + log σ
    reward         (R(μ + σ ε) - r)²

The pairs i, j come from a shuffled batch. No gradient flows through z', or through μ and σ in the
first loss. The critics train φ too, with an Adam of their own, and the actor does not.

Departures: the encoder is a perceptron, on stacked observations and the actions between them. The
actor shares all of it, where the original shares the convolutions. SAC is this project's.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, smooth_l1_loss

from worldlemma.agents.baselines.averaging import follow
from worldlemma.agents.baselines.frames import FrameStack
from worldlemma.agents.experience import Batch, Transitions
from worldlemma.agents.sac import SAC
from worldlemma.agents.sac.perceptrons import perceptron
from worldlemma.csr.filter.health import Health, assess

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig

_LEAST_STD, _MOST_STD = 1e-4, 10.0


def front_end(observation_dim: int, action_dim: int, config: TrainConfig, _: object) -> FrameStack:
    """What the encoder sees."""
    return FrameStack(observation_dim, action_dim, config.dbc.frames)


def bisimulation_loss(
    latents: Tensor, rewards: Tensor, mean: Tensor, std: Tensor, discount: float
) -> Tensor:
    """The first loss above, pairing each row with the next. Replay batches are in random order."""
    with torch.no_grad():
        transport = ((mean - mean.roll(1, 0)).square() + (std - std.roll(1, 0)).square()).sqrt()
        target = _huber_to_next(rewards)[:, None] + discount * transport
    return mse_loss(_huber_to_next(latents), target)


def _huber_to_next(rows: Tensor) -> Tensor:
    return smooth_l1_loss(rows, rows.roll(1, 0), reduction="none")


class LatentModel(nn.Module):
    """The law of the next latent, and the reward that is read from that latent."""

    def __init__(self, latent: int, actions: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        sizes = (latent + actions, hidden, 2 * latent)
        self.dynamics = perceptron(sizes, generator, normalised=True)
        self.reward = perceptron((latent, hidden, 1), generator, normalised=True)

    def law(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """μ and σ, (B, Z)."""
        mean, spread = self.dynamics(torch.cat([latents, actions], dim=1)).chunk(2, dim=1)
        return mean, _LEAST_STD + (_MOST_STD - _LEAST_STD) * spread.sigmoid()

    def forward(self, latents: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """μ and σ, and the reward (B,) that is read from μ."""
        mean, std = self.law(latents, actions)
        return mean, std, self.reward(mean)[:, 0]


class DBC(SAC):
    """SAC on the latents of an encoder that learns with it, so the replay holds its inputs.

    `encoder` is the running average that goes with SAC's policy, and `learned` the original.
    """

    encoder: nn.Sequential
    model: LatentModel
    trains_inputs = True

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
        self.learned = perceptron((feature_dim, hidden, latent), generator)
        self.learned.append(nn.LayerNorm(latent))
        self.model = LatentModel(latent, action_dim, hidden, generator)
        self.encoder, self.target_encoder = (copy.deepcopy(self.learned) for _ in range(2))
        parts = [self.learned, self.target_encoder, self.encoder, self.model]
        self._modules = nn.ModuleList(parts).to(device)
        self._encoder_weights = list(self.learned.parameters())
        self._all_weights = [*self._encoder_weights, *self.model.parameters()]
        self._adams = (
            torch.optim.Adam(self._encoder_weights, lr=config.sac.learning_rate, fused=True),
            torch.optim.Adam(self._all_weights, lr=settings.learning_rate, fused=True),
        )
        self._losses: dict[str, Tensor] = {}

    @torch.inference_mode()
    def act(self, features: Tensor, *, explore: bool) -> Tensor:
        return super().act((self.learned if explore else self.encoder)(features), explore=explore)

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

    def learn(self, replay: Transitions, random: np.random.Generator) -> None:
        settings = self.settings
        steps = replay.draw(settings.batch_size, random)
        self.train(replay.batch(steps, self.horizon, settings.discount), replay.batch(steps))

    @torch.enable_grad()
    def train(self, batch: Batch, first_steps: Batch) -> None:
        """Update SAC on `batch`, and the model on the first step of each of its transitions."""
        latents = self.learned(batch.features)
        with torch.no_grad():
            next_latents = self.learned(first_steps.next_features)
            targets = self.target_encoder(batch.next_features)
        criticised, acted = self.update(
            batch._replace(features=latents.detach(), next_features=targets)
        )

        mean, std = self.model.law(latents, batch.actions)
        noise = torch.randn(mean.shape, generator=self._generator).to(mean.device)
        rewards, discount = first_steps.rewards, self.settings.discount
        losses = {
            "bisimulation": bisimulation_loss(latents, rewards, mean, std, discount),
            "dynamics": (0.5 * ((mean - next_latents) / std).square() + std.log()).mean(),
            "reward": mse_loss(self.model.reward(mean + std * noise)[:, 0], rewards),
        }
        total = self._weight * losses["bisimulation"] + losses["dynamics"] + losses["reward"]
        self._losses = {name: loss.detach() for name, loss in losses.items()}
        gradients = (
            torch.autograd.grad(
                latents, self._encoder_weights, criticised.slope, retain_graph=True
            ),
            torch.autograd.grad(total, self._all_weights),
        )
        for adam, own in zip(self._adams, gradients, strict=True):
            for weight, gradient in zip(self._all_weights, own, strict=False):
                weight.grad = gradient
            adam.step()
        follow(self.target_encoder, self.learned, self.settings.target_rate)
        if acted is not None:
            follow(self.encoder, self.learned, self.settings.policy_rate)

    def metrics(self) -> dict[str, float]:
        own = {f"dbc/{name}_loss": loss.item() for name, loss in self._losses.items()}
        return super().metrics() | own

    def policy_tensors(self) -> dict[str, Tensor]:
        return super().policy_tensors() | self.encoder.state_dict(prefix="encoder.")

    def other_tensors(self) -> dict[str, Tensor]:
        return super().other_tensors() | self.model.state_dict(prefix="latent_model.")

    def state_dict(self) -> dict[str, Any]:
        adams = [adam.state_dict() for adam in self._adams]
        return super().state_dict() | {"modules": self._modules.state_dict(), "adams": adams}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if "modules" not in state:  # format 1 had another latent model, so this one starts afresh
            for encoder, was in (
                (self.learned, "0.0"),
                (self.encoder, "0.0"),
                (self.target_encoder, "1"),
            ):
                encoder.load_state_dict(
                    {k: state["model"][f"{was}.{k}"] for k in encoder.state_dict()}
                )
            return
        self._modules.load_state_dict(state["modules"])
        for adam, stored in zip(self._adams, state["adams"], strict=True):
            adam.load_state_dict(stored)
