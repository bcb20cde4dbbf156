"""The settings of a run."""

from __future__ import annotations

import hashlib
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from worldlemma._core.errors import InputError
from worldlemma._core.settings import settings
from worldlemma.agents.causal import CausalFrontEnd
from worldlemma.agents.causal import FilterSettings as FilterSettings
from worldlemma.agents.methods import METHODS
from worldlemma.csr.filter.settings import Delta
from worldlemma.envs import Distractors

# Far above real use. They bound what a damaged run.json can make the loader allocate.
_Units = Annotated[int, Field(ge=1, le=4096)]
_Frames = Annotated[int, Field(ge=1, le=256)]
_Chance = Annotated[float, Field(ge=0, lt=1)]
_Rate = Annotated[float, Field(gt=0, le=1)]


@settings
class SACSettings:
    """The learner that every method shares. The last five are off in plain SAC, as here."""

    hidden: Annotated[tuple[_Units, ...], Field(min_length=1, max_length=8)] = (64, 64)
    learning_rate: PositiveFloat = 1e-3
    """Of the actor, the critics and the temperature."""
    discount: _Rate = 0.98
    target_rate: _Rate = 0.02
    batch_size: Annotated[int, Field(ge=2)] = 128
    replay_size: PositiveInt = 1_000_000
    updates_per_step: PositiveFloat = 1.0
    target_entropy: float | None = None
    """None is `entropy_per_action` times the number of actions."""
    entropy_per_action: float = -1.0
    initial_temperature: PositiveFloat = 1.0
    layer_norm: bool = False
    """Whether the critics' hidden layers are normalised."""
    horizon: _Frames = 1
    """The actions whose rewards a critic's target adds up before it relies on a value."""
    bootstrap: Literal["lower", "mean"] = "lower"
    """What that value is, of the two averaged critics'. The actor always climbs the lower."""
    actor_every: PositiveInt = 1
    """The critics' updates for each of the actor's and the temperature's."""
    policy_rate: _Rate = 1.0
    """How far the policy that is evaluated and kept moves towards the actor at each of them."""


@settings
class DBCSettings:
    """The DBC baseline."""

    frames: _Frames = 3
    """How many of the latest observations the encoder sees."""
    latent_dim: Annotated[_Units, Field(ge=3)] = 50
    """Layer normalisation uses up two of these."""
    hidden_dim: _Units = 64
    learning_rate: PositiveFloat = 1e-3
    bisimulation_weight: NonNegativeFloat = 0.5


@settings
class DMBPSettings:
    """The DMBP baselines."""

    frames: _Frames = 1
    """How many of the latest denoised observations the policy sees."""
    history: _Frames = 4
    """How many the denoiser is conditioned on."""
    unroll: _Frames = 6
    feedback: Literal["paper", "code"] = "paper"
    """What the unrolled loss feeds back. The paper takes the predicted noise off the diffused
    state. Its authors' code takes it off the clean one."""
    start: Annotated[int, Field(ge=1, le=100)] | None = None
    """The step where dmbp-clean's reverse chains begin. None is the one nearest to the noise."""
    hidden_dim: _Units = 128
    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 64
    first_updates: PositiveInt = 1000
    updates_per_step: NonNegativeFloat = 0.25

    def __post_init__(self) -> None:
        if self.frames > self.history:
            raise InputError(f"dmbp.frames is {self.frames}. Give at most history={self.history}.")


@settings
class RecurrentSettings:
    """The recurrent SAC baseline."""

    memory_dim: _Units = 64
    learning_rate: PositiveFloat = 1e-3
    """Of the memories."""
    clips: Annotated[int, Field(ge=1, le=4096)] = 16
    length: _Frames = 8
    """The steps of each clip that a batch is drawn from."""
    burn_in: Annotated[int, Field(ge=0, le=1024)] = 16
    """The steps before them, which fill the memories."""


@settings
class TrainConfig:
    """Everything that decides a run. `configure` fills it from a preset.

    A stored run that lacks a setting had its default, so improvements go in the presets.
    """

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
    distractors: Distractors = Distractors()
    spikes: _Chance = 0.0
    """The share of readings that are off by 2 to 8."""
    gaps: _Chance = 0.0
    """The share that are missing."""
    delta: Delta | None = None
    """The diffusion step that the filter takes the noise for. None derives it from the noise,
    or as printed is 2."""
    warmup: Annotated[int, Field(ge=10)] = 2000
    """Steps of random actions before anything learns."""
    warmup_scale: _Rate = 1.0
    """The share of the action range that they cover, around its middle."""
    warmup_hold: _Frames = 1
    """How many times longer than the policy's they are held."""
    action_repeat: _Frames = 1
    """The steps for which an action is held. The front end reads every one, and each counts in
    `steps` and is discounted."""
    environments: Annotated[int, Field(ge=1, le=256)] = 1
    """Copies of the task that step in turn, and share each call of the policy and front end."""
    frames: _Frames = 8
    """Observations that the method "stack" sees, with the actions between them."""
    standardise: bool = True
    """Whether SAC sees each feature with the replay's mean taken off, in units of its spread."""
    refresh_every: PositiveInt = 200
    refresh_growth: NonNegativeFloat = 0.02
    """A front end learns, and the replay is rebuilt from the raw episodes, after `refresh_every`
    steps or after this fraction of the steps so far, whichever is more."""
    realign: bool = False
    """Whether SAC's first layers are adjusted in a refresh, for the change in their inputs."""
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
    recurrent: RecurrentSettings = RecurrentSettings()

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"Unknown method {self.method!r}. Use one of {', '.join(METHODS)}.")
        if self.steps <= self.warmup:
            raise InputError(
                f"The run has {self.steps} steps, but nothing learns in the first {self.warmup}. "
                "Give more steps, or set a smaller warmup."
            )
        if self.environments * self.action_repeat > min(self.warmup, self.sac.replay_size):
            raise InputError(
                f"Each of the {self.environments} environments needs a whole action in the warm-up "
                "and in the replay. Use fewer, or raise warmup and sac.replay_size."
            )
        needs_noise = METHODS[self.method].needs_noise or (self.uses_filter and self.delta is None)
        if needs_noise and self.noise == 0:
            raise InputError(
                f"The method {self.method} needs a positive noise level, not 0. "
                "For a clean task use raw, stack, recurrent or dbc."
            )

    @property
    def reward_noise_std(self) -> float:
        """The standard deviation of the reward noise."""
        return self.noise if self.reward_noise is None else self.reward_noise

    @property
    def horizon_steps(self) -> int:
        """`sac.horizon`, in steps of the task."""
        return self.sac.horizon * self.action_repeat

    @property
    def conditions(self) -> str:
        """The task, and what stands between it and the agent, in words."""
        words = [self.task, f"noise {self.noise:g}"]
        words += [f"reward noise {self.reward_noise_std:g}"] * (self.reward_noise_std != self.noise)
        words += [str(self.distractors)] * (self.distractors.count > 0)
        words += [f"{100 * self.spikes:g}% spikes"] * (self.spikes > 0)
        return ", ".join(words + [f"{100 * self.gaps:g}% missing"] * (self.gaps > 0))

    @property
    def sensors(self) -> dict[str, Any]:
        """The arguments of `make_env` and `evaluate` that decide what the agent reads."""
        names = ("noise", "distractors", "spikes", "gaps")
        return {name: getattr(self, name) for name in names}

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
