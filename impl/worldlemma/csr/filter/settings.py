"""The options of a `CausalStateFilter`, checked."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from worldlemma._core.errors import InputError
from worldlemma._core.settings import settings
from worldlemma.csr import checks
from worldlemma.csr.diffusion.asynchronous import SCHEDULE

Feature = Literal["observation", "memory", "causal"]
Features = Annotated[tuple[Feature, ...], Field(min_length=1)]
Width = Annotated[int, Field(ge=1, le=checks.MAX_WIDTH)]
Delta = Annotated[int, Field(ge=1, le=SCHEDULE.steps - 1)]
LearningRate = Annotated[float, Field(gt=0, lt=1)]

DEFAULT_FEATURES: Features = ("observation", "memory")


@settings
class Settings:
    """The arguments of `CausalStateFilter`, which documents them, with defaults filled in."""

    obs_dim: int
    action_dim: int
    noise_std: tuple[float, ...] | None
    reward_noise_std: PositiveFloat | None
    seed: int
    variant: str
    delta: Delta | None
    features: Features
    denoise_observations: bool
    bisimulation: bool
    score: str
    loss: str
    memory_dim: Width
    hidden_dim: Width
    causal_dim: Width
    c_r: PositiveFloat
    c_t: Annotated[float, Field(ge=0, lt=1)]
    learning_rate: LearningRate

    def __post_init__(self) -> None:
        if self.variant == "paper" and self.features != DEFAULT_FEATURES:
            raise InputError("variant='paper' has one feature, its latent. Leave out `features`.")
        if "causal" in self.features and not self.bisimulation:
            raise InputError("The 'causal' features are learned by bisimulation. Switch it on.")
