"""Noisy, partly observed tasks. Importing this package registers them with Gymnasium.

`make_env("Hopper-P", noise=0.1)` and `gymnasium.make("worldlemma/Hopper-P-v0", noise=0.1)` give
the same environment.
"""

from worldlemma.envs.distractors import Distracted, Distractors
from worldlemma.envs.evaluation import Policy, Rollout, evaluate, random_rollouts
from worldlemma.envs.floors import constant_floor, random_floor, search_constant_action
from worldlemma.envs.linear import LinearGaussianEnv, LinearSystem
from worldlemma.envs.tasks import CONTROL_TASKS, make_env, register_tasks
from worldlemma.envs.wrappers import FaultyObservation, NoisyObservation, NoisyReward

__all__ = [
    "CONTROL_TASKS",
    "Distracted",
    "Distractors",
    "FaultyObservation",
    "LinearGaussianEnv",
    "LinearSystem",
    "NoisyObservation",
    "NoisyReward",
    "Policy",
    "Rollout",
    "constant_floor",
    "evaluate",
    "make_env",
    "random_floor",
    "random_rollouts",
    "search_constant_action",
]

register_tasks()
