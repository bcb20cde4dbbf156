"""CSR-ADM corrected: diffusion in observation space, where the noise is Gaussian and known.

    memory       h_t = LSTM(h_{t-1}, o_t, a_{t-1})
    clean prior  p(x_t | h_{t-1}, o_{t-1}, a_{t-1}), which must not see o_t
    estimate     x̂_t = o_t + σ² ∇ log p(o_t | ...)

A Kalman filter gives a second estimate. Each channel blends the two in the proportion that does
best on unseen steps, so a linear system is not left to a network that needs far more data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from worldlemma.csr.checks import Array
from worldlemma.csr.diffusion.asynchronous import SCHEDULE, AsynchronousDiffusion
from worldlemma.csr.diffusion.networks import perceptron, score_network
from worldlemma.csr.diffusion.process import standard_normal
from worldlemma.csr.episodes import Episode, parts
from worldlemma.csr.filter.metric import MetricLearner
from worldlemma.csr.filter.model import Batch, Model, Pass, delayed, recur, some_steps
from worldlemma.csr.filter.settings import Settings
from worldlemma.csr.linear import statespace
from worldlemma.csr.linear.kalman import KalmanPath
from worldlemma.csr.linear.noise import estimate_noise
from worldlemma.csr.units import Units

_COMPONENTS = 3
_METRIC_STEPS = 128
_EVIDENCE_HALF_LIFE = 4000  # steps


class _Recall(NamedTuple):
    """The memory's pass over (B, T) steps. Observations and actions are standardised."""

    seen: Tensor
    previous_actions: Tensor
    ages: Tensor
    memory: Tensor
    cell: Tensor
    context: Tensor
    """What the clean prior of each step is conditioned on."""


