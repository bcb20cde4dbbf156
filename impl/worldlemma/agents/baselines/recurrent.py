"""Recurrent SAC, whose memories are trained end to end by SAC's own losses.

Ni, Eysenbach and Salakhutdinov, "Recurrent Model-Free RL Can Be a Strong Baseline for Many
POMDPs". The actor and the critics each have an LSTM, which reads the observation and the action
before it, and they see the present input beside its output. Training unrolls both over clips.

A clip begins with empty memories, so unless it begins an episode its first steps only fill them.
Shape letters: C clips, T steps in a clip, B batch, X inputs, H units of a memory.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from worldlemma.agents.baselines.averaging import follow
from worldlemma.agents.experience import Batch, Rows, Transitions, to_rows
from worldlemma.agents.front_end import FrontEnd, units_of
from worldlemma.agents.sac import SAC
from worldlemma.agents.sac.perceptrons import initialise, perceptron
from worldlemma.csr import Episode

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


class Memory(nn.Module):
    """An embedding of the inputs, and an LSTM."""

    def __init__(self, inputs: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.embedding = perceptron((inputs, (width + 1) // 2), generator).append(nn.ReLU())
        self.lstm = nn.LSTM((width + 1) // 2, width, batch_first=True, device="meta")
        initialise(self.lstm.to_empty(device="cpu").parameters(), width, generator)

    def forward(self, clips: Tensor) -> Tensor:
        """The outputs (C, T, H) for inputs (C, T, X), from an empty memory."""
        return torch.as_tensor(self.lstm(self.embedding(clips))[0])

    def step(self, inputs: Tensor, output: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """One step of `forward`, in operations that every mode of differentiation supports."""
        from_inputs, from_output, *biases = self.lstm.parameters()
        gates = self.embedding(inputs) @ from_inputs.T + output @ from_output.T + sum(biases)
        enter, keep, news, show = gates.chunk(4, dim=1)
        cell = keep.sigmoid() * cell + enter.sigmoid() * news.tanh()
        return show.sigmoid() * cell.tanh(), cell


class _Pair(nn.Module):
    """The two memories, and the units in which they read."""

    centre: Tensor
    scale: Tensor

    def __init__(self, inputs: int, width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.actor, self.critics = (Memory(inputs, width, generator) for _ in range(2))
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))


class Memories(FrontEnd):
    """Its features are the actor's memory, the standardised input, and the critics' memory.

    It holds the running average that goes with SAC's policy. `in_training` gives the original.
    """

    network: _Pair
    learns_state = learns_with_policy = True

    def __init__(
        self, observation_dim: int, action_dim: int, config: TrainConfig, device: torch.device
    ) -> None:
        self.width, inputs = config.recurrent.memory_dim, observation_dim + action_dim
        self.feature_dim, self.device = inputs + 2 * self.width, device
        self._standardises = config.standardise
        generator = torch.Generator().manual_seed(config.seed_for("front end"))
        self.network = _Pair(inputs, self.width, generator).to(device)
        self._learning = copy.deepcopy(self)

    def in_training(self) -> Memories:
        return self._learning

    def advance(
        self, memory: Tensor | None, observations: Tensor, actions: Tensor
    ) -> tuple[Tensor, Tensor]:
        pair = self.network
        inputs = (torch.cat([observations, actions], dim=1) - pair.centre) / pair.scale
        if memory is None:
            memory = inputs.new_zeros(len(inputs), 4 * self.width)
        states = memory.chunk(4, dim=1)
        own, theirs = pair.actor.step(inputs, *states[:2]), pair.critics.step(inputs, *states[2:])
        return torch.cat([own[0], inputs, theirs[0]], dim=1), torch.cat([*own, *theirs], dim=1)

    def learn(self, episodes: Sequence[Episode], new_steps: int | None) -> dict[str, float]:
        if self._standardises:
            rows = to_rows(episodes)
            centre, scale = units_of(np.hstack([rows["observation"], rows["action"]]))
            for pair in (self.network, self._learning.network):
                pair.centre.copy_(torch.from_numpy(centre))
                pair.scale.copy_(torch.from_numpy(scale))
        return {}

    def tensors(self) -> dict[str, Tensor]:
        return self._both().state_dict()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self._both().load_state_dict(tensors)

    def _both(self) -> nn.Module:
        return nn.ModuleDict({"policy": self.network, "learning": self._learning.network})


class Clips(NamedTuple):
    """Stretches of episodes, and the B steps in them that are learned from."""

    rows: Rows
    """(C, T). Past an episode's end, its last row repeats."""
    clip: Rows
    """(B,)"""
    time: Rows
    """(B,): where in its clip each step arrives."""


