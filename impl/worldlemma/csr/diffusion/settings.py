"""The options of a `Denoiser`, and those that it shares with the filter."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from worldlemma._core.errors import InputError
from worldlemma._core.settings import settings
from worldlemma.csr import checks
from worldlemma.csr.diffusion.asynchronous import PAPER_MASKING, SCHEDULE

Delta = Annotated[int, Field(ge=1, le=SCHEDULE.steps - 1)]
NoiseLevels = Annotated[tuple[float, ...], BeforeValidator(checks.noise_levels)]


@settings
class DiffusionSettings:
    """What the noise is, and how the clean law is learned. None is the variant's default."""

    noise_std: NoiseLevels | None = None
    """The noise's standard deviation: one value, or one per channel. None estimates it."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes every random choice. No global generator is used."""
    variant: Literal["corrected", "paper"] = "corrected"
    """With "paper", the method as printed, in the data's own units."""
    score: Literal["mixture", "mlp", "unet"] | None = None
    """The score network: "mixture", or as printed "unet"."""
    loss: Literal["likelihood", "two-term", "printed"] | None = None
    """The likelihood, for the mixture only; or Eq. 5, corrected ("two-term") or as printed."""
    delta: Delta | None = None
    """The paper's noise intensity. It replaces any noise level by that of step δ."""
    guarded: bool = True
    """Whether to allow for a real sensor's faults, and fall back on the raw reading in doubt."""

    @property
    def has_guard(self) -> bool:
        """δ and the printed variant are there to compare with the paper, which has no guard."""
        return self.guarded and self.variant != "paper" and self.delta is None

    @property
    def network(self) -> str:
        """The score network in use."""
        return self.score or ("unet" if self.variant == "paper" else "mixture")

    @property
    def objective(self) -> str:
        """The loss in use."""
        corrected = "likelihood" if self.network == "mixture" else "two-term"
        return self.loss or ("printed" if self.variant == "paper" else corrected)

    def __post_init__(self) -> None:
        if self.noise_std and not all(self.noise_std) and not self.has_guard:
            raise InputError("noise_std must be positive as printed, with delta, or unguarded.")
        if (self.variant == "paper") != (self.objective == "printed"):
            raise InputError(f"variant={self.variant!r} has no loss={self.loss!r}. Leave it out.")
        if self.objective == "likelihood" and self.network != "mixture":
            raise InputError(f"score={self.score!r} has no likelihood. Use loss='two-term'.")


@settings
class DenoiserSettings(DiffusionSettings):
    """The keyword arguments of `Denoiser`."""

    masking: Annotated[float, Field(ge=0, lt=1)] = PAPER_MASKING
    """How often training hides a condition, so that guidance has both scores."""
    early_stop: Delta = 1
    """The step k_0 at which the loss and the reverse process stop."""
    updates: PositiveInt = 2000
    """Gradient steps. The unconditional mixture's likelihood needs none."""
