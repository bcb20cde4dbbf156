"""What the auditor needs from a model and from a training run.

The readers produce these objects and the auditor consumes them, so neither imports the other.
Shape letters: N clips, T time, B batch, A actions, E features, Z latent probabilities.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

__all__ = ["Checkpoint", "Clips", "Encoder", "Replay", "Returns", "Run", "SequenceModel", "Trace"]

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor


@runtime_checkable
class Encoder(Protocol):
    """The least that can be audited."""

    def encode(self, inputs: Tensor) -> Tensor:
        """Images (B, C, H, W) in [0, 1], or vectors (B, D), to features (B, E)."""


@dataclass(frozen=True)
class Trace:
    """A world model's pass over N clips of T steps."""

    context: Tensor
    """(N, T, ·): whatever `posterior` needs besides the frame, such as the recurrent state."""
    posterior: Tensor
    """(N, T, Z): the latent after seeing frame t."""
    prior: Tensor
    """(N, T, Z): the same latent, predicted before seeing frame t."""
    reconstruction: Tensor | None
    """Shaped and scaled like the inputs. None without a decoder."""
    reward: Tensor | None
    """(N, T): the predicted reward that arrived with frame t. None without a reward head."""


@runtime_checkable
class SequenceModel(Encoder, Protocol):
    """An encoder with dynamics: adds the prediction errors and the posterior latent."""

    def trace(self, inputs: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor) -> Trace:
        """Filter clips, laid out as in `Clips` with inputs as for `encode`. Repeatable."""

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        """The latent (B, Z) of each input, given its row of `Trace.context`."""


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


class Replay(Protocol):
    """Stored experience, read a piece at a time."""

    def sample(self, count: int, length: int, seed: int) -> Clips:
        """Up to `count` clips that do not overlap, spread over the replay and in its order.

        Gives fewer clips, and then shorter ones, when the replay is small.

        Raises:
            InputError: If there is no usable experience.
        """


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
    settings that load them. Without it, auditing again loads one checkpoint to look for a change
    of architecture."""
