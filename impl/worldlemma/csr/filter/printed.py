"""CSR-ADM as printed (Eq. 5-10), for comparison. It adds noise, and its encoder collapses.

Where the paper is silent:

- ζ is an LSTM on the observations followed by Table 4's perceptron.
- The denoised causal state is one Tweedie step on ζ(o_t), given ζ(o_{t-1}) and a_{t-1}.
- Eq. 10's distance is the squared error of the diffusion model's mean prediction.
- Every loss in which ζ appears sends it a gradient, and nothing is detached.
- The denoised observation is Eq. 3's estimate, the only one that the paper gives.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma._core.errors import InputError
from worldlemma.csr.diffusion.asynchronous import (
    PAPER_DELTA,
    PAPER_MASKING,
    SCHEDULE,
    AsynchronousDiffusion,
    with_flag,
)
from worldlemma.csr.diffusion.networks import perceptron, score_network
from worldlemma.csr.diffusion.process import printed_clean_estimate, standard_normal
from worldlemma.csr.filter.model import Batch, Model, Pass, delayed, recur, some_steps
from worldlemma.csr.filter.settings import Settings
from worldlemma.csr.sensors.faults import usable

_TRANSITIONS = 64  # Table 3's batch


class PrintedModel(Model):
    """The state holds the LSTM's two vectors, the last latent, and whether there was one."""

    def __init__(self, settings: Settings, generator: torch.Generator) -> None:
        super().__init__(settings)
        self.generator = generator
        latent_dim, hidden = settings.causal_dim, settings.width

        def diffusion(dim: int, noise_std: float | None) -> AsynchronousDiffusion:
            condition_dim = latent_dim + settings.action_dim + 1
            network = score_network(
                settings.network, dim, condition_dim, hidden=hidden, components=3
            )
            model = AsynchronousDiffusion(network, loss="printed", masking=PAPER_MASKING)
            from_noise = SCHEDULE.delta(noise_std) if noise_std else PAPER_DELTA
            model.set_delta(settings.delta or from_noise)
            return model

        noise_std = float(np.mean(settings.noise_std)) if settings.noise_std else None
        self.lstm = nn.LSTM(settings.obs_dim, settings.memory_dim, batch_first=True).float()
        self.encoder = perceptron(settings.memory_dim, hidden, latent_dim).float()
        self.observation_denoiser = diffusion(latent_dim, noise_std)
        self.reward_denoiser = diffusion(1, settings.reward_noise_std or noise_std)
        self.state_sizes = [settings.memory_dim, settings.memory_dim, latent_dim, 1]
        self.feature_names = ["latent"] * latent_dim

    def forward(
        self, state: Tensor, observations: Tensor, previous_actions: Tensor, gaps: Tensor
    ) -> Pass:
        accepted = _complete(observations)
        hidden, cell, last_latent, begun = state.split(self.state_sizes, -1)
        memory, cell = recur(self.lstm, observations.float(), hidden, cell)
        features = latents = self.encoder(memory)
        denoised = observations
        if self.settings.denoise_observations:
            condition = _condition(delayed(latents, last_latent), previous_actions)
            condition = condition * delayed(torch.ones_like(latents[..., :1]), begun)
            rows = self.observation_denoiser.denoise(latents.flatten(0, 1), condition.flatten(0, 1))
            features = rows.view(latents.shape).float()
            kept = float(SCHEDULE.alpha_bar[self.observation_denoiser.delta])
            noise = standard_normal(observations, self.generator)
            denoised = printed_clean_estimate(observations * kept**0.5, kept, noise)
        state = torch.cat([memory[:, -1], cell, latents[:, -1], torch.ones_like(begun)], -1)
        return Pass(features, denoised, latents, state, denoised[..., :0], accepted)

    def anticipate(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        condition = _condition(self.latent(state), actions)
        reward = self.reward_denoiser.predict(condition)[:, 0]
        return self.observation_denoiser.predict(condition).float(), reward

    def latent(self, state: Tensor) -> Tensor:
        return state[:, 2 * self.settings.memory_dim : -1]

    def codes(self, latents: Tensor) -> Tensor:
        return latents

    def denoise_rewards(self, latents: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        return self.reward_denoiser.denoise(rewards[:, None], _condition(latents, actions))[:, 0]

    def losses(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        if not batch.observed[:, 1:].any():
            return {}
        _complete(batch.observations)
        memory, _ = self.lstm(batch.observations.float())
        rows, t = some_steps(batch.observed[:, 1:], _TRANSITIONS, generator)
        condition = _condition(self.encoder(memory[rows, t]), batch.actions[rows, t])
        following, rewards = self.encoder(memory[rows, t + 1]), batch.rewards[rows, t, None]
        terms = {
            "observation": self.observation_denoiser.loss(following, condition, generator),  # Eq. 7
            "reward": self.reward_denoiser.loss(rewards, condition, generator),  # Eq. 8
        }
        if self.settings.bisimulation:
            for name, model, outcome in (
                ("transition", self.observation_denoiser, following),  # Eq. 10a
                ("reward_model", self.reward_denoiser, rewards),  # Eq. 10b
            ):
                terms[name] = (model.predict(condition) - outcome).square().sum(-1).mean() / 2
        return terms


def _complete(observations: Tensor) -> Tensor:
    if not (present := usable(observations)).all():
        raise InputError(
            "A reading is missing, and the method as printed has no place for that. "
            "Use variant='corrected', which fills it in."
        )
    return torch.as_tensor(present)


def _condition(latents: Tensor, actions: Tensor) -> Tensor:
    return with_flag(torch.cat([latents, actions.float()], -1))
