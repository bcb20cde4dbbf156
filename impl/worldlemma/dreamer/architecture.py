"""The shape of a DreamerV3 world model, as plain data.

Symbols: h is the deterministic state, z the flattened stochastic state, a the previous action
and e the embedding. A unit is a layer, a norm over its last axis, and an activation. Layouts that
differ only in the order of a concatenation share one description: readers reorder the weights.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from worldlemma._core.errors import InputError

RewardCoding = Literal["symexp_bins", "symlog_bins", "symlog", "linear"]


@dataclass(frozen=True)
class Style:
    """What follows each layer of a part."""

    activation: str = "silu"
    norm: Literal["layer", "rms", "none"] = "layer"
    eps: float = 1e-3
    bias: bool = False
    """Whether the layer before the norm has a bias."""


@dataclass(frozen=True)
class Stack:
    """Dense units, one after another."""

    widths: tuple[int, ...]
    style: Style = Style()


@dataclass(frozen=True)
class ImageEncoder:
    """Convolutional units with SAME padding, each of which halves the image."""

    channels: tuple[int, ...]
    style: Style = Style()
    kernel: int = 4
    downsample: Literal["stride", "pool"] = "stride"
    outer: bool = False
    """Whether the first unit keeps the image's size."""
    residual_blocks: int = 0
    flatten: Literal["hwc", "chw"] = "hwc"


@dataclass(frozen=True)
class ImageDecoder:
    """A projection of (h, z) onto a grid, then convolutions that each double it."""

    channels: tuple[int, ...]
    """The grid's channels, then each unit's. The output layer follows them."""
    style: Style = Style()
    grid: tuple[int, int] = (4, 4)
    kernel: int = 4
    upsample: Literal["transpose", "nearest"] = "transpose"
    crop: int = 1
    """Rows and columns that a transposed convolution drops at the top and left."""
    outer_kernel: int = 0
    """If positive, the output layer has this kernel and keeps the image's size."""
    residual_blocks: int = 0
    blocks: int = 0
    """If positive, h is projected by this many blocks and z separately."""
    stoch_widths: tuple[int, ...] = ()
    """Units on z before its separate projection."""
    normed_grid: bool = False
    sigmoid: bool = False
    """Whether the output is squashed, rather than shifted by 0.5."""


@dataclass(frozen=True)
class Recurrence:
    """The gated recurrent cell."""

    deter: int
    """The size of h."""
    hidden: int
    style: Style = Style()
    blocks: int = 0
    """0: one dense layer with normed gates. Otherwise the block-diagonal cell."""
    block_layers: int = 1
    learned_start: bool = True
    """Whether episodes start from a learned h and its likeliest z, rather than zeros."""
    action_clip: float = 0.0
    """If positive, actions are scaled to at most this magnitude."""


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """How a layer's outputs, first all m and then all s, give independent normals.

    mean = mean_limit tanh(m / mean_limit),    deviation = gain squash(rate s + shift) + floor
    """

    mean_limit: float = 0.0
    """0 leaves m as it is."""
    squash: Literal["sigmoid", "softplus", "abs", "exp"] = "sigmoid"
    rate: float = 1.0
    shift: float = 0.0
    gain: float = 1.0
    floor: float = 0.0


