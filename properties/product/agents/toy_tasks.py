"""Tiny tasks whose right answers are known. Train on `task_id(name)`."""

import itertools

import gymnasium
import numpy as np
from gymnasium.spaces import Box

STEPS = 5
MODEL_FREE = ("raw", "stack", "dmbp", "dmbp-clean", "recurrent")
"""The methods that predict neither rewards nor their own state."""


class Match(gymnasium.Env):
    """Copy the first of two random cues. Actions span [0, 4], so they must be rescaled.

    The best return is 0, and the best blind one -STEPS / 3.
    """

    observation_space = Box(-1, 1, (2,))
    action_space = Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cues = []
        return self.show(), {}

    def step(self, action):
        reward = self.reward(float(action[0]) / 2 - 1)
        return self.show(), reward, False, False, {}

    def show(self):
        self.cues.append(self.np_random.uniform(-1, 1, 2).astype(np.float32))
        return self.cues[-1]

    def reward(self, answer):
        return -((answer - float(self.cues[-1][0])) ** 2)


class Recall(Match):
    """Copy the cue of one step ago, or at the first step the present one."""

    def reward(self, answer):
        return -((answer - float(self.cues[-2:][0][0])) ** 2)


class Unrewarded(Match):
    def reward(self, answer):
        return 0.0


class Broken(Match):
    def reward(self, answer):
        return float("nan")


class Unrepeatable(Match):
    """Ignores its seed."""

    resets = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(self.resets))


class Endless(Match):
    """Pays 1 a step until the time limit."""

    def reward(self, answer):
        return 1.0


class Sudden(Endless):
    """Pays 1 and terminates."""

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, True, False, {}


def task_id(name):
    return f"{__name__}:{name}-v0"


for _task in (Match, Recall, Unrewarded, Broken, Unrepeatable, Endless, Sudden):
    gymnasium.register(
        f"{_task.__name__}-v0", _task, max_episode_steps=STEPS, disable_env_checker=True
    )
gymnasium.register("Unlimited-v0", Match)