class CorrectedModel(Model):
    """The state holds the LSTM's two vectors, the last observation, the Kalman mean and the age."""

    ready: Tensor
    linear_share: Tensor
    evidence: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        obs_dim, action_dim, memory_dim = settings.obs_dim, settings.action_dim, settings.memory_dim
        hidden, situation_dim = settings.width, memory_dim + action_dim

        def diffusion(dim: int, condition_dim: int) -> AsynchronousDiffusion:
            network = score_network(
                settings.network, dim, condition_dim, hidden=hidden, components=_COMPONENTS
            )
            return AsynchronousDiffusion(network, loss=settings.objective)

        self.observation_units, self.action_units = Units(obs_dim), Units(action_dim)
        self.reward_units = Units(1)
        self.lstm = nn.LSTM(obs_dim + action_dim, memory_dim, batch_first=True).float()
        self.reward_model = perceptron(situation_dim, hidden, 1).float()
        self.observation_denoiser = self.reward_denoiser = self.kalman = self.metric = None
        if settings.denoise_observations:
            self.observation_denoiser = diffusion(obs_dim, situation_dim + obs_dim)
            if obs_dim <= statespace.MAX_CHANNELS:
                self.kalman = KalmanPath(obs_dim, action_dim)
        if settings.reward_noise_std is not None:
            self.reward_denoiser = diffusion(1, situation_dim)
        if settings.bisimulation:
            self.metric = MetricLearner(
                memory_dim, action_dim, hidden, settings.causal_dim, settings.c_t
            ).float()
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("linear_share", torch.zeros(obs_dim, dtype=torch.float64))
        self.register_buffer("evidence", torch.zeros(2, obs_dim, dtype=torch.float64))
        linear_dim = 0 if self.kalman is None else self.kalman.capacity
        self.state_sizes = [memory_dim, memory_dim, obs_dim, linear_dim, 1]
        sizes = {"observation": obs_dim, "memory": memory_dim, "causal": settings.causal_dim}
        self.feature_dim = sum(sizes[name] for name in settings.features)

    def forward(self, state: Tensor, observations: Tensor, previous_actions: Tensor) -> Pass:
        recall = self._recall(state, observations, previous_actions)
        denoised, mean = observations, state.split(self.state_sizes, -1)[3]
        if self.observation_denoiser is not None and self.ready:
            denoised = self._network_estimate(observations, recall.context)
            if self.kalman is not None:
                linear, mean = self._linear_estimate(mean, observations, recall)
                denoised = denoised + self.linear_share * (linear - denoised)
        features = [self._feature(name, denoised, recall.memory) for name in self.settings.features]
        age = (recall.ages[:, -1:] + 1).to(state)
        state = torch.cat([recall.memory[:, -1], recall.cell, recall.seen[:, -1], mean, age], -1)
        return Pass(torch.cat(features, -1), denoised, recall.memory, state)

    def anticipate(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        hidden, _, last_seen, mean, _ = state.split(self.state_sizes, -1)
        taken, units = self.action_units(actions), self.observation_units
        expected = units.restore(last_seen)
        if self.observation_denoiser is not None and self.ready:
            expected = self.observation_denoiser.predict(torch.cat([hidden, last_seen, taken], -1))
            if self.kalman is not None:
                linear = units.restore(self.kalman.predict(mean, taken))
                expected = expected + self.linear_share * (linear - expected)
        reward = self.reward_units.restore(self.reward_model(torch.cat([hidden, taken], -1)))
        return self(state, expected[:, None], actions[:, None]).features[:, 0], reward[:, 0]

    def latent(self, state: Tensor) -> Tensor:
        return state[:, : self.settings.memory_dim]

    def codes(self, latents: Tensor) -> Tensor:
        assert self.metric is not None
        unit = self.reward_units.scale * self.settings.c_r / (1 - self.settings.c_t)
        codes: Tensor = self.metric.embed(latents)
        return codes * unit

    def denoise_rewards(self, latents: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        if self.reward_denoiser is None or not self.ready:
            return rewards
        situations = torch.cat([latents, self.action_units(actions)], -1)
        return self.reward_denoiser.denoise(rewards[:, None], situations)[:, 0]

    def losses(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        recall = self._recall(self._start(batch), batch.observations, delayed(batch.actions))
        actions, terms = self.action_units(batch.actions), {}
        if self.observation_denoiser is not None:
            terms["observation"] = self.observation_denoiser.loss(
                batch.observations[batch.observed], recall.context[batch.observed], generator
            )
        if batch.acted.any():
            situations = torch.cat([recall.memory, actions], -1)[batch.acted]
            rewards = batch.rewards[batch.acted][:, None]
            predicted = self.reward_model(situations)
            terms["reward_model"] = functional.mse_loss(predicted, self.reward_units(rewards))
            if self.reward_denoiser is not None:
                terms["reward"] = self.reward_denoiser.loss(rewards, situations, generator)
        if self.metric is not None and batch.observed[:, 1:].any():
            rows, t = some_steps(batch.observed[:, 1:], _METRIC_STEPS, generator)
            memory = recall.memory
            terms |= self.metric.losses(
                memory[rows, t], actions[rows, t], memory[rows, t + 1], self.reward_model
            )
        return terms

    def calibrate(self, episodes: Sequence[Episode]) -> None:
        settings = self.settings
        observations, actions, rewards = parts(episodes)
        seen = np.concatenate(observations, dtype=np.float64)
        paid = np.concatenate(rewards, dtype=np.float64)[:, None]
        if self.observation_denoiser is not None:
            if settings.delta is not None:
                noise = np.full(settings.obs_dim, SCHEDULE.std(settings.delta))
            else:
                noise = np.array(settings.noise_std or estimate_noise(observations, actions))
            self.observation_denoiser.calibrate(
                torch.from_numpy(seen), torch.from_numpy(noise), settings.delta
            )
        if self.reward_denoiser is not None and len(paid):
            level = SCHEDULE.std(settings.delta) if settings.delta else settings.reward_noise_std
            self.reward_denoiser.calibrate(
                torch.from_numpy(paid), torch.tensor([level], dtype=torch.float64), settings.delta
            )
        self.observation_units.calibrate(seen)
        self.action_units.calibrate(np.concatenate(actions))
        self.reward_units.calibrate(paid)
        self.ready.fill_(True)

    def identify(self, episodes: Sequence[Episode]) -> None:
        if self.kalman is None or self.observation_denoiser is None:
            return

        def standard(values: Array, units: Units) -> Array:
            return np.asarray((values - units.centre.cpu().numpy()) / units.scale.cpu().numpy())

        scaled = [
            Episode(standard(seen, self.observation_units), standard(done, self.action_units), paid)
            for seen, done, paid in zip(*parts(episodes), strict=True)
        ]
        noise = (self.observation_denoiser.noise_std / self.observation_units.scale).cpu().numpy()
        self.kalman.adopt(statespace.fit_state_space(scaled, noise, self.kalman.capacity), noise)

    @torch.no_grad()
    def reweigh(self, batch: Batch, generator: torch.Generator, *, forget: bool) -> None:
        """Choose the linear share w that minimises Stein's unbiased estimate of the error.

        With linear estimate l and network estimate n of a channel,

            w = Σ [(l - n)(o - n) - σ² ∂(l - n)/∂o] / Σ (l - n)²

        needs no clean values. The network's derivative is probed along one random direction.
        """
        if self.kalman is None or self.observation_denoiser is None:
            return
        observations, noise_std = batch.observations, self.observation_denoiser.noise_std
        start = self._start(batch)
        recall = self._recall(start, observations, delayed(batch.actions))
        network = self._network_estimate(observations, recall.context)
        mean = start.split(self.state_sizes, -1)[3]
        gap = self._linear_estimate(mean, observations, recall)[0] - network
        probe = 0.05 * noise_std * standard_normal(observations, generator).sign()
        slope = (self._network_estimate(observations + probe, recall.context) - network) / probe
        linear_slope = 1 - self.kalman.shrinkage.diagonal(dim1=1, dim2=2)[recall.ages]
        benefit = gap * (observations - network) - noise_std.square() * (linear_slope - slope)
        kept = 0.0 if forget else 0.5 ** (int(batch.observed.sum()) / _EVIDENCE_HALF_LIFE)
        self.evidence.mul_(kept).add_(
            torch.stack([benefit, gap.square()])[:, batch.observed].sum(1)
        )
        self.linear_share.copy_((self.evidence[0] / self.evidence[1]).nan_to_num(0).clamp(0, 1))

    def _start(self, batch: Batch) -> Tensor:
        shape = len(batch.observed), sum(self.state_sizes)
        return batch.observed.new_zeros(shape, dtype=torch.float32)

    def _recall(self, state: Tensor, observations: Tensor, previous_actions: Tensor) -> _Recall:
        hidden, cell, last_seen, _, age = state.split(self.state_sizes, -1)
        ages = age.long() + torch.arange(observations.shape[1], device=state.device)
        ages = ages.clamp(max=statespace.HORIZON - 1)
        seen = self.observation_units(observations)
        actions = self.action_units(previous_actions) * (ages > 0)[..., None]
        memory, cell = recur(self.lstm, torch.cat([seen, actions], -1), hidden, cell)
        context = torch.cat([delayed(memory, hidden), delayed(seen, last_seen), actions], -1)
        return _Recall(seen, actions, ages, memory, cell, context)

    def _network_estimate(self, observations: Tensor, context: Tensor) -> Tensor:
        assert self.observation_denoiser is not None
        rows = self.observation_denoiser.denoise(observations.flatten(0, 1), context.flatten(0, 1))
        return rows.view(observations.shape)

    def _linear_estimate(
        self, mean: Tensor, observations: Tensor, recall: _Recall
    ) -> tuple[Tensor, Tensor]:
        assert self.kalman is not None
        change, mean = self.kalman(mean, recall.seen, recall.previous_actions, recall.ages)
        return observations + change * self.observation_units.scale, mean

    def _feature(self, name: str, denoised: Tensor, memory: Tensor) -> Tensor:
        feature: Tensor = memory
        if name == "observation":
            feature = self.observation_units(denoised)
        elif name == "causal" and self.metric is not None:
            feature = self.metric.embed(memory)
        return feature
