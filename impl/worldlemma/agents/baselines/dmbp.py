"""DMBP, the baseline that only denoises: as published, and adapted to learn without clean states.

Yang and Xu, "DMBP: Diffusion Model-Based Predictor for Robust Offline Reinforcement Learning
against State Observation Perturbations", as their code has it (zhyang2226/DMBP). A network predicts
the noise ε in a diffused state from the last few denoised states and the last action. Its loss is
unrolled, with estimates fed back as conditions, so that errors do not build up along an episode.

Everything is written for u = x + s ε, which is their diffused state over sqrt(ᾱ), with
s² = (1 - ᾱ) / ᾱ. The network is a perceptron, where theirs is a temporal U-Net.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.agents.baselines.averaging import follow
from worldlemma.agents.experience import to_rows
from worldlemma.agents.front_end import FrontEnd
from worldlemma.agents.sac.perceptrons import perceptron
from worldlemma.csr import Episode

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


_TRAINED_STEPS, _CHAINS, _LONGEST_GRADIENT, _AVERAGE_RATE = 10, 50, 10.0, 0.01


def noise_levels() -> Tensor:
    """s at each of the 100 steps of their schedule."""
    steps = torch.arange(1, 101, dtype=torch.float64)
    betas = torch.exp(-24.552 / (steps + 3.0651) - 3.1702)
    return (1 / (1 - betas).cumprod(0) - 1).sqrt().float()


class DMBP(FrontEnd):
    """The online adaptation. The memory is the last `history` denoised observations, newest first.

    It takes the stored noisy observations for clean ones, so what it learns to remove is noise on
    top of theirs, and it can remove at most half of a reading's error. It gives the posterior mean
    in one step, x = u - s ε(u, s), which is what an average of reverse chains estimates.
    """

    network: nn.Module
    is_refitted = True

    def __init__(
        self, observation_dim: int, action_dim: int, config: TrainConfig, device: torch.device
    ) -> None:
        settings = self._settings = config.dmbp
        self._noise, self.device = config.noise, device
        self.feature_dim = settings.frames * observation_dim
        self._generator = torch.Generator().manual_seed(config.seed_for("front end"))
        inputs = (settings.history + 1) * observation_dim + action_dim + 1
        sizes = (inputs, settings.hidden_dim, settings.hidden_dim, observation_dim)
        self.network = self._learned = perceptron(sizes, self._generator).to(device)
        self._optimiser = torch.optim.Adam(
            self._learned.parameters(), lr=settings.learning_rate, fused=True
        )
        # They train the first ten steps, which reach noise of 0.17. Heavier noise needs more.
        levels = noise_levels()
        self._start = settings.start or int((levels - config.noise).abs().argmin()) + 1
        self._levels = levels[: max(_TRAINED_STEPS, self._start)]

    def _predict_noise(
        self, network: nn.Module, noisy: Tensor, level: Tensor, past: Tensor, actions: Tensor
    ) -> Tensor:
        """ε (B, D) in noisy = x + level ε. The change since the last state enters in noise units,
        or the network would have to learn a gain of 1/level."""
        change = (noisy - past[:, : noisy.shape[1]]) / (level + self._noise)
        inputs = torch.cat([change, past, actions, level / self._noise], dim=1)
        return torch.as_tensor(network(inputs))

    def _denoised(self, readings: Tensor, past: Tensor, actions: Tensor) -> Tensor:
        level = torch.full_like(readings[:, :1], self._noise)
        return readings - level * self._predict_noise(self.network, readings, level, past, actions)

    def advance(
        self, memory: Tensor | None, observations: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if memory is None:  # with no past to condition on, the first observation stands
            memory = observations.repeat(1, self._settings.history)
        else:
            denoised = self._denoised(observations, memory, actions)
            memory = torch.cat([denoised, memory], dim=1)[:, : memory.shape[1]]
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
            nn.utils.clip_grad_norm_(self._learned.parameters(), _LONGEST_GRADIENT)
            self._optimiser.step()
            if self.network is not self._learned:
                follow(self.network, self._learned, _AVERAGE_RATE)
            losses.append(loss.detach())
        return {"dmbp/loss": torch.stack(losses).mean().item()} if losses else {}

    def _unrolled_loss(self, past: Tensor, states: Tensor, actions: Tensor, real: Tensor) -> Tensor:
        """Σ_m m |ε(x_m + s ε_m, s | estimates before m, a) - ε_m|², over the real steps m ≥ 1."""
        size, unroll, _ = states.shape
        steps = torch.randint(len(self._levels), (size, 1), generator=self._generator)
        level = self._levels[steps].to(self.device)
        noise = torch.randn(states.shape, generator=self._generator).to(self.device)
        errors = []
        for m in range(unroll):
            noisy = states[:, m] + level * noise[:, m]
            predicted = self._predict_noise(self._learned, noisy, level, past, actions[:, m])
            errors.append((m + 1) * (predicted - noise[:, m]).square().mean(dim=1))
            estimate = noisy - level * predicted
            if self._settings.feedback == "code":
                estimate = states[:, m] * (1 + level**2).sqrt() - level * predicted
            past = torch.cat([estimate, past], dim=1)[:, : past.shape[1]]
        return (torch.stack(errors, dim=1) * real).sum() / size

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


class CleanDMBP(DMBP):
    """As published. It and the policy learn from clean states, and meet noise only when evaluated.

    A running average of the network denoises, by the mean of 50 reverse chains. Their draws are
    fixed, in opposite pairs, so that the same readings always give the same estimate.
    """

    is_refitted = False

    def __init__(
        self, observation_dim: int, action_dim: int, config: TrainConfig, device: torch.device
    ) -> None:
        super().__init__(observation_dim, action_dim, config, device)
        self.network = copy.deepcopy(self._learned)
        draws = torch.randn((self._start, _CHAINS // 2, observation_dim), generator=self._generator)
        self._draws = torch.cat([draws, -draws], dim=1)
        self._states = _LatestStates(observation_dim, config.dmbp.frames)

    def in_training(self) -> FrontEnd:
        return self._states

    def _denoised(self, readings: Tensor, past: Tensor, actions: Tensor) -> Tensor:
        chains, past, actions = (x.repeat_interleave(_CHAINS, 0) for x in (readings, past, actions))
        levels, draws = [0.0, *self._levels.tolist()], self._draws.to(readings)
        for step in range(self._start, 0, -1):
            level, lower = levels[step], levels[step - 1]
            given = torch.full_like(chains[:, :1], level)
            noise = self._predict_noise(self.network, chains, given, past, actions)
            removed = 1 - (lower / level) ** 2  # the share of the noise's variance
            fresh = draws[step - 1].repeat(len(readings), 1)
            chains = chains - removed * level * noise + lower * removed**0.5 * fresh
        return chains.view(len(readings), _CHAINS, -1).mean(dim=1)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self._learned.state_dict(prefix="learned.")

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        super().load(tensors)
        names = self._learned.state_dict()
        self._learned.load_state_dict({name: tensors[f"learned.{name}"] for name in names})


class _LatestStates(FrontEnd):
    """The features that DMBP would give if it left every observation as it is."""

    def __init__(self, observation_dim: int, frames: int) -> None:
        self._frames, self.feature_dim = frames, frames * observation_dim

    def advance(
        self, memory: Tensor | None, observations: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        past = observations.repeat(1, self._frames) if memory is None else memory
        states = torch.cat([observations, past], dim=1)[:, : self.feature_dim]
        return states, states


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
