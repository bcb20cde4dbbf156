"""The steps that every weight mapping is made of.

Widths and kernels are read off the weights. What shapes cannot show, a mapping supplies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.dreamer import Architecture, WorldModel
from worldlemma.dreamer.architecture import ImageDecoder, ImageEncoder, Recurrence, Stack, Style
from worldlemma.dreamer.layers import ACTIVATIONS
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.settings import Settings

JAX_ACTIVATIONS = {name: name for name in ACTIVATIONS} | {"gelu": "gelu_tanh", "swish": "silu"}
TORCH_ACTIVATIONS = {
    **{name: name.lower() for name in ("SiLU", "ReLU", "ELU", "GELU", "Mish", "Tanh", "SELU")},
    **{name: name.lower() for name in ("CELU", "ReLU6", "Sigmoid", "Softplus")},
    **{"LeakyReLU": "leaky_relu", "Identity": "none"},
}
# The field of `Architecture` that describes each of the model's MLPs.
_STACK_FIELDS = {
    "rssm.prior_net": "prior",
    "rssm.posterior_net": "posterior",
    "vector_encoder": "vector_encoder",
    "vector_decoder": "vector_decoder",
    "reward_head": "reward",
    "continue_head": "continuation",
}


@dataclass(frozen=True)
class Spelling:
    """What a trainer appends to the name of a layer or a norm."""

    weight: str
    bias: str
    scale: str
    shift: str
    jax: bool
    """Whether kernels are stored with their inputs before their outputs, after any window."""


TORCH = Spelling(".weight", ".bias", ".weight", ".bias", jax=False)


@dataclass(frozen=True)
class Part:
    """The stored names of some units, each a layer and its norm, and of a plain layer after."""

    units: Sequence[tuple[str, str]]
    style: Style
    output: str | None = None


@contextmanager
def translating(path: Path) -> Iterator[None]:
    """Name the file in whatever a mapping finds wrong with it."""
    try:
        yield
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"Cannot load {path}. {error}") from error
    except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot load {path}: its weights' shapes do not fit together. Check that the "
            "checkpoint and the configuration come from one run of an unmodified trainer."
        ) from error


class Translation:
    """Takes each of a trainer's weights once, and files it under the model's own name.

    Args:
        path: The checkpoint.
        stored: Its arrays. Those that `owned` does not cover, such as the actor's, are not read.
        owned: The prefixes of the world model's names. All of these must be used.

    Attributes:
        parts: The fields of `Architecture` that describe what has been filed so far.
    """

    def __init__(
        self,
        path: Path,
        stored: Mapping[str, StoredArray],
        spelling: Spelling,
        owned: tuple[str, ...],
    ) -> None:
        self.spelling = spelling
        self.left = {name: array for name, array in stored.items() if name.startswith(owned)}
        self.weights: dict[str, Tensor] = {}
        self.parts: dict[str, Any] = {}
        if sum(array.nbytes for array in self.left.values()) > path.stat().st_size:
            raise InputError("Its weights are larger than the file. Restore it from a copy.")

    def has(self, layer: str) -> bool:
        """Whether the trainer has a layer of this name."""
        return layer + self.spelling.weight in self.left

    def count(self, layer: str, stride: int = 1) -> int:
        """How many layers there are named `layer.format(i)`, for i = 0, stride, ..."""
        found = 0
        while self.has(layer.format(found * stride)):
            found += 1
        return found

    def take(self, name: str) -> Tensor:
        """Read a stored array."""
        if name not in self.left:
            raise InputError(
                f"It lacks the weight {name}. Check that the checkpoint and the configuration "
                "come from one run of a supported trainer."
            )
        array = self.left.pop(name)
        if array.dtype.kind != "f" and not array.bfloat16:
            raise InputError(f"Its weight {name} holds {array.dtype}, not floating-point numbers.")
        tensor = torch.from_numpy(array.read())
        return tensor.bfloat16() if array.bfloat16 else tensor  # exact, and records the precision

    def ignore(self, *prefixes: str) -> None:
        """Leave out a part that the audit has no use for."""
        self.left = {name: a for name, a in self.left.items() if not name.startswith(prefixes)}

    def layer(self, target: str, source: str, *, bias: bool = True) -> Tensor:
        """File a layer, and give its weight in torch's layout."""
        weight = self.take(source + self.spelling.weight)
        if self.spelling.jax and weight.ndim in (2, 4):
            weight = weight.T if weight.ndim == 2 else weight.permute(3, 2, 0, 1)
        self.weights[f"{target}.weight"] = weight
        if bias:
            self.weights[f"{target}.bias"] = self.take(source + self.spelling.bias)
        return weight

    def norm(self, target: str, source: str, style: Style) -> None:
        """File a norm's scale and shift, where it has them."""
        if style.norm != "none":
            self.weights[f"{target}.scale"] = self.take(source + self.spelling.scale)
        if style.norm == "layer":
            self.weights[f"{target}.shift"] = self.take(source + self.spelling.shift)

    def unit(self, target: str, names: tuple[str, str], style: Style) -> Tensor:
        """File a layer and its norm, and give the layer's weight."""
        weight = self.layer(f"{target}.layer", names[0], bias=style.bias)
        self.norm(f"{target}.norm", names[1], style)
        return weight

    def units(self, target: str, part: Part) -> list[Tensor]:
        """File a part's units and its output layer, and give the units' weights."""
        weights = [
            self.unit(f"{target}.units.{i}", n, part.style) for i, n in enumerate(part.units)
        ]
        if part.output:
            self.layer(f"{target}.output", part.output)
        return weights

    def stack(self, target: str, part: Part) -> Stack:
        """File an MLP."""
        stack = Stack(tuple(len(weight) for weight in self.units(target, part)), part.style)
        if target in _STACK_FIELDS:
            self.parts[_STACK_FIELDS[target]] = stack
        return stack

    def first(self, target: str) -> str:
        """The name of the first weight of the MLP `target`."""
        name = f"{target}.units.0.layer.weight"
        return name if name in self.weights else f"{target}.output.weight"

    def move_last(self, name: str, start: int, size: int) -> None:
        """Reorder a dense weight's inputs, so that `size` of them from `start` come last."""
        before, moved, after = self.weights[name].tensor_split([start, start + size], 1)
        self.weights[name] = torch.cat([before, after, moved], 1)

    @property
    def stoch(self) -> int:
        """The size of z, once the prior is filed."""
        return len(self.weights["rssm.prior_net.output.weight"])

    @property
    def seen_deter(self) -> int:
        """The size of h in the posterior's input, once the cell is filed and `absolute` is set."""
        return 0 if self.parts.get("absolute") else int(self.parts["recurrence"].deter)

    @property
    def vector_width(self) -> int:
        """The size of the vector encoder's output; 0 until one is filed."""
        stack: Stack | None = self.parts.get("vector_encoder")
        return stack.widths[-1] if stack else 0

    def head(self, target: str, part: Part, *, stoch_first: bool) -> None:
        """File an MLP that reads (h, z), or (z, h) if `stoch_first`."""
        self.stack(target, part)
        if stoch_first:
            self.move_last(self.first(target), 0, self.stoch)

    def dense_cell(
        self,
        message: tuple[str, str],
        gates: tuple[str, str],
        style: Style,
        start: str | None,
        action_clip: float = 0.0,
    ) -> None:
        """File the cell with one dense layer of gates, and its learned start if it has one."""
        hidden = len(self.unit("rssm.cell.input", message, style))
        has_bias = style.bias and gates[0] + self.spelling.bias in self.left
        weight = self.unit("rssm.cell.gates", gates, replace(style, bias=has_bias))
        if style.bias and not has_bias:  # SheepRL's gates never have one
            self.weights["rssm.cell.gates.layer.bias"] = weight.new_zeros(len(weight))
        if start:
            self.weights["rssm.start"] = self.take(start).flatten()
        self.parts["recurrence"] = Recurrence(
            len(weight) // 3,
            hidden,
            style,
            learned_start=start is not None,
            action_clip=action_clip,
        )

    def image_encoder(
        self, part: Part, sizes: Iterable[Sequence[Any]] = (), **options: Any
    ) -> None:
        """File the convolutions of the encoder, after the cell, the posterior and any MLP encoder.

        Weights show only a frame's area, so the first of `sizes` that fits is taken, or a square.
        """
        weights = self.units("encoder", part)
        channels = tuple(len(weight) for weight in weights)
        encoder = ImageEncoder(channels, part.style, weights[0].shape[-1], **options)
        self.parts |= {"encoder": encoder, "image": self._frame_shape(encoder, sizes)}

    def _frame_shape(
        self, encoder: ImageEncoder, sizes: Iterable[Sequence[Any]]
    ) -> tuple[int, int, int]:
        seen = self.weights[self.first("rssm.posterior_net")].shape[1]
        features = seen - self.seen_deter - self.vector_width
        cells = features // encoder.channels[-1]
        factor = 2 ** (len(encoder.channels) - encoder.outer)
        colours = self.weights["encoder.units.0.layer.weight"].shape[1]
        for size in (*sizes, [math.isqrt(cells) * factor] * 2):
            sides = [n for n in size if type(n) is int and 0 < n <= 2**14 and n % factor == 0]
            if len(sides) == 2 and sides[0] * sides[1] == cells * factor**2:
                return sides[0], sides[1], colours
        raise InputError(
            f"Its {features} image features fit no square frame. Supply image_size, as 64x96."
        )

    def image_decoder(
        self,
        part: Part,
        kernels: Literal["torch", "flipped", "convolution"],
        *,
        outer: bool = False,
        **options: Any,
    ) -> ImageDecoder:
        """File the convolutions of the decoder.

        `kernels` says how transposed ones are stored: as torch does, so but mirrored, or as the
        kernel of the plain convolution over the zero-filled grid.
        """
        self.units("decoder", part)
        names = [f"decoder.units.{i}.layer.weight" for i in range(len(part.units))]
        names.append("decoder.output.weight")
        doubling = names[:-1] if outer else names
        transposed = options.get("upsample", "transpose") == "transpose"
        if transposed and kernels != "torch":
            for name in doubling:
                weight = self.weights[name].flip(2, 3)
                self.weights[name] = weight if kernels == "flipped" else weight.transpose(0, 1)
        channels = tuple(
            self.weights[name].shape[0 if transposed and name in doubling else 1] for name in names
        )
        image = self.parts["image"]
        decoder = self.parts["decoder"] = ImageDecoder(
            channels,
            part.style,
            grid=(image[0] >> len(doubling), image[1] >> len(doubling)),
            kernel=self.weights[names[0]].shape[-1],
            outer_kernel=self.weights[names[-1]].shape[-1] if outer else 0,
            **options,
        )
        return decoder

    def vector_decoder(self, part: Part, heads: Sequence[str], *, stoch_first: bool) -> None:
        """File a decoder, provided that its `heads`, in order, predict the whole vector."""
        if not heads or not all(self.has(head) for head in heads):
            return
        outputs = sum(self.left[head + self.spelling.bias].shape[0] for head in heads)
        if outputs != self.weights[self.first("vector_encoder")].shape[1]:
            return
        weights, biases = [], []
        for head in heads:
            weights.append(self.layer("vector_decoder.output", head))
            biases.append(self.weights["vector_decoder.output.bias"])
        self.weights["vector_decoder.output.weight"] = torch.cat(weights)
        self.weights["vector_decoder.output.bias"] = torch.cat(biases)
        self.head("vector_decoder", part, stoch_first=stoch_first)

    def build(self, *, classes: int, **settings: Any) -> WorldModel:
        """The model, given the `Architecture` fields that the filed weights do not show."""
        if self.left:
            raise InputError(
                f"The model has no place for its weight {min(self.left)}, one of {len(self.left)} "
                "left over. Audit a modified model through audit_encoder instead."
            )
        if classes < 1 or self.stoch % classes:
            raise InputError(
                f"Its latent of {self.stoch} entries is not made of groups of {classes} classes. "
                "Only categorical latents are rebuilt."
            )
        if self.parts["recurrence"].blocks:
            actions = self.weights["rssm.cell.inputs.2.layer.weight"].shape[1]
        else:
            actions = self.weights["rssm.cell.input.layer.weight"].shape[1] - self.stoch
        vector = self.weights.get(self.first("vector_encoder"))
        architecture = Architecture(
            actions=actions,
            groups=self.stoch // classes,
            classes=classes,
            vector=0 if vector is None else vector.shape[1],
            reward_bins=len(self.weights["reward_head.output.weight"]),
            **self.parts,
            **settings,
        )
        return LoadedAgent(architecture, self.weights)


def reads_stoch_first(head: Settings) -> bool:
    """Whether one of the official trainer's heads reads (z, h) rather than (h, z)."""
    inputs = head.names("inputs") or ("deter", "stoch")
    if sorted(inputs) != ["deter", "stoch"]:
        raise head.refuse("inputs", "worldlemma rebuilds only heads that read deter and stoch.")
    return inputs[0] == "stoch"
