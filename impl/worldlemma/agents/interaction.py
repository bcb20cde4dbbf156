"""The training environment, and the record of what the agent saw in it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import RecordEpisodeStatistics

from worldlemma._core.errors import InputError
from worldlemma.agents.experience import Array
from worldlemma.agents.settings import TrainConfig
from worldlemma.csr import Episode
from worldlemma.csr.episodes import Recording
from worldlemma.envs import NoisyReward, make_env

_MAX_CHANNELS = 4096


@dataclass(frozen=True)
class Spaces:
    """The size of an observation and the bounds of an action."""

    observation_dim: int
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]

    def __post_init__(self) -> None:
        sizes = (self.observation_dim, len(self.action_low), len(self.action_high))
        if not all(1 <= size <= _MAX_CHANNELS for size in sizes):
            raise InputError(
                f"The task has {sizes[0]} observed channels and {sizes[1]} actions. "
                f"SAC takes from 1 to {_MAX_CHANNELS} of each."
            )

    @property
    def action_dim(self) -> int:
        return len(self.action_low)

    def scale(self, actions: Array) -> Array:
        """Actions in [-1, 1] to the task's own range."""
        low, high = np.array(self.action_low), np.array(self.action_high)
        return np.asarray(low + (high - low) * (actions + 1.0) / 2, np.float32)


class Interaction:
    """Episodes of a task, one after another. Episode n depends on the seed, n and the actions."""

    def __init__(self, config: TrainConfig) -> None:
        self._seed = config.seed_for("episodes")
        task = make_env(config.task, noise=config.noise, reward_noise=0.0)
        self._tally = RecordEpisodeStatistics(task, buffer_length=1)
        self._env = NoisyReward(self._tally, config.reward_noise_std)
        space = task.action_space
        if not (isinstance(space, Box) and len(space.shape) == 1 and space.is_bounded()):
            task.close()
            raise InputError(
                f"{config.task} has the action space {space}, but SAC needs a bounded, "
                "one-dimensional Box. For others, use CausalStateWrapper with another algorithm."
            )
        (size,) = task.observation_space.shape or ()
        self.spaces = Spaces(size, tuple(space.low.tolist()), tuple(space.high.tolist()))
        self.finished: list[Episode] = []

    def close(self) -> None:
        self._env.close()

    def begin(self) -> None:
        """Start the next episode."""
        observation, _ = self._env.reset(seed=self._seed + len(self.finished))
        self._recording = Recording(observation, self.spaces.action_dim)
        self._require_finite(observation, 0.0)

    def step(self, action: Array) -> tuple[Array, bool]:
        """Take an action (A,) in [-1, 1]. Gives the observation, and whether to `begin` anew."""
        observation, reward, terminated, truncated, _ = self._env.step(self.spaces.scale(action))
        self._require_finite(observation, float(reward))
        self._recording.add(action, float(reward), observation)
        if terminated or truncated:
            self.finished.append(self.current()._replace(terminated=bool(terminated)))
        return observation, terminated or truncated

    def current(self) -> Episode:
        """The episode in progress."""
        episode = self._recording.episode()
        return episode._replace(rewards=episode.rewards.astype(np.float32))

    def last_clean_return(self) -> float:
        """Of the last finished episode. For the log alone."""
        return float(self._tally.return_queue[-1])

    def return_to(self, episode: Episode) -> bool:
        """Reach the end of an interrupted episode by repeating its actions, and say if that worked.

        A task that does not repeat itself gets a new episode, and the old one counts as cut short.
        """
        earlier = len(self.finished)
        self.begin()
        ended = any(self.step(action)[1] for action in episode.actions)
        if not ended and np.array_equal(self.current().observations, episode.observations):
            return True
        self.finished[earlier:] = [episode] if episode.steps else []
        self.begin()
        return False

    def _require_finite(self, observation: Array, reward: float) -> None:
        if not np.isfinite(observation.sum() + reward):
            raise InputError(
                f"The task gave the observation {observation} and the reward {reward}. "
                "Both must be finite: fix the environment."
            )
