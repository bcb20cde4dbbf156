"""What the auditor needs from an agent and from a training run.

The readers produce these objects and the auditor consumes them, so neither imports the other.

An agent is any object with an `encode` method. Each further protocol adds one part, and the audit
judges the parts that it finds. A method that returns None counts as absent. Methods that sample
use torch's global generator, which the audit seeds and then restores.

Shape letters: N clips, T time, B batch, A actions, E features, Z latent, S state, V extras.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.distributions import Distribution


@runtime_checkable
class Encoder(Protocol):
    """The least that can be audited."""

    def encode(self, inputs: Tensor) -> Tensor:
        """Images (B, C, H, W) in [0, 1], or vectors (B, D), to features (B, E)."""


@runtime_checkable
class ExtrasEncoder(Protocol):
    """An agent that also reads vectors beside its frames."""

    def encode_extras(self, extras: Tensor) -> Tensor | None:
        """Rows of `Clips.extras` (B, V) to features (B, ·)."""


@dataclass(frozen=True)
class Trace:
    """An agent's pass over N clips of T steps."""

    context: Tensor
    """(N, T, ·): whatever `posterior` needs besides the frame, such as the recurrent state."""
    posterior: Tensor
    """(N, T, Z): the latent after seeing frame t: flattened probabilities, or means."""
    prior: Tensor | None
    """(N, T, Z): the same latent, predicted before seeing frame t. None if it is not predicted."""
    reconstruction: Tensor | None = None
    """Shaped and scaled like the inputs. None without a decoder."""
    reward: Tensor | None = None
    """(N, T): the predicted reward that arrived with frame t. None without a reward head."""
    state: Tensor | None = None
    """(N, T, S): all that the agent knows after seeing frame t. The other parts take its rows."""
    beliefs: tuple[Distribution, Distribution] | None = None
    """The posterior and the prior of a stochastic latent: two `Categorical`s with batch shape
    (N, T, groups), or two `Normal`s with batch shape (N, T, Z)."""


@runtime_checkable
class SequenceModel(Encoder, Protocol):
    """An agent with a memory. In any other, the state is the output of `encode`."""

    def trace(self, inputs: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor) -> Trace:
        """Filter clips, laid out as in `Clips` with inputs as for `encode`. Repeatable.

        If it takes a keyword `reconstruct`, that is False where the reconstruction goes unread.
        """

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        """The latent (B, Z) of each input, given its row of `Trace.context`."""


