"""Reading a trainer's layers by their stored names, and filing them under the model's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import Stack, Style
from worldlemma.dreamer.layers import ACTIVATIONS
from worldlemma.runs.formats.arrays import StoredArray

JAX_ACTIVATIONS = {name: name for name in ACTIVATIONS} | {"gelu": "gelu_tanh", "swish": "silu"}
TORCH_ACTIVATIONS = {
    **{name: name.lower() for name in ("SiLU", "ReLU", "ELU", "GELU", "Mish", "Tanh", "SELU")},
    **{name: name.lower() for name in ("CELU", "ReLU6", "Sigmoid", "Softplus")},
    **{"LeakyReLU": "leaky_relu", "Identity": "none"},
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


class Filing:
    """Takes each of a trainer's weights once, and files it under the model's own name.

    Args:
        path: The checkpoint.
        stored: Its arrays. Those that `owned` does not cover are not read.
        owned: The prefixes of the names to file. All of these must be used.
    """

    def __init__(
        self,
        path: Path,
        stored: Mapping[str, StoredArray],
        spelling: Spelling,
        owned: tuple[str, ...] = ("",),
    ) -> None:
        self.spelling = spelling
        self.left = {name: array for name, array in stored.items() if name.startswith(owned)}
        self.weights: dict[str, Tensor] = {}
        if sum(array.nbytes for array in self.left.values()) > path.stat().st_size:
            raise InputError("Its weights are larger than the file. Restore it from a copy.")

    def has(self, layer: str) -> bool:
        """Whether the trainer has a layer of this name."""
        return layer + self.spelling.weight in self.left

    def outputs(self, layer: str) -> int:
        """The size of a layer's bias; 0 if there is no such layer."""
        bias = self.left.get(layer + self.spelling.bias)
        return bias.shape[0] if bias else 0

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
        return Stack(tuple(len(weight) for weight in self.units(target, part)), part.style)

    def dense(self, source: str) -> tuple[Tensor, Tensor]:
        """Take a dense layer's weight, in torch's layout, and its bias."""
        weight = self.take(source + self.spelling.weight)
        return weight.t() if self.spelling.jax else weight, self.take(source + self.spelling.bias)

    def join(self, target: str, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """File dense layers on the same input as one, whose outputs are theirs in turn."""
        self.weights[f"{target}.weight"] = torch.cat([weight for weight, _ in layers])
        self.weights[f"{target}.bias"] = torch.cat([bias for _, bias in layers])

    def first(self, target: str) -> str:
        """The name of the first weight of the MLP `target`."""
        name = f"{target}.units.0.layer.weight"
        return name if name in self.weights else f"{target}.output.weight"

    def move_last(self, name: str, start: int, size: int) -> None:
        """Reorder a dense weight's inputs, so that `size` of them from `start` come last."""
        before, moved, after = self.weights[name].tensor_split([start, start + size], 1)
        self.weights[name] = torch.cat([before, after, moved], 1)

    def keep_outputs(self, layer: str, count: int) -> None:
        """Drop the outputs of a filed dense layer that only pad it."""
        for name in (f"{layer}.weight", f"{layer}.bias"):
            self.weights[name] = self.weights[name][:count]

    def finish(self) -> dict[str, Tensor]:
        """The filed weights, provided that none is left over."""
        if self.left:
            raise InputError(
                f"The model has no place for its weight {min(self.left)}, one of {len(self.left)} "
                "left over. Audit a modified model through audit_encoder instead."
            )
        return self.weights
