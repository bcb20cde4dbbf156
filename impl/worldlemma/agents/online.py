"""The learning loop: act, update, and now and then refresh the replay.

The environments step in rounds, so that one call of the policy and one of the front end serve all.
Each round's features join the replay at once.

Stored features are never stale, because the front end stands still between refreshes. In a refresh
it learns, and the replay is then rebuilt from the raw episodes. Refreshes are spaced by a fraction
g of the steps so far, so a run of n steps encodes about n (1 + g) / g in all: linear, where a
refresh after every episode would be quadratic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from worldlemma._core.run_folder import RETURN_KEY
from worldlemma.agents.agent import Agent
from worldlemma.agents.experience import Transitions
from worldlemma.agents.interaction import Interaction, Outcome
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr import Episode

_STATE_FORMAT = 2
_MATCHED_STEPS = 8192  # on which the features before and after a refresh are compared


class OnlineLearning:
    """An agent learning from an interaction, one step at a time.

    Attributes:
        transitions: What SAC learns from. None during the warm-up, when actions are random.
    """

    def __init__(self, config: TrainConfig, world: Interaction, device: torch.device) -> None:
        self._config, self._device, self._count = config, device, config.environments
        self.world, self.agent, self.step = world, Agent(config, world.spaces, device), 0
        self._front_end = self.agent.front_end.in_training()
        self.transitions: Transitions | None = None
        self._random = np.random.default_rng(config.seed_for("replay"))
        self._refreshed_at = self._encoded_at = 0
        self._memory = np.zeros((self._count, 0), np.float32)  # until the first refresh
        self._actions = np.zeros((self._count, world.spaces.action_dim), np.float32)
        self._outcomes: list[Outcome] = []  # of the round so far
        for environment in world.environments:
            environment.begin()

    def advance(self) -> dict[str, float]:
        """Take one step of the task, and any updates that are due. Returns values to log."""
        if not (turn := len(self._outcomes)):
            self._choose_actions()
        environment, logged = self.world.environments[turn], {}
        self._outcomes.append(environment.step(self._actions[turn]))
        self.step += 1
        if self._outcomes[-1].ended:
            logged[RETURN_KEY] = environment.last_clean_return()
            logged["episode/length"] = environment.finished[-1].steps
            environment.begin()
        return logged | self._end_round() if turn + 1 == self._count else logged

    def episodes(self, step: int, span: int) -> list[Episode]:
        """The episodes that the `span` steps up to `step` belong to, as they stood then."""
        return list(chain(*self.world.episodes(step - span, step)))

    def _choose_actions(self) -> None:
        config, hold = self._config, self._config.action_repeat
        if self.transitions is None:
            reach, hold = config.warmup_scale, hold * config.warmup_hold
            new = self._random.uniform(-reach, reach, self._actions.shape).astype(np.float32)
        else:
            inputs = self.transitions.features[self.transitions.latest]
            new = self.agent.choose(inputs, explore=True)
        ages = np.array([[each.age] for each in self.world.environments])
        self._actions = np.where(ages % hold, self._actions, new)

    def _end_round(self) -> dict[str, float]:
        outcomes, self._outcomes, logged = self._outcomes, [], {}
        self._record(outcomes)
        if self.step >= self._next_refresh():
            logged = self._refresh()
        if self.transitions is not None:
            self._restart([index for index, outcome in enumerate(outcomes) if outcome.ended])
            for _ in range(self._updates_by(self.step) - self._updates_by(self.step - self._count)):
                self.agent.learner.learn(self.transitions, self._random)
            if logged or self.step % self._config.refresh_every < self._count:
                logged |= self.agent.learner.metrics()
        return logged

    def _record(self, outcomes: Sequence[Outcome]) -> None:
        if self.transitions is None:
            return
        seen, rewards, terminated, _ = (
            np.array(x, np.float32) for x in zip(*outcomes, strict=True)
        )
        rewards = self._front_end.rewards(self._memory, self._actions, rewards)
        features, self._memory = self._front_end.step(self._memory, seen, self._actions)
        inputs = self.agent.standardised(features)
        self.transitions.extend(inputs, self._actions, rewards, 1 - terminated)

    def _restart(self, indices: list[int]) -> None:
        """Show the front end the first observation of these environments' new episodes."""
        if indices and self.transitions is not None:
            first = np.array([self.world.environments[i].first_observation for i in indices])
            features, memory = self._front_end.step(None, first, 0 * self._actions[indices])
            self._memory[indices] = memory
            self.transitions.begin(np.array(indices), self.agent.standardised(features))

    def _updates_by(self, step: int) -> int:
        return math.floor(max(0, step - self._config.warmup) * self._config.sac.updates_per_step)

    def _next_refresh(self) -> int:
        config, last = self._config, self._refreshed_at
        gap = max(config.refresh_every, math.ceil(config.refresh_growth * last))
        return last + gap if last else config.warmup - config.warmup % self._count

    def _refresh(self) -> dict[str, float]:
        new_steps = self.step - self._refreshed_at if self._refreshed_at else None
        logged = self.agent.front_end.learn(self._oldest_first(), new_steps)
        before = None
        if self.transitions is not None and self._config.realign and self._front_end.is_refitted:
            before = self.transitions.features[self.transitions.recent(_MATCHED_STEPS)]
        self._refreshed_at = self._encoded_at = self.step
        replay = self._rebuild_replay()
        if before is not None:
            self.agent.realign(replay.features[replay.recent(len(before))], before)
        return logged

    def _oldest_first(self) -> list[Episode]:
        """The replay's episodes, cut so that the steps since the last refresh come last."""
        start = self.step - self._config.sac.replay_size
        seen = self.episodes(self._refreshed_at, self._refreshed_at - start)
        fresh, count = [], min(self.step - self._refreshed_at, self.step - start) // self._count
        for first, *others in self.world.episodes(max(self._refreshed_at, start), self.step):
            old = max(0, first.steps + sum(episode.steps for episode in others) - max(count, 1))
            fresh += [first.cut(old, first.steps + 1)._replace(terminated=first.terminated)]
            fresh += others
        return [*seen, *fresh]

    def _rebuild_replay(self) -> Transitions:
        self.transitions = None  # frees the old features before the new ones are made
        limit = self._config.sac.replay_size
        streams = self.world.episodes(self._encoded_at - limit, self._encoded_at)
        episodes = list(chain(*streams))
        sources = [index for index, stream in enumerate(streams) for _ in stream]
        encoded = self._front_end.encode(episodes)
        self.transitions = replay = Transitions(
            episodes, encoded, limit, self._device, sources, self._config.action_repeat
        )
        if self._config.standardise and not self._front_end.learns_with_policy:
            self.agent.choose_units(replay.features)
            replay.features = self.agent.standardised(replay.features)
        lasts = np.cumsum([len(stream) for stream in streams]) - 1
        self._memory = np.concatenate([encoded[last].memory for last in lasts])
        return replay

    def state_dict(self) -> dict[str, Any]:
        """All that continuing needs, except the finished episodes."""
        return {
            "format": _STATE_FORMAT,
            "step": self.step,
            "episodes": [each.current()[:4] for each in self.world.environments],
            "actions": self._actions,
            "outcomes": [tuple(outcome) for outcome in self._outcomes],
            "learner": self.agent.learner.state_dict(),
            "front_end": self.agent.front_end.tensors(),
            "generator": self.agent.generator.get_state(),
            "random": self._random.bit_generator.state,
            "refreshed_at": self._refreshed_at,
            "encoded_at": self._encoded_at,
            "additions": self.transitions and self.transitions.additions(),
            "memory": self._memory,
        }

    def load_state_dict(self, state: dict[str, Any], finished: list[list[Episode]]) -> None:
        """Continue exactly where `state_dict` was taken, given each environment's episodes."""
        if "format" not in state:  # format 1: one environment, whose new steps awaited a refresh
            state = state | {"episodes": [state["episode"]], "encoded_at": state["step"]}
            state |= {"actions": self._actions, "outcomes": [], "additions": None}
        self.step, self._actions = state["step"], state["actions"]
        self._refreshed_at, self._encoded_at = state["refreshed_at"], state["encoded_at"]
        self._outcomes = [Outcome(*outcome) for outcome in state["outcomes"]]
        self.agent.learner.load_state_dict(state["learner"])
        self.agent.generator.set_state(state["generator"])
        self._random.bit_generator.state = state["random"]
        anew = []
        for index, environment in enumerate(self.world.environments):
            environment.finished, episode = finished[index], Episode(*state["episodes"][index])
            is_same = environment.return_to(episode)
            if index < len(self._outcomes):  # the end of the round restarts it
                outcome = self._outcomes[index]
                self._outcomes[index] = outcome._replace(ended=outcome.ended or not is_same)
            elif not (is_same and (state["additions"] or episode.steps)):
                anew.append(index)
        if self._refreshed_at:
            self.agent.front_end.load(state["front_end"])
            replay = self._rebuild_replay()
            self.agent.front_end.load(state["front_end"])  # as printed, encoding draws numbers
            if state["additions"]:
                replay.restore(state["additions"])
                self._memory = state["memory"]
            self._restart(anew)
