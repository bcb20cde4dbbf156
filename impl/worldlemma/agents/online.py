"""The learning loop: act, store, update, and now and then refresh the front end.

Stored features are never stale. The front end stands still between refreshes; in a refresh it
learns, and then every stored feature is recomputed from the raw episodes. Refreshes are spaced by
a fraction g of the steps so far, so a run of n steps recomputes about n (1 + g) / g in all:
linear, where a refresh after every episode would be quadratic.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from worldlemma.agents.agent import Agent
from worldlemma.agents.experience import (
    Array,
    Trajectory,
    Transitions,
    overlapping,
    transition_rows,
)
from worldlemma.agents.interaction import Interaction, Outcome
from worldlemma.agents.settings import TrainConfig
from worldlemma.training import RETURN_KEY


class OnlineLearning:
    """An agent learning from an interaction, one step at a time."""

    def __init__(self, config: TrainConfig, world: Interaction, device: torch.device) -> None:
        self._config, self._device = config, device
        self.world, self.agent, self.step = world, Agent(config, world.spaces, device), 0
        self._random = np.random.default_rng(config.seed_for("replay"))
        capacity = min(config.sac.replay_size, config.steps)
        sizes = (self.agent.front_end.feature_dim, world.spaces.action_dim)
        self.transitions = Transitions(capacity, *sizes)
        self._refreshed_at = 0
        self._since_refresh: list[Array] = []
        self._features = self._memory = np.zeros((1, 0), np.float32)  # until the first refresh
        world.begin()

    def advance(self) -> dict[str, float]:
        """Take one step of the task and learn from it. Returns any figures to log."""
        if self._refreshed_at:
            action = self.agent.choose(self._features, explore=True)
            outcome = self.world.step(action[0])
            self._store(action, outcome)
        else:
            size = self.world.spaces.action_dim
            outcome = self.world.step(self._random.uniform(-1, 1, size).astype(np.float32))
        self.step += 1

        figures = {}
        if outcome.ended:
            figures[RETURN_KEY] = self.world.last_clean_return()
            figures["episode/length"] = self.world.finished[-1].steps
            self.world.begin()
            self._see_first_observation()
        if self.step >= self._next_refresh():
            figures |= self._refresh()
        for _ in range(self._updates_by(self.step) - self._updates_by(self.step - 1)):
            size = self._config.sac.batch_size
            self.agent.learner.update(self.transitions.sample(size, self._random, self._device))
        return figures

    def _updates_by(self, step: int) -> int:
        return math.floor(max(0, step - self._config.warmup) * self._config.sac.updates_per_step)

    def _store(self, action: Array, outcome: Outcome) -> None:
        front_end, before = self.agent.front_end, self._features
        reward = front_end.denoise_rewards(self._memory, action, np.float32([outcome.reward]))
        self._features, self._memory = front_end.step(
            self._memory, outcome.observation[None], action
        )
        features = np.concatenate([before, self._features])
        self._since_refresh.append(transition_rows(features, action, reward, outcome.terminated))
        self.transitions.add(self._since_refresh[-1])

    def _see_first_observation(self) -> None:
        if self._refreshed_at:
            no_action = np.zeros((1, self.world.spaces.action_dim), np.float32)
            first = self.world.current().observations
            self._features, self._memory = self.agent.front_end.step(None, first, no_action)

    def _next_refresh(self) -> int:
        config, last = self._config, self._refreshed_at
        gap = max(config.refresh_every, math.ceil(config.refresh_growth * last))
        return last + gap if last else config.warmup

    def episodes(self, step: int, span: int) -> list[Trajectory]:
        """The episodes that the `span` steps up to `step` belong to, as they stood then."""
        history = [*self.world.finished, self.world.current()]
        return overlapping(history, step - span, step)

    def _refresh(self) -> dict[str, float]:
        new_steps = self.step - self._refreshed_at if self._refreshed_at else None
        replay = self.episodes(self.step, self._config.sac.replay_size)
        figures = self.agent.front_end.learn(replay, new_steps)
        self._refreshed_at, self._since_refresh = self.step, []
        self._recompute_features()
        if self.world.current().steps == 0:
            self._see_first_observation()
        return figures | self.agent.learner.metrics()

    def _recompute_features(self) -> None:
        episodes = self.episodes(self._refreshed_at, self._config.sac.replay_size)
        encoded = self.agent.front_end.encode(episodes)
        self.transitions.clear()
        for episode, (features, rewards, _) in zip(episodes, encoded, strict=True):
            rows = transition_rows(features, episode.actions, rewards, episode.terminated)
            self.transitions.add(rows)
        self._features, self._memory = encoded[-1].features[-1:], encoded[-1].memory

    def state_dict(self) -> dict[str, Any]:
        """All that continuing needs, except the finished episodes."""
        return {
            "step": self.step,
            "episode": tuple(self.world.current()),
            "learner": self.agent.learner.state_dict(),
            "front_end": self.agent.front_end.tensors(),
            "generator": self.agent.generator.get_state(),
            "random": self._random.bit_generator.state,
            "refreshed_at": self._refreshed_at,
            "since_refresh": np.array(self._since_refresh, np.float32),
            "features": self._features,
            "memory": self._memory,
        }

    def load_state_dict(self, state: dict[str, Any], finished: list[Trajectory]) -> None:
        """Continue exactly where `state_dict` was taken."""
        self.step, self._refreshed_at = state["step"], state["refreshed_at"]
        self.world.finished = finished
        same_episode = self.world.return_to(Trajectory(*state["episode"]))
        self.agent.learner.load_state_dict(state["learner"])
        self.agent.front_end.load(state["front_end"])
        self.agent.generator.set_state(state["generator"])
        self._random.bit_generator.state = state["random"]
        if self._refreshed_at:
            self._recompute_features()
            self.agent.front_end.load(state["front_end"])  # as printed, encoding draws numbers
        self._since_refresh = list(state["since_refresh"])
        for row in self._since_refresh:
            self.transitions.add(row)
        self._features, self._memory = state["features"], state["memory"]
        if not same_episode:
            self._see_first_observation()