@dataclass(frozen=True)
class Key:
    """One of the observations that are joined into the image, or into the vector."""

    name: str
    width: int
    """Its channels, or its entries."""
    classes: int = 0
    """If positive, the entries are one-hot vectors of this length."""
    decoded: bool = True


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything about a world model but its weights."""

    actions: int
    recurrence: Recurrence
    groups: int
    classes: int
    """z is `groups` one-hot vectors of `classes` entries."""
    gaussian: Gaussian | None = None
    """If given, z is `groups` normal draws instead, and `classes` is 1."""
    prior: Stack
    posterior: Stack
    unimix: float = 0.01
    """The weight of the uniform distribution in the latent probabilities."""
    absolute: bool = False
    """Whether the posterior sees e alone, rather than (h, e)."""
    image: tuple[int, int, int] | None = None
    """Height, width and channels of a frame."""
    image_keys: tuple[Key, ...] = ()
    """The parts of its channels, where they are known."""
    encoder: ImageEncoder | None = None
    decoder: ImageDecoder | None = None
    vector: int = 0
    """The size of the vector observation: the input without an image, an extra beside one."""
    vector_keys: tuple[Key, ...] = ()
    """Its parts, where they are known."""
    vector_encoder: Stack | None = None
    vector_decoder: Stack | None = None
    symlog_inputs: bool = True
    symlog_outputs: bool = True
    observes_reward: bool = False
    """Whether the vector observation is just the reward."""
    reward: Stack | None = None
    reward_coding: RewardCoding = "symlog_bins"
    reward_bins: int = 255
    continuation: Stack | None = None
    folded_discount: float = 1.0
    """The continuation head predicts this times the probability of going on."""

    def __post_init__(self) -> None:
        if (self.image is None) != (self.encoder is None):
            raise InputError("An architecture needs both `image` and `encoder`, or neither.")
        if (self.vector == 0) != (self.vector_encoder is None):
            raise InputError(
                "An architecture needs both `vector` and `vector_encoder`, or neither."
            )
        if self.image is None and self.vector == 0:
            raise InputError("An architecture needs an `image` or a `vector` to observe.")
        if not 0 <= self.unimix <= 1:
            raise InputError(f"unimix is {self.unimix}. It must lie between 0 and 1.")
        if min(self.actions, self.groups, self.classes, *(self.image or ())) < 1:
            raise InputError("Actions, groups, classes and image sizes must be positive.")
        for keys, total in ((self.image_keys, self.colours), (self.vector_keys, self.vector)):
            if keys and sum(key.width for key in keys) != total:
                names = ", ".join(key.name for key in keys)
                raise InputError(f"The widths of {names} do not add up to {total}.")

    @property
    def colours(self) -> int:
        """The image's channels; 0 without one."""
        return self.image[2] if self.image else 0

    @property
    def image_features(self) -> int:
        """The size of the image's part of e."""
        if self.image is None or self.encoder is None:
            return 0
        height, width = self.image[:2]
        odd = self.encoder.downsample == "stride"  # a pool drops an odd row, and a stride pads it
        for _ in range(len(self.encoder.channels) - self.encoder.outer):
            height, width = (height + odd) // 2, (width + odd) // 2
        return height * width * self.encoder.channels[-1]

    @property
    def vector_features(self) -> int:
        """The size of the vector's part of e, which follows the image's."""
        return (self.vector, *self.vector_encoder.widths)[-1] if self.vector_encoder else 0

    @property
    def state_features(self) -> int:
        """The size of (h, z), which the heads read."""
        return self.recurrence.deter + self.groups * self.classes

    def to_dict(self) -> dict[str, Any]:
        """Data that JSON can hold, and `from_dict` reads back."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Architecture:
        """Rebuild an architecture from `to_dict`, checking the type of each field."""
        try:
            architecture: Architecture = _typed(cls, data)
        except TypeError as error:
            raise InputError(f"This is not a world model's architecture: {error}.") from error
        return architecture


def _typed(kind: Any, value: Any) -> Any:
    """`value`, as read from JSON, converted to the annotation `kind`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _typed(parts[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        hints = typing.get_type_hints(kind)
        if unknown := value.keys() - hints.keys():
            raise TypeError(f"unknown fields {sorted(unknown)}")
        return kind(**{name: _typed(hints[name], item) for name, item in value.items()})
    if origin is tuple and isinstance(value, list | tuple):
        if parts[-1] is ... or len(parts) == len(value):
            return tuple(_typed(parts[0], item) for item in value)
    elif (origin is Literal and value in parts) or type(value) is kind:
        return value
    elif kind is float and type(value) is int:
        return float(value)
    raise TypeError(f"{value!r} is not of type {kind}")
