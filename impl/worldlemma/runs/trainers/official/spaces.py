"""What the weight mappings of all the official layouts need besides the weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from worldlemma.runs.replay import Columns
from worldlemma.runs.settings import Settings


@dataclass(frozen=True)
class Spaces:
    """The environment's observations and actions, as far as the run shows them."""

    columns: Columns
    shapes: Mapping[str, tuple[int, ...]]
    """Of one step of each array in the replay. Empty without one."""
    drawn: tuple[str, ...]
    """The images that the decoder draws, in its order. Empty without a replay."""

    def entries(self, key: str) -> int:
        """How many numbers one step of `key` is stored as; one if the replay does not show it."""
        return math.prod(self.shapes.get(key, ()))


def discount(agent: Settings) -> float:
    """The critic's discount, which the trainer sets through a horizon."""
    return 1 - 1 / agent.get("horizon", float)


def reads_stoch_first(head: Settings) -> bool:
    """Whether one of the official trainer's heads reads (z, h) rather than (h, z)."""
    inputs = head.names("inputs") or ("deter", "stoch")
    if sorted(inputs) != ["deter", "stoch"]:
        raise head.refuse("inputs", "worldlemma rebuilds only heads that read deter and stoch.")
    return inputs[0] == "stoch"
