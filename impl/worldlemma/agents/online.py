"""The learning loop: act, update, and now and then refresh the replay.

Stored features are never stale. The front end stands still between refreshes. In a refresh it
learns, and then the replay is rebuilt from the raw episodes, which also brings in the newest steps.
Refreshes are spaced by a fraction g of the steps so far, so a run of n steps encodes about
n (1 + g) / g in all: linear, where a refresh after every episode would be quadratic.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from worldlemma._core.run_folder import RETURN_KEY
from worldlemma.agents.agent import Agent
from worldlemma.agents.experience import Transitions, overlapping
from worldlemma.agents.interaction import Interaction
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr import Episode


class OnlineLearning:
    """An agent learning from an interaction, one step at a time.

    Attributes:
        transitions: What SAC learns from. None during the warm-up, when actions are random.
    """

    def __init__(self, config: TrainConfig, world: Interaction, device: torch.device) -> None:
        self._config, self._device = config, device
        self.world, self.agent, self.step = world, Agent(config, world.spaces, device), 0
        self.transitions: Transitions | None = None
        self._random = np.random.default_rng(config.seed_for("replay"))
        self._refreshed_at = 0
        self._features = self._memory = np.zeros((1, 0), np.float32)  # until the first refresh
        world.begin()

    def advance(self) -> dict[str, float]:
        """Take one step of the task, and the updates that go with it. Returns values to log."""
        ended = self._act_at_random() if self.transitions is None else self._act()
        self.step += 1
        logged = {}
        if ended:
            logged[RETURN_KEY] = self.world.last_clean_return()
            logged["episode/length"] = self.world.finished[-1].steps
            self.world.begin()
        if self.step >= self._next_refresh():
            logged |= self._refresh()
        if self.transitions is not None:
            if ended:
                self._see_first_observation()
            for _ in range(self._updates_by(self.step) - self._updates_by(self.step - 1)):
                batch = self.transitions.sample(self._config.sac.batch_size, self._random)
                self.agent.learner.update(batch)
        return logged

    def episodes(self, step: int, span: int) -> list[Episode]:
        """The episodes that the `span` steps up to `step` belong to, as they stood then."""
        return overlapping([*self.world.finished, self.world.current()], step - span, step)

    def _act_at_random(self) -> bool:
        action = self._random.uniform(-1, 1, self.world.spaces.action_dim).astype(np.float32)
        return self.world.step(action)[1]

    def _act(self) -> bool:
        action = self.agent.choose(self._features, explore=True)
        observation, ended = self.world.step(action[0])
        stepped = self.agent.front_end.step(self._memory, observation[None], action)
        self._features, self._memory = stepped
        return ended

    def _see_first_observation(self) -> None:
        no_action = np.zeros((1, self.world.spaces.action_dim), np.float32)
        first = self.world.current().observations
        self._features, self._memory = self.agent.front_end.step(None, first, no_action)

    def _updates_by(self, step: int) -> int:
        return math.floor(max(0, step - self._config.warmup) * self._config.sac.updates_per_step)

    def _next_refresh(self) -> int:
        config, last = self._config, self._refreshed_at
        gap = max(config.refresh_every, math.ceil(config.refresh_growth * last))
        return last + gap if last else config.warmup

    def _refresh(self) -> dict[str, float]:
        new_steps = self.step - self._refreshed_at if self._refreshed_at else None
        episodes = self.episodes(self.step, self._config.sac.replay_size)
        logged = self.agent.front_end.learn(episodes, new_steps)
        self._refreshed_at = self.step
        self._rebuild_replay(episodes)
        return logged | self.agent.learner.metrics()

    def _rebuild_replay(self, episodes: list[Episode]) -> None:
        self.transitions = None  # frees the old features before the new ones are made
        encoded = self.agent.front_end.encode(episodes)
        limit = self._config.sac.replay_size
        self.transitions = Transitions(episodes, encoded, limit, self._device)
        if self._config.standardise:
            self.agent.choose_units(self.transitions.features)
            self.transitions.features = self.agent.standardised(self.transitions.features)
        self._features, self._memory = encoded[-1].features[-1:].copy(), encoded[-1].memory

    def state_dict(self) -> dict[str, Any]:
        """All that continuing needs, except the finished episodes."""
        return {
            "step": self.step,
            "episode": self.world.current()[:4],
            "learner": self.agent.learner.state_dict(),
            "front_end": self.agent.front_end.tensors(),
            "generator": self.agent.generator.get_state(),
            "random": self._random.bit_generator.state,
            "refreshed_at": self._refreshed_at,
            "features": self._features,
            "memory": self._memory,
        }

    def load_state_dict(self, state: dict[str, Any], finished: list[Episode]) -> None:
        """Continue exactly where `state_dict` was taken."""
        self.step, self._refreshed_at = state["step"], state["refreshed_at"]
        self.world.finished = finished
        same_episode = self.world.return_to(Episode(*state["episode"]))
        self.agent.learner.load_state_dict(state["learner"])
        self.agent.generator.set_state(state["generator"])
        self._random.bit_generator.state = state["random"]
        if not self._refreshed_at:
            return
        self.agent.front_end.load(state["front_end"])
        self._rebuild_replay(self.episodes(self._refreshed_at, self._config.sac.replay_size))
        self.agent.front_end.load(state["front_end"])  # as printed, encoding draws random numbers
        self._features, memory = state["features"], state["memory"]
        if memory.shape != self._memory.shape:  # an earlier release laid the memory out otherwise
            memory = self.agent.front_end.encode([self.world.current()])[0].memory
        self._memory = memory
        if not same_episode:
            self._see_first_observation()
