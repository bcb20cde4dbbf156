"""Whole episodes, played side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from worldlemma.audit.measures.agent import CheckedAgent, NotFinite, users_code
from worldlemma.audit.measures.encoder.given import as_function
from worldlemma.audit.measures.encoder.outputs import latent_of
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.inputs import as_float, as_tensor
from worldlemma.audit.measures.played import Episode
from worldlemma.audit.playing.observations import Array
from worldlemma.audit.playing.stage import Arrival, Stage
from worldlemma.protocols import Described, Observer, SequenceModel

_WINDOW = 32
"""The steps that an agent with `trace` and no `observe` is shown again for each action."""

Record = Callable[[int, Arrival, Array, bool], None]
"""Given a stage's number, an arrival, the action that led to it, and whether it is a first."""


class Player(Protocol):
    def __call__(
        self, arrivals: Sequence[Arrival], kept: list[int] | None
    ) -> tuple[Array, Tensor | None]:
        """Actions (B, A), and the states that they were chosen in.

        Args:
            kept: The rows of the last call whose episodes go on. None where episodes begin.
        """


def play(
    stages: Sequence[Stage], player: Player, episodes: int, steps: int, seed: int, record: Record
) -> list[Episode]:
    """At least so many episodes and steps. Each begun is finished, or short ones would prevail.

    Episode n starts from the same seed whoever plays.
    """
    played: list[Episode] = []
    while len(played) < episodes or sum(len(episode.rewards) for episode in played) < steps:
        live, kept = list(range(len(stages))), None
        seeds = [np.random.default_rng([seed, len(played) + n]).integers(2**31) for n in live]
        arrivals = [stage.reset(int(own)) for stage, own in zip(stages, seeds, strict=True)]
        begun = [Episode() for _ in live]
        for n in live:
            record(n, arrivals[n], np.zeros(stages[n].action_size, np.float32), True)
        while live:
            actions, states = player([arrivals[n] for n in live], kept)
            for row, n in enumerate(live):
                seen, arrivals[n] = arrivals[n].observation, stages[n].step(actions[row])
                state = None if states is None else states[row]
                begun[n].add(seen, state, arrivals[n].reward, arrivals[n].terminal)
                record(n, arrivals[n], actions[row], False)
            kept = [row for row, n in enumerate(live) if not arrivals[n].last]
            live = [live[row] for row in kept]
        played += begun
    return played


def random_player(stage: Stage, seed: int) -> Player:
    """One without skill."""
    random = np.random.default_rng(seed)
    return lambda arrivals, kept: (np.stack([stage.random_action(random) for _ in arrivals]), None)


class AgentPlayer:
    """Draws from an agent's policy. It raises `NotMeasurable` where the agent cannot act."""

    def __init__(self, agent: object, action_size: int, device: torch.device, seed: int) -> None:
        self._agent, self._size, self._device = agent, action_size, device
        self._checked, self._seeds = CheckedAgent(agent, action_size), np.random.default_rng(seed)
        self._actions, self._memory = torch.empty(0), list[Tensor]()
        self._hold, self._age = _hold_of(agent), 0

    def __call__(self, arrivals: Sequence[Arrival], kept: list[int] | None) -> tuple[Array, Tensor]:
        state = self.follow(arrivals, kept)
        self._age = 0 if kept is None else self._age + 1
        if self._age % self._hold:
            self._actions = self._actions[kept]
        else:
            self._actions = self._checked.act(state, int(self._seeds.integers(2**62)))[0]
        if (size := self._actions.shape[1]) != self._size:
            raise NotMeasurable(f"It has {size} actions, and the environment {self._size}.")
        return self._actions.cpu().numpy(), state

    def follow(self, arrivals: Sequence[Arrival], kept: list[int] | None) -> Tensor:
        """The states (B, S) after these arrivals."""
        agent, device, count = self._agent, self._device, len(arrivals)
        inputs = as_float(as_tensor(np.stack([each.observation for each in arrivals]))).to(device)
        beside = [each.extras for each in arrivals if each.extras is not None]
        extras = [torch.tensor(np.stack(beside), device=device)] if beside else []
        led = inputs.new_zeros(count, self._size) if kept is None else self._actions[kept]
        memory = [] if kept is None else [part[kept] for part in self._memory]
        state: Tensor | None
        with users_code(f"encoder fails on inputs of shape {tuple(inputs.shape[1:])}"):
            if isinstance(agent, Observer):
                state, carried = agent.observe(memory[0] if memory else None, led, inputs, *extras)
                self._memory = [carried]
            elif isinstance(agent, SequenceModel):
                rewards = inputs.new_tensor([each.reward for each in arrivals])
                state = self._retraced(agent, memory, [inputs, led, rewards, *extras])
            else:
                state = latent_of(as_function(agent)(inputs))[0].reshape(count, -1)
        if state is None:
            raise NotMeasurable("The agent's Trace has no state.")
        if not state.isfinite().all():
            raise NotFinite("state")
        return state.float()

    def _retraced(
        self, agent: SequenceModel, past: list[Tensor], now: list[Tensor]
    ) -> Tensor | None:
        steps = [part[:, None] for part in now]
        if past:
            steps = [torch.cat(pair, 1)[:, -_WINDOW:] for pair in zip(past, steps, strict=True)]
        self._memory = steps
        first = torch.zeros_like(steps[2], dtype=torch.bool)
        first[:, 0] = True
        extras = {"extras": steps[3]} if steps[3:] else {}
        state = agent.trace(*(part.clone() for part in steps[:3]), first, **extras).state  # type: ignore[call-arg]
        return None if state is None else state[:, -1]


def notes_on(agent: object) -> list[str]:
    """Where `AgentPlayer` does more than observe and draw."""
    hold = _hold_of(agent)
    notes = [f"Each action is held for {hold} steps, and the agent observes them all."] * (hold > 1)
    if isinstance(agent, SequenceModel) and not isinstance(agent, Observer):
        notes += [f"The agent has no `observe`, so it acts on a trace of its last {_WINDOW} steps."]
    return notes


def _hold_of(agent: object) -> int:
    interface = agent.traits.interface if isinstance(agent, Described) else None
    return interface.action_hold if interface else 1