@runtime_checkable
class Observer(Protocol):
    """An agent that can follow episodes as they are played. One without a memory need not be."""

    def observe(
        self,
        memory: Tensor | None,
        action: Tensor,
        inputs: Tensor,
        extras: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A draw of the state (B, S) after seeing `inputs`, and the memory (B, ·) to pass back.

        `action` (B, A) led to them, coded as in `Clips`. Where episodes begin, `memory` is None
        and `action` is zero.
        """


@runtime_checkable
class Dynamics(Protocol):
    """An agent that can predict without seeing."""

    def imagine(self, state: Tensor, action: Tensor) -> Tensor | None:
        """A draw of the state (B, S) that follows `action` (B, A), coded as in `Clips`."""


@runtime_checkable
class Decoder(Protocol):
    """An agent that can show what a state stands for."""

    def decode(self, state: Tensor) -> Tensor | None:
        """The inputs that states (B, S) stand for, shaped and scaled as `encode` takes them."""


@runtime_checkable
class ExtrasDecoder(Protocol):
    """The same, for the vectors beside the frames."""

    def decode_extras(self, state: Tensor) -> Tensor | None:
        """(B, V), in the units of `Clips.extras`. A column that is not decoded is NaN."""


@runtime_checkable
class RewardModel(Protocol):
    """An agent that predicts rewards."""

    def predict_reward(self, state: Tensor) -> Tensor | None:
        """(B,): the expected reward on arriving in each state, in the units of `Clips.rewards`."""


@runtime_checkable
class ContinuationModel(Protocol):
    """An agent that predicts where episodes end."""

    def predict_continuation(self, state: Tensor) -> Tensor | None:
        """(B,): the probability that each state is not terminal, with no discount folded in."""


@runtime_checkable
class Actor(Protocol):
    """An agent with a policy."""

    def policy(self, state: Tensor) -> Distribution | Tensor | None:
        """A `Categorical` with batch shape (B,) over discrete actions. For continuous ones, any
        distribution whose samples are (B, A) in the units of `Clips.actions`, or those actions."""


@runtime_checkable
class Critic(Protocol):
    """An agent that values states. `Traits.discount` says over what horizon."""

    def value(self, state: Tensor) -> Tensor | None:
        """(B,): the expected discounted sum of the rewards that arrive after each state."""


@dataclass(frozen=True)
class ActionPart:
    """`size` entries of an action: one choice among so many, coded one-hot, or continuous ones."""

    size: int
    discrete: bool


@dataclass(frozen=True, kw_only=True)
class Interface:
    """What an agent expects of an environment, and what its trainer put between the two."""

    observation: tuple[int, ...]
    """The shape of one step of `Clips.observations`: (H, W, C) or (D,). `Traits.input_keys`
    names its parts, where they are known."""
    extras: int = 0
    """The size of one step of `Clips.extras`, whose parts `Traits.extra_keys` names."""
    vector_pattern: str = ".*"
    """Where the vectors are not named: they are those of the environment whose keys begin with
    a match of this regular expression, in its order, but for `reward`, `is_*` flags and `log_*`."""
    actions: tuple[ActionPart, ...] = ()
    """The parts of an action, side by side. Empty without an actor."""
    frame_stack: int = 1
    """How many frames make up the C channels, oldest first. An episode's first is repeated."""
    padded_frames: bool = False
    """Whether smaller frames are filled with black, below and right, rather than resized."""
    reward_key: str | None = None
    """The observation that holds the reward that has just arrived, if one does."""
    action_repeat: int = 1
    """How many of the environment's own frames an action lasts. Their rewards are added up."""
    action_hold: int = 1
    """For how many steps an action is kept, while the agent observes each of them."""
    unit_actions: bool = True
    """Whether continuous actions are cut to [-1, 1] and stretched to the environment's bounds.
    Otherwise, and where it has no bounds, they are in its units."""
    time_limit: int | None = None
    """The actions after which the trainer cut an episode, if it is known to have."""
    notes: tuple[str, ...] = ()
    """What was assumed above, and how the trainer's acting differs from draws of `policy`."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What an agent's outputs do not show."""

    discount: float | None = None
    """The critic's."""
    entropy_in_value: bool = False
    """Whether the critic adds an entropy bonus to the rewards, as SAC's does."""
    frozen_encoder: bool = False
    """Whether the encoder is pretrained and left alone, so that no training advice applies."""
    simplex_latent: bool = False
    """Whether `encode` gives groups of probabilities. Such a latent is singular, and leaves many
    units idle or alike, by design."""
    carried: int = 0
    """How many of a state's last entries only carry an output, such as the reward of the step
    that led to it. States are compared without them."""
    input_keys: tuple[tuple[str, int], ...] = ()
    """The observations that make up the inputs, in order: each name, with its number of
    channels in an image or of entries in a vector."""
    extra_keys: tuple[tuple[str, int], ...] = ()
    """The same for the extras."""
    unit_pixels: bool = False
    """Whether images must lie in [0, 1], so that those on another scale are refused."""
    stored_dtype: str | None = None
    """The precision of the weights in their file."""
    notes: tuple[str, ...] = ()
    """What was assumed or left out when the agent was loaded."""
    interface: Interface | None = None
    """What it takes to play the agent in an environment."""


@runtime_checkable
class Described(Protocol):
    """An agent that states its traits."""

    @property
    def traits(self) -> Traits:
        """They do not change."""


@dataclass(frozen=True)
class Clips:
    """N stretches of T consecutive steps of experience."""

    observations: NDArray[Any]
    """(N, T, H, W, C) frames, as uint8 or floats in [0, 1], or (N, T, D) float32 vectors."""
    actions: NDArray[np.float32]
    """(N, T, A): the action that led to frame t, one-hot if discrete."""
    rewards: NDArray[np.float32]
    """(N, T): the reward that arrived with frame t."""
    is_first: NDArray[np.bool_]
    """(N, T): where the state resets: each clip's first step and each episode's."""
    extras: NDArray[np.float32] | None = None
    """(N, T, V): vectors that the model reads beside the frame, passed to `trace` as `extras`."""
    is_terminal: NDArray[np.bool_] | None = None
    """(N, T): frames that end an episode for good, and not by a time limit. None if unknown."""
    is_last: NDArray[np.bool_] | None = None
    """(N, T): frames that end an episode either way, as the trainer recorded. None if unknown."""


class Replay(Protocol):
    """Stored experience, read a piece at a time."""

    def sample(self, count: int, length: int, seed: int) -> Clips:
        """Up to `count` clips that do not overlap, spread over the replay and in its order.

        Gives fewer clips, and then shorter ones, when the replay is small.

        Raises:
            InputError: If there is no usable experience.
        """


@runtime_checkable
class EventReplay(Protocol):
    """A replay that can find its rare moments, which evenly spread clips may miss."""

    def sample_events(self, count: int, length: int, seed: int) -> Clips | None:
        """Up to `count` clips that each end on an event, and None if there is no event.

        An event is a terminal frame, or a reward other than the commonest one where that one
        makes up most rewards. The two kinds share `count`. Clips may overlap.
        """

    def outline(self, steps: int) -> Clips:
        """One clip of at most `steps` steps, with observations (1, T, 0), for its flags' sake.

        It holds whole episodes end to end, from several places in the replay and oldest first,
        or one unbroken piece if it finds no whole episode.
        """


@runtime_checkable
class NotingReplay(Protocol):
    """A replay that says what it assumed or skipped. Read its notes after sampling."""

    @property
    def notes(self) -> Sequence[str]:
        """They grow as samples meet damage."""


@dataclass(frozen=True)
class Series:
    """One logged quantity, sorted by step. Steps count as the checkpoints' do."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    """As logged, NaN and infinity included."""


Role = Literal[
    "learning_rate",
    "actor_learning_rate",
    "critic_learning_rate",
    "gradient_clip",
    "precision",
    "weight_decay",
    "train_ratio",
    "latent_groups",
    "latent_classes",
    "free_bits",
    "dynamics_weight",
    "representation_weight",
    "decoder_weight",
    "reward_weight",
    "continuation_weight",
    "entropy",
    "horizon",
    "discount",
]
"""What a setting does, whatever its trainer calls it."""


Value = str | float | bool | None
"""A setting's value. A list is given as text."""


@dataclass(frozen=True)
class Setting:
    """One of a trainer's settings, so that a remedy can name it."""

    name: str
    """As the user would write it for that trainer."""
    value: float | str | None = None
    """In this run. None if the trainer does not save it."""
    default: float | str | None = None
    """The trainer's own."""


@dataclass(frozen=True)
class Returns:
    """The logged returns, sorted by step. Steps count as the checkpoints' do."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    source: str
    """The file and key that they came from, and what one entry is."""


@dataclass(frozen=True)
class Checkpoint:
    """The model at one step. Nothing is read until `load`."""

    step: int
    path: Path
    """The file that holds the weights."""
    load: Callable[[], Any] = field(repr=False, compare=False)
    """Builds the model, an `Encoder` at least, or raises `InputError`."""
    updates: int | None = None
    """How many gradient steps the model has had, where the run tells."""


@dataclass(frozen=True)
class Run:
    """A training run."""

    path: Path
    trainer: str
    checkpoints: tuple[Checkpoint, ...]
    """Sorted by step."""
    replay: Replay | None = None
    returns: Returns | None = None
    task: str | None = None
    """The environment's name, where the run records it."""
    notes: tuple[str, ...] = ()
    """What the reader assumed or could not find."""
    unreadable: tuple[tuple[Path, str], ...] = ()
    """Checkpoints that could not be listed, each with the reason."""
    fingerprint: str | None = None
    """Any text that changes when the same files would load as other models, as with the code or
    settings that load them. Auditing again also tries one checkpoint on a few frames, to see
    whether it behaves as it did."""
    losses: Mapping[str, Series] = field(default_factory=dict)
    """The logged losses and gradient norms, by the trainer's names for them."""
    settings: Mapping[Role, Setting] = field(default_factory=dict)
    """Those that the trainer has."""
    origin: str | None = None
    """Stays the same while one training goes on or is resumed, and differs for another training
    in the same folder. None until the run shows it."""
    log_scale: int = 1
    """The factor by which the steps in the trainer's logs exceed those of its checkpoints."""
    counts_frames: bool = False
    """Whether its steps count the environment's frames, and not the agent's actions."""
    late_notes: Sequence[str] = ()
    """Notes that grow as checkpoints are loaded, such as a setting that the data settled."""
    configuration: Mapping[str, Value] = field(default_factory=dict)
    """The settings that the trainer saved, by their dotted names, without the seed, paths, names,
    hardware and what is logged. Runs that differ only in their seeds have equal ones."""
    seed: int | None = None
    """The training's, where the run records it."""
    plans: bool = False
    """Whether the trainer acts by planning, so that `returns` are not those of the `policy`."""
