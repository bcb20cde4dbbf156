"""The options of a `CausalStateFilter`, checked."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from worldlemma._core.errors import InputError
from worldlemma._core.settings import settings
from worldlemma.csr import checks
from worldlemma.csr.diffusion.settings import Delta as Delta
from worldlemma.csr.diffusion.settings import DiffusionSettings

Feature = Literal["observation", "memory", "causal"]
Features = Annotated[tuple[Feature, ...], Field(min_length=1)]
Width = Annotated[int, Field(ge=1, le=checks.MAX_WIDTH)]
LearningRate = Annotated[float, Field(gt=0, lt=1)]

DEFAULT_FEATURES: Features = ("observation", "memory")


@settings
class Settings(DiffusionSettings):
    """The arguments of `CausalStateFilter`, beyond those that it shares with `Denoiser`."""

    obs_dim: Annotated[int, Field(ge=1, le=checks.MAX_CHANNELS)]
    action_dim: Annotated[int, Field(ge=0, le=checks.MAX_CHANNELS)]
    reward_noise_std: PositiveFloat | None = None
    """The noise on rewards. None leaves rewards as they are."""
    features: Features = DEFAULT_FEATURES
    """What the agent gets, in order: any of "observation" (denoised, standardised), "memory"
    (the LSTM's output) and "causal" (the bisimulation codes)."""
    denoise_observations: bool = True
    bisimulation: bool = True
    """Whether to learn the codes of `causal_states`."""
    drop_distractors: bool = True
    """Whether the features leave out what is shown to bear on neither actions nor rewards."""
    denoise_dropped: bool = True
    """False saves the time of a second model, and leaves what is dropped as it was read."""
    recall_cues: bool = True
    """Whether the memory holds a reading for as long as rewards are seen to lag behind it."""
    memory_dim: Width = 64
    hidden_dim: Width | None = None
    """Of the perceptrons: 64, or as printed 256."""
    causal_dim: Width = 16
    """The length of a bisimulation code, or of the paper's latent."""
    c_r: PositiveFloat = 0.1
    """The metric's weight on rewards (Eq. 12)."""
    c_t: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The metric's weight on transitions."""
    learning_rate: LearningRate | None = None
    """Adam's: 3e-3, or as printed 3e-4."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_std is not None:
            vars(self)["noise_std"] = tuple(checks.per_channel(self.noise_std, self.obs_dim))
        if self.variant == "paper" and self.features != DEFAULT_FEATURES:
            raise InputError("variant='paper' has one feature, its latent. Leave out `features`.")
        if "causal" in self.features and not self.bisimulation:
            raise InputError("The 'causal' features are learned by bisimulation. Switch it on.")

    @property
    def has_guard(self) -> bool:
        return super().has_guard and self.denoise_observations

    @property
    def width(self) -> int:
        return self.hidden_dim or (256 if self.variant == "paper" else 64)

    @property
    def rate(self) -> float:
        return self.learning_rate or (3e-4 if self.variant == "paper" else 3e-3)
