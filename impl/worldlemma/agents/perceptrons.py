"""Small ReLU networks with their backward pass written out.

At SAC's sizes, recording and walking an autograd graph costs more than the arithmetic. These
networks keep all their weights in one vector, so Adam and the target average are one operation
each, and twin critics share every matrix product. A test compares the gradients with autograd's.

Against autograd with batched critics, training makes 1.5 times the steps per CPU-second at the
default sizes, and less with wider networks (numerics/test_sac_backward.py).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


@torch.no_grad()
def _initialise(tensors: Iterable[Tensor], fan_in: int, generator: torch.Generator) -> None:
    """As `nn.Linear` does, but from a CPU generator, so a seed means the same on every device."""
    for tensor in tensors:
        tensor.copy_((2 * torch.rand(tensor.shape, generator=generator) - 1) * fan_in**-0.5)


def autograd_perceptron(sizes: Sequence[int], generator: torch.Generator) -> nn.Sequential:
    """An ordinary ReLU network, for the baselines' own losses."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(sizes):
        linear = nn.Linear(fan_in, fan_out, device="meta").to_empty(device="cpu")
        _initialise(linear.parameters(), fan_in, generator)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Perceptrons:
    """C multilayer perceptrons of one shape, evaluated together.

    Attributes:
        weights: Every weight and bias, as one vector. `backward` fills its `grad`.
        layers: Views of `weights`: each layer's matrix (C, in, out) and bias (C, 1, out).
    """

    def __init__(
        self, sizes: Sequence[int], *, count: int, generator: torch.Generator, device: torch.device
    ) -> None:
        self._shapes = [(count, fan_in + 1, fan_out) for fan_in, fan_out in pairwise(sizes)]
        total = sum(count * rows * columns for _, rows, columns in self._shapes)
        self.weights = torch.empty(total, device=device)
        self.weights.grad = torch.zeros_like(self.weights)
        self.layers = self._views(self.weights)
        self._gradients = self._views(self.weights.grad)
        for matrix, bias in self.layers:
            _initialise([matrix, bias], matrix.shape[1], generator)

    def _views(self, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
        views = []
        for count, rows, columns in self._shapes:
            size = count * rows * columns
            layer, vector = vector[:size], vector[size:]
            matrix, bias = layer[: -count * columns], layer[-count * columns :]
            views.append((matrix.view(count, -1, columns), bias.view(count, 1, columns)))
        return views

    @torch.no_grad()
    def as_modules(self) -> list[nn.Sequential]:
        """Copies of the C perceptrons, as ordinary modules on the CPU."""
        sizes = [self.layers[0][0].shape[1], *(columns for _, _, columns in self._shapes)]
        copies = [autograd_perceptron(sizes, torch.Generator()) for _ in range(self._shapes[0][0])]
        for index, copy in enumerate(copies):
            for linear, (matrix, bias) in zip(list(copy)[::2], self.layers, strict=True):
                linear.load_state_dict({"weight": matrix[index].T, "bias": bias[index, 0]})
        return copies

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """The activations (C, B, ·) for inputs (B, in): the inputs first, the outputs last."""
        activations = [inputs.expand(self._shapes[0][0], -1, -1)]
        for matrix, bias in self.layers[:-1]:
            activations.append(torch.baddbmm(bias, activations[-1], matrix).relu_())
        matrix, bias = self.layers[-1]
        return [*activations, torch.baddbmm(bias, activations[-1], matrix)]

    def backward(self, activations: Sequence[Tensor], slope: Tensor, *, learn: int) -> Tensor:
        """Carry a loss's gradient `slope` (C, R, out) at the first R outputs back to the inputs.

        Only the first `learn` of those rows contribute to `weights.grad`, which is overwritten.

        Returns:
            The gradient at the first R inputs, (R, in).
        """
        rows = slope.shape[1]
        for depth in reversed(range(len(self.layers))):
            below = activations[depth][:, :rows]
            matrix_gradient, bias_gradient = self._gradients[depth]
            torch.bmm(below[:, :learn].mT, slope[:, :learn], out=matrix_gradient)
            torch.sum(slope[:, :learn], dim=1, keepdim=True, out=bias_gradient)
            slope = torch.bmm(slope, self.layers[depth][0].mT)
            if depth > 0:
                slope = torch.ops.aten.threshold_backward(slope, below, 0)  # where(below > 0)
        return slope.sum(dim=0)
