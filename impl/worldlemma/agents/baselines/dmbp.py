"""An online adaptation of DMBP, the baseline that only denoises.

Yang and Xu, "DMBP: Diffusion Model-Based Predictor for Robust Offline Reinforcement Learning
against State Observation Perturbations". A network predicts the noise in a diffused state from
the last few denoised states and the last action. Its loss is unrolled, with reconstructions fed
back as conditions, so that errors do not build up along an episode.

Departures:

- DMBP learns offline from clean states. Online there are none, so it takes the stored noisy
  observations for clean ones, and the policy learns from its output.
- It averages many reverse chains. That average estimates the posterior mean, which is computed
  here in one step, as x = y - s ε(y, s).
- The network is a perceptron, and the schedule is CSR-ADM's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.agents.experience import to_rows
from worldlemma.agents.front_end import FrontEnd
from worldlemma.agents.perceptrons import autograd_perceptron
from worldlemma.csr import Episode
from worldlemma.csr.diffusion.process import Schedule

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


class DMBP(FrontEnd):
    """The memory is the last `history` denoised observations, newest first."""

    network: nn.Module

    def __init__(
        self, observation_dim: int, action_dim: int, config: TrainConfig, device: torch.device
    ) -> None:
        settings = self._settings = config.dmbp
        self._noise, self.device = config.noise, device
        self.feature_dim = settings.frames * observation_dim
        self._generator = torch.Generator().manual_seed(config.seed_for("front end"))
        inputs = (settings.history + 1) * observation_dim + action_dim + 1
        sizes = (inputs, settings.hidden_dim, settings.hidden_dim, observation_dim)
        self.network = autograd_perceptron(sizes, self._generator).to(device)
        self._optimiser = torch.optim.Adam(
            self.network.parameters(), lr=settings.learning_rate, fused=True
        )
        # Denoising uses only the low steps, so only they are trained: up to twice the noise.
        schedule = Schedule()
        steps = range(1, schedule.delta(2 * config.noise) + 1)
        self._levels = torch.tensor([schedule.std(k) for k in steps])

    def _predict_noise(self, noisy: Tensor, level: Tensor, past: Tensor, actions: Tensor) -> Tensor:
        """ε (B, D) in noisy = x + level ε. The change since the last state enters in noise units,
        or the network would have to learn a gain of 1/level."""
        change = (noisy - past[:, : noisy.shape[1]]) / (level + self._noise)
        inputs = torch.cat([change, past, actions, level / self._noise], dim=1)
        return torch.as_tensor(self.network(inputs))

    def advance(
        self, memory: Tensor | None, observations: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if memory is None:  # with no past to condition on, the first observation stands
            memory = observations.repeat(1, self._settings.history)
        else:
            level = torch.full_like(observations[:, :1], self._noise)
            noise = level * self._predict_noise(observations, level, memory, actions)
            memory = torch.cat([observations - noise, memory], dim=1)[:, : memory.shape[1]]
        return memory[:, : self.feature_dim], memory

    @torch.enable_grad()
    def learn(self, episodes: Sequence[Episode], new_steps: int | None) -> dict[str, float]:
        settings = self._settings
        updates = settings.first_updates
        if new_steps is not None:
            updates = round(settings.updates_per_step * new_steps)
        windows = _Windows(episodes, settings.history, settings.unroll, self.device)
        losses = []
        for _ in range(updates):
            loss = self._unrolled_loss(*windows.sample(settings.batch_size, self._generator))
            self._optimiser.zero_grad()
            loss.backward()
            self._optimiser.step()
            losses.append(loss.detach())
        return {"dmbp/loss": torch.stack(losses).mean().item()} if losses else {}

    def _unrolled_loss(self, past: Tensor, states: Tensor, actions: Tensor, real: Tensor) -> Tensor:
        """Σ_m |ε(x_m + s ε_m, s | reconstructions before m, a) - ε_m|², over the real steps m."""
        size, unroll, _ = states.shape
        steps = torch.randint(len(self._levels), (size, 1), generator=self._generator)
        level = self._levels[steps].to(self.device)
        noise = torch.randn(states.shape, generator=self._generator).to(self.device)
        errors = []
        for m in range(unroll):
            noisy = states[:, m] + level * noise[:, m]
            predicted = self._predict_noise(noisy, level, past, actions[:, m])
            errors.append((predicted - noise[:, m]).square().mean(dim=1))
            past = torch.cat([noisy - level * predicted, past], dim=1)[:, : past.shape[1]]
        return (torch.stack(errors, dim=1) * real).sum() / real.sum()

    def tensors(self) -> dict[str, Tensor]:
        moments = {
            f"adam.{index}.{name}": value
            for index, state in self._optimiser.state_dict()["state"].items()
            for name, value in state.items()
        }
        return {**self.network.state_dict(), **moments, "generator": self._generator.get_state()}

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict({key: tensors[key] for key in self.network.state_dict()})
        self._generator.set_state(tensors["generator"])
        optimiser = self._optimiser.state_dict()
        for key in filter(lambda key: key.startswith("adam."), tensors):
            _, index, name = key.split(".")
            optimiser["state"].setdefault(int(index), {})[name] = tensors[key]
        self._optimiser.load_state_dict(optimiser)


class _Windows:
    """Stretches of experience that never cross an episode's ends."""

    def __init__(
        self, episodes: Sequence[Episode], history: int, unroll: int, device: torch.device
    ) -> None:
        rows = to_rows(episodes)
        self._states = torch.from_numpy(rows["observation"]).to(device)
        self._actions = torch.from_numpy(rows["action"]).to(device)
        sizes = torch.tensor([episode.steps + 1 for episode in episodes])
        self._ends = sizes.cumsum(0).repeat_interleave(sizes)
        self._starts = self._ends - sizes.repeat_interleave(sizes)
        self._targets = torch.from_numpy(np.flatnonzero(~rows["is_first"]))
        self._back, self._ahead = torch.arange(1, history + 1), torch.arange(unroll)

    def sample(
        self, size: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The past (B, history D), the next states (B, M, D), the actions (B, M, A) that led to
        them, and which (B, M) lie within the episode."""
        now = self._targets[torch.randint(len(self._targets), (size, 1), generator=generator)]
        before = torch.maximum(now - self._back, self._starts[now])
        real = now + self._ahead < self._ends[now]
        after = torch.where(real, now + self._ahead, now)
        past = self._states[before].flatten(1)
        return past, self._states[after], self._actions[after], real.to(past)
