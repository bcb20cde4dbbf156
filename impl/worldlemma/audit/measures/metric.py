"""How a measure is declared, and the parts of an agent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

Track = Literal["as printed", "corrected"]
Part = Literal[
    "numerics",
    "experience",
    "encoder",
    "latent",
    "decoder",
    "dynamics",
    "reward",
    "continuation",
    "critic",
    "actor",
]
PARTS: tuple[Part, ...] = get_args(Part)
"""The parts of an agent, in the order in which a fault flows through them."""


@dataclass(frozen=True)
class Metric:
    """How one measure is presented."""

    label: str
    meaning: str
    no_skill: float | None = None
    """What a part without skill would score."""
    track: Track | None = None
    """For the auditing paper's measures and their corrections. The others are in no paper."""
