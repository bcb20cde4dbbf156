"""Small ReLU networks that keep all their weights in one vector.

Adam's step and a running average are then one operation each, and twin critics share every
matrix product.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm


@torch.no_grad()
def initialise(tensors: Iterable[Tensor], fan_in: int, generator: torch.Generator) -> None:
    """As `nn.Linear` does, but from a CPU generator, so a seed means the same on every device."""
    for tensor in tensors:
        tensor.copy_((2 * torch.rand(tensor.shape, generator=generator) - 1) * fan_in**-0.5)


def perceptron(
    sizes: Sequence[int], generator: torch.Generator, *, normalised: bool = False
) -> nn.Sequential:
    """An ordinary ReLU network. If `normalised`, each hidden layer is, before its ReLU."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(sizes):
        if layers:
            layers += [nn.LayerNorm(fan_in, elementwise_affine=False)] * normalised + [nn.ReLU()]
        layers.append(nn.Linear(fan_in, fan_out, device="meta").to_empty(device="cpu"))
        initialise(layers[-1].parameters(), fan_in, generator)
    return nn.Sequential(*layers)


class Perceptrons:
    """C networks like `perceptron`'s, of one shape, evaluated together.

    Attributes:
        weights: Every weight and bias, as one vector, with the last layer's at the end.
        gradient: Where a loss's gradient at `weights` goes.
        layers: Views of `weights`: each layer's matrix (C, in, out) and bias (C, 1, out).
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        count: int,
        normalised: bool,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        self.sizes, self.count, self.normalised = tuple(sizes), count, normalised
        total = sum(count * (fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))
        self.weights, self.gradient = (torch.zeros(total, device=device) for _ in range(2))
        self.layers = self.views(self.weights)
        for matrix, bias in self.layers:
            initialise([matrix, bias], matrix.shape[1], generator)

    def views(self, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's part of a vector that is laid out as `weights` is."""
        views = []
        for fan_in, fan_out in pairwise(self.sizes):
            sizes = [self.count * fan_in * fan_out, self.count * fan_out]
            matrix, bias, vector = vector.split([*sizes, len(vector) - sum(sizes)])
            views.append((matrix.view(self.count, -1, fan_out), bias.view(self.count, 1, fan_out)))
        return views

    def __call__(self, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
        """The outputs (C, B, out) for inputs (B, in), under its own or other weights."""
        *hidden, last = self.layers if weights is None else self.views(weights)
        units = inputs.expand(self.count, -1, -1)
        for matrix, bias in hidden:
            units = torch.baddbmm(bias, units, matrix)
            units = (layer_norm(units, units.shape[-1:]) if self.normalised else units).relu()
        return torch.baddbmm(last[1], units, last[0])

    @torch.no_grad()
    def as_modules(self) -> list[nn.Sequential]:
        """Copies of the C perceptrons, as ordinary modules on the CPU."""
        copies = []
        for index in range(self.count):
            copies.append(perceptron(self.sizes, torch.Generator(), normalised=self.normalised))
            linears = (layer for layer in copies[-1] if isinstance(layer, nn.Linear))
            for linear, (matrix, bias) in zip(linears, self.layers, strict=True):
                linear.load_state_dict({"weight": matrix[index].T, "bias": bias[index, 0]})
        return copies

    def substitute(self, matrix: Tensor, offset: Tensor) -> None:
        """Give for x what it gave for x `matrix` + `offset`, in its first F inputs."""
        first, bias = self.layers[0]
        rows = first[:, : len(matrix)]
        bias += offset[None] @ rows
        rows.copy_(matrix @ rows)
