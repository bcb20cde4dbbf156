"""The options of a `CausalStateFilter`, checked."""

from __future__ import annotations

import math
from dataclasses import dataclass

from worldlemma._core.errors import InputError
from worldlemma.csr import checks
from worldlemma.csr.diffusion.asynchronous import SCHEDULE

FEATURES = ("observation", "memory", "causal")
DEFAULT_FEATURES = ("observation", "memory")


@dataclass(frozen=True)
class Settings:
    """The arguments of `CausalStateFilter`, which documents them, with defaults filled in."""

    obs_dim: int
    action_dim: int
    noise_std: tuple[float, ...] | None
    reward_noise_std: float | None
    seed: int
    variant: str
    delta: int | None
    features: tuple[str, ...]
    denoise_observations: bool
    bisimulation: bool
    score: str
    loss: str
    memory_dim: int
    hidden_dim: int
    causal_dim: int
    c_r: float
    c_t: float
    learning_rate: float

    def __post_init__(self) -> None:
        checks.number_between(self.c_r, "c_r", 0, math.inf)
        checks.number_between(self.c_t, "c_t", 0, 1, closed=True)
        checks.number_between(self.learning_rate, "learning_rate", 0, 1)
        if self.reward_noise_std is not None:
            checks.number_between(self.reward_noise_std, "reward_noise_std", 0, math.inf)
        if self.delta is not None:
            checks.whole_number(self.delta, "delta", 1, SCHEDULE.steps - 1)
        for name in ("memory_dim", "hidden_dim", "causal_dim"):
            checks.whole_number(getattr(self, name), name, 1, checks.MAX_WIDTH)
        for feature in self.features or ("",):
            checks.one_of(feature, "feature", FEATURES)
        if self.variant == "paper" and self.features != DEFAULT_FEATURES:
            raise InputError("variant='paper' has one feature, its latent. Leave out `features`.")
        if "causal" in self.features and not self.bisimulation:
            raise InputError("The 'causal' features are learned by bisimulation. Switch it on.")
