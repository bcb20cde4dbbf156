"""One configurable DreamerV3 world model, which every reader and the trainer share."""

from worldlemma.dreamer.architecture import Architecture
from worldlemma.dreamer.model import WorldModel
from worldlemma.dreamer.rssm import State

__all__ = ["Architecture", "State", "WorldModel"]
