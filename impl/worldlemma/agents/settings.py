"""The settings of a run, and the presets."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from worldlemma._core.errors import InputError
from worldlemma._core.settings import apply_overrides, settings
from worldlemma.agents.causal import CausalFrontEnd
from worldlemma.agents.methods import METHODS
from worldlemma.csr.filter.settings import DEFAULT_FEATURES, Delta, Features, LearningRate, Width

# Far above real use. They bound what a damaged run.json can make the loader allocate.
_Units = Annotated[int, Field(ge=1, le=4096)]
_Frames = Annotated[int, Field(ge=1, le=256)]
_Rate = Annotated[float, Field(gt=0, le=1)]


@settings
class SACSettings:
    """The learner that every method shares."""

    hidden: Annotated[tuple[_Units, ...], Field(min_length=1, max_length=8)] = (64, 64)
    learning_rate: PositiveFloat = 1e-3
    """Of the actor, the critics and the temperature."""
    discount: _Rate = 0.98
    target_rate: _Rate = 0.02
    batch_size: Annotated[int, Field(ge=2)] = 128
    replay_size: PositiveInt = 1_000_000
    updates_per_step: PositiveFloat = 1.0
    target_entropy: float | None = None
    """None is minus the number of actions."""
    initial_temperature: PositiveFloat = 1.0


@settings
class FilterSettings:
    """CSR-ADM and its ablations. None leaves a choice to `CausalStateFilter`."""

    variant: Literal["corrected", "paper"] = "corrected"
    """With "paper", runs an ablation as printed. The method csr-adm-paper implies it."""
    features: Features = DEFAULT_FEATURES
    """What csr-adm shows the policy. "causal" is the bisimulation code."""
    guarded: bool | None = None
    """False leaves out the sensor model and the guard. A resumed run keeps its own filter."""
    drop_distractors: bool = True
    recall_cues: bool = True
    metric_loss: bool = False
    """Whether csr-adm learns the bisimulation code even if the policy is not shown it."""
    score: Literal["mixture", "mlp", "unet"] | None = None
    memory_dim: Width = 64
    hidden_dim: Width = 64
    learning_rate: LearningRate | None = None
    first_updates: PositiveInt = 400
    updates_per_step: NonNegativeFloat = 0.075


@settings
class DBCSettings:
    """The DBC baseline."""

    frames: _Frames = 1
    """How many of the latest observations the encoder sees."""
    latent_dim: Annotated[_Units, Field(ge=3)] = 50
    """Layer normalisation uses up two of these."""
    hidden_dim: _Units = 64
    learning_rate: PositiveFloat = 1e-3
    bisimulation_weight: NonNegativeFloat = 0.5


@settings
class DMBPSettings:
    """The DMBP baseline."""

    frames: _Frames = 1
    """How many of the latest denoised observations the policy sees."""
    history: _Frames = 4
    """How many the denoiser is conditioned on."""
    unroll: _Frames = 3
    hidden_dim: _Units = 128
    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 64
    first_updates: PositiveInt = 1000
    updates_per_step: NonNegativeFloat = 0.25

    def __post_init__(self) -> None:
        if self.frames > self.history:
            raise InputError(f"dmbp.frames is {self.frames}. Give at most history={self.history}.")


@settings
class TrainConfig:
    """Everything that decides a run. `configure` fills it from a preset."""

    task: str
    """One of `envs.CONTROL_TASKS`, or a Gymnasium id."""
    method: str = "csr-adm"
    steps: PositiveInt = 16_000
    """Environment steps, the warm-up included."""
    seed: NonNegativeInt = 0
    noise: NonNegativeFloat = 0.1
    """Standard deviation of the observation noise. The denoisers are told it."""
    reward_noise: NonNegativeFloat | None = None
    """None is the same as `noise`."""
    delta: Delta | None = None
    """The diffusion step that the filter takes the noise for. None derives it from the noise,
    or as printed is 2."""
    warmup: Annotated[int, Field(ge=10)] = 2000
    """Steps of random actions before anything learns."""
    frames: _Frames = 8
    """Observations that the method "stack" sees, with the actions between them."""
    standardise: bool = True
    """Whether SAC sees each feature with the replay's mean taken off, in units of its spread."""
    refresh_every: PositiveInt = 200
    refresh_growth: NonNegativeFloat = 0.02
    """A front end learns, and the replay is rebuilt from the raw episodes, after `refresh_every`
    steps or after this fraction of the steps so far, whichever is more."""
    evaluate_every: PositiveInt = 2000
    """Steps between evaluations. Each keeps a checkpoint."""
    evaluation_episodes: PositiveInt = 10
    final_episodes: PositiveInt = 50
    threads: PositiveInt = 1
    """Torch's CPU threads during the run."""
    sac: SACSettings = SACSettings()
    filter: FilterSettings = FilterSettings()
    dbc: DBCSettings = DBCSettings()
    dmbp: DMBPSettings = DMBPSettings()

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"Unknown method {self.method!r}. Use one of {', '.join(METHODS)}.")
        if self.steps <= self.warmup:
            raise InputError(
                f"The run has {self.steps} steps, but nothing learns in the first {self.warmup}. "
                "Give more steps, or set a smaller warmup."
            )
        needs_noise = METHODS[self.method].needs_noise or (self.uses_filter and self.delta is None)
        if needs_noise and self.noise == 0:
            raise InputError(
                f"The method {self.method} needs a positive noise level, not 0. "
                "For a clean task use raw, stack or dbc."
            )

    @property
    def reward_noise_std(self) -> float:
        """The standard deviation of the reward noise."""
        return self.noise if self.reward_noise is None else self.reward_noise

    def seed_for(self, purpose: str) -> int:
        """A 32-bit seed, unrelated to those of other purposes and other runs."""
        return int.from_bytes(hashlib.sha256(f"{self.seed} {purpose}".encode()).digest()[:4])

    @property
    def uses_filter(self) -> bool:
        """Whether the method is CSR-ADM or one of its ablations."""
        return METHODS[self.method].front_end is CausalFrontEnd

    @property
    def as_printed(self) -> bool:
        """Whether the filter is the paper's, errors included."""
        asked = self.method == "csr-adm-paper" or self.filter.variant == "paper"
        return self.uses_filter and asked

    @property
    def title(self) -> str:
        """The method in words."""
        track = " (as printed)" if self.as_printed else " (corrected)"
        return METHODS[self.method].title + track * self.uses_filter


PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "locomotion": {
        "steps": 100_000,
        "warmup": 5000,
        "evaluate_every": 10_000,
        "final_episodes": 30,
        "sac": SACSettings(hidden=(128, 128), discount=0.99, initial_temperature=0.2),
        "dbc": DBCSettings(hidden_dim=128),
    },
    # Tables 3 and 4 of the CSR-ADM paper. Its δ = 2 and UNet come with the variant as printed.
    "paper": {
        "steps": 600_000,
        "noise": 2.0,
        "standardise": False,
        "warmup": 5000,
        "evaluate_every": 10_000,
        "sac": SACSettings(
            hidden=(256, 256),
            learning_rate=3e-4,
            discount=0.99,
            target_rate=0.005,
            batch_size=64,
            target_entropy=0.2,
        ),
        "filter": FilterSettings(hidden_dim=256, learning_rate=3e-4, updates_per_step=1.0),
        "dbc": DBCSettings(hidden_dim=256, learning_rate=3e-4),
        "dmbp": DMBPSettings(hidden_dim=256, learning_rate=3e-4, updates_per_step=1.0),
    },
    "debug": {
        "steps": 400,
        "warmup": 250,
        "refresh_every": 100,
        "evaluate_every": 150,
        "evaluation_episodes": 1,
        "final_episodes": 2,
        "sac": SACSettings(hidden=(16, 16), batch_size=16),
        "filter": FilterSettings(
            memory_dim=8, hidden_dim=8, first_updates=3, updates_per_step=0.02
        ),
        "dbc": DBCSettings(latent_dim=8, hidden_dim=16),
        "dmbp": DMBPSettings(hidden_dim=16, first_updates=3, updates_per_step=0.02),
    },
}
"""Each preset's departures from `TrainConfig`'s defaults."""


def configure(
    task: str, preset: str | None = None, *, overrides: Iterable[str] = (), **fields: Any
) -> TrainConfig:
    """A preset, changed by `fields` and then by `key=value` overrides.

    The default preset is "locomotion" for Hopper, Walker and Ant, and "small" otherwise.

    Example:
        >>> configure("Hopper-P", method="stack", overrides=["sac.hidden=64,64"]).sac.hidden
        (64, 64)
    """
    if preset is None:
        preset = "locomotion" if task.startswith(("Hopper", "Walker", "Ant")) else "small"
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Use one of {', '.join(PRESETS)}.")
    return apply_overrides(TrainConfig(task=task, **PRESETS[preset]), overrides, **fields)