def draw_clips(replay: Transitions, config: TrainConfig, random: np.random.Generator) -> Clips:
    """Place a window of `length` steps at random around each of some drawn steps.

    A clip is that window with `burn_in` steps before it, and room for the horizon after it.
    """
    settings = config.recurrent
    count, length, burn_in = settings.clips, settings.length, settings.burn_in
    drawn, place = replay.draw(count, random), random.integers(length, size=count)
    starts = replay.walk(drawn, -(burn_in + length))[np.arange(count), burn_in + place + 1]
    rows = replay.walk(starts, burn_in + length + config.horizon_steps - 1)
    opens = (rows == drawn[:, None]).argmax(axis=1) - place
    within = np.arange(1, rows.shape[1]) - opens[:, None]
    is_choice = (rows[:, 1:] != rows[:, :-1]) & replay.opens_action(rows[:, 1:])
    clip, time = np.nonzero((within >= 0) & (within < length) & is_choice)
    chosen = np.resize(random.permutation(len(clip)), config.sac.batch_size)
    return Clips(rows, clip[chosen], time[chosen] + 1)


class RecurrentSAC(SAC):
    """SAC that also trains its front end. Of the stored features, it reads only the inputs."""

    trains_inputs = True

    def __init__(
        self,
        front_end: Memories,
        action_dim: int,
        config: TrainConfig,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        width = front_end.width
        self.actor_inputs, self.critic_inputs = slice(-width), slice(width, None)
        super().__init__(front_end.feature_dim, action_dim, config, generator, device)
        self._config, self._width = config, width
        self._averaged, self.memories = front_end.network, front_end.in_training().network
        self.target_memory = copy.deepcopy(self.memories.critics)
        self._memory_adam = torch.optim.Adam(
            self.memories.parameters(), lr=config.recurrent.learning_rate, fused=True
        )

    @classmethod
    def behind(cls, front_end: FrontEnd, *others: Any) -> Self:
        assert isinstance(front_end, Memories)
        return cls(front_end, *others)

    @torch.enable_grad()
    def learn(self, replay: Transitions, random: np.random.Generator) -> None:
        settings, width, device = self.settings, self._width, self.log_temperature.device
        rows, clip, time = draw_clips(replay, self._config, random)
        steps = rows[clip, time]
        last = replay.ahead(steps, self.horizon, settings.discount)[0]
        now, later = (
            torch.from_numpy(clip * rows.shape[1] + index).to(device)
            for index in (time - 1, (rows[clip] == last[:, None]).argmax(axis=1))
        )
        inputs = torch.from_numpy(replay.features[rows, width:-width]).to(device)
        with torch.set_grad_enabled(self.updates % settings.actor_every == 0):
            own = self.memories.actor(inputs).flatten(0, 1)
        theirs = self.memories.critics(inputs).flatten(0, 1)
        with torch.no_grad():
            plain, target = inputs.flatten(0, 1), self.target_memory(inputs).flatten(0, 1)
            _, actions, rewards, _, continues = replay.batch(steps, self.horizon, settings.discount)
            features = torch.cat([own[now], plain[now], theirs[now]], dim=1)
            following = torch.cat([own[later], plain[later], target[later]], dim=1)

        criticised, acted = self.update(Batch(features, actions, rewards, following, continues))
        assert criticised.slope is not None
        outputs, slopes = [theirs[now]], [criticised.slope[:, -width:]]
        if acted is not None and acted.slope is not None:
            outputs, slopes = [*outputs, own[now]], [*slopes, acted.slope[:, :width]]
        self._memory_adam.zero_grad()
        torch.autograd.backward(outputs, slopes)
        self._memory_adam.step()
        follow(self.target_memory, self.memories.critics, settings.target_rate)
        if acted is not None:
            follow(self._averaged, self.memories, settings.policy_rate)

    def state_dict(self) -> dict[str, Any]:
        own = {"target": self.target_memory.state_dict(), "adam": self._memory_adam.state_dict()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.target_memory.load_state_dict(state["target"])
        self._memory_adam.load_state_dict(state["adam"])
