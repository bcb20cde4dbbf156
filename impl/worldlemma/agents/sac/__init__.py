"""Soft actor-critic, the learner that every method shares."""

from worldlemma.agents.sac.learner import SAC
from worldlemma.agents.sac.losses import soft_target, squashed_normal

__all__ = ["SAC", "soft_target", "squashed_normal"]
