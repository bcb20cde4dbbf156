"""Small data sets, filters and environments that the tests share."""

from functools import cache

import gymnasium
import numpy as np
from gymnasium import spaces

from worldlemma import CausalStateFilter

SMALL = {"memory_dim": 8, "hidden_dim": 8, "causal_dim": 4}


def episodes(count=6, steps=20, seed=0):
    """A driven first-order system in two channels, seen through noise of 0.3."""
    generator = np.random.default_rng(seed)
    actions = generator.uniform(-1, 1, (count, steps, 1))
    clean = generator.standard_normal((count, steps, 2))
    for t in range(1, steps):
        clean[:, t] = 0.9 * clean[:, t - 1] + actions[:, t - 1] * [0.5, -0.2] + 0.1 * clean[:, t]
    return generator.normal(clean, 0.3), actions, clean[..., 0] + actions[..., 0]


@cache
def _trained(options):
    model = CausalStateFilter(2, 1, **{"noise_std": 0.3, **SMALL, **dict(options)})
    return model.fit(*episodes(), updates=3).to_bytes()


def trained(**options):
    """A fresh copy of a briefly trained filter."""
    return CausalStateFilter.from_bytes(_trained(tuple(options.items())))


def two_modes(count=400, seed=0):
    """Clean and noisy samples (count, 2), with noise of 0.5."""
    generator = np.random.default_rng(seed)
    clean = generator.normal(generator.choice([-1.0, 1.0], (count, 1)), 0.2, (count, 2))
    return clean, generator.normal(clean, 0.5)


class Walk(gymnasium.Env):
    """Episodes of 2 to 6 steps, which terminate or are truncated. Keeps all that it emits."""

    def __init__(self, action_space=None, longest=6):
        self.observation_space = spaces.Box(-100, 100, (2,))
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.longest, self.history = longest, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(self.longest // 3, self.longest + 1)
        self.history.append(([self._observe()], [], []))
        return self.history[-1][0][-1].copy(), {}

    def step(self, action):
        self.left -= 1
        observation, reward = self._observe(), self.np_random.normal()
        for record, value in zip(self.history[-1], (observation, action, reward), strict=True):
            record.append(value)
        ended, fell = bool(self.left == 0), bool(reward > 0)
        return observation.copy(), reward, ended and fell, ended and not fell, {}

    def _observe(self):
        return self.np_random.normal(size=2).astype(np.float32)


class Reach(gymnasium.Env):
    """A goal-conditioned task, in the form that hindsight replay needs."""

    def __init__(self):
        line = spaces.Box(-9, 9, (1,), np.float64)
        parts = {
            "observation": spaces.Box(-9, 9, (2,)),
            "achieved_goal": line,
            "desired_goal": line,
        }
        self.observation_space = spaces.Dict({**parts, "gear": spaces.Discrete(3)})
        self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.left = np.zeros(1), self.np_random.normal(size=1), 10
        return self._observe(), {}

    def step(self, action):
        self.place, self.left = self.place + action / 3, self.left - 1
        return (
            self._observe(),
            self.compute_reward(self.place, self.goal, {}),
            False,
            not self.left,
            {},
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal)[..., 0]

    def _observe(self):
        seen = self.np_random.normal(self.place, 0.3, 3)
        self.last = {
            "observation": seen[:2].astype(np.float32),
            "achieved_goal": seen[2:],
            "desired_goal": self.goal.copy(),
            "gear": self.left % 3,
        }
        return self.last
