"""Small smooth encoders whose derivatives are known exactly.

Shape letters: B batch, N input coordinates, D latent coordinates, K bumps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from worldlemma_spec.outcome import Array

__all__ = ["Bumps", "Network"]


@dataclass(frozen=True, eq=False)
class Network:
    """Affine layers with tanh between them. One layer is an affine map.

    It takes NumPy arrays or torch tensors of shape (..., N) and returns the same
    kind, so a caller may differentiate through it.

    Attributes:
        weights: One matrix for each layer, of shape (outputs, inputs).
        biases: One vector for each layer.
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    def __post_init__(self) -> None:
        # Read-only copies: a function under test must not be able to change the right answer.
        for name in ("weights", "biases"):
            arrays = tuple(np.array(array, np.float64) for array in getattr(self, name))
            for array in arrays:
                array.flags.writeable = False
            object.__setattr__(self, name, arrays)

    @classmethod
    def linear(cls, matrix: Array) -> Network:
        """x ↦ matrix · x."""
        return cls((matrix,), (np.zeros(len(matrix)),))

    @property
    def inputs(self) -> int:
        return int(self.weights[0].shape[1])

    @property
    def outputs(self) -> int:
        return len(self.biases[-1])

    def __call__(self, x: Any) -> Any:
        is_torch = hasattr(x, "new_tensor")
        like_x = x.new_tensor if is_torch else x.__array_namespace__().asarray
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if layer:
                x = x.tanh() if is_torch else x.__array_namespace__().tanh(x)
            x = x @ like_x(weight.T) + like_x(bias)
        return x

    def jacobian(self, point: Array) -> Array:
        """dφ at one point (N,), by the chain rule. Shape (D, N)."""
        jacobian, x = self.weights[0], self.weights[0] @ point + self.biases[0]
        for weight, bias in zip(self.weights[1:], self.biases[1:], strict=True):
            jacobian = weight * (1 - np.tanh(x) ** 2) @ jacobian
            x = weight @ np.tanh(x) + bias
        return jacobian


@dataclass(frozen=True, eq=False)
class Bumps:
    """φ(s) = Σ_k heights_k · tanh(u_k / widths_k), an encoder of the line or of the circle.

    On the line u_k = s − centres_k; on the circle, u_k = sin(s − centres_k). A small width puts
    a tall, narrow bump in dφ, which an average over s hardly sees.

    Attributes:
        centres, widths: Shape (K,).
        heights: Shape (K, D).
    """

    centres: Array
    widths: Array
    heights: Array
    periodic: bool = False

    def __call__(self, s: Array) -> Array:
        """States (B,) to latents (B, D)."""
        offsets = s[:, None] - self.centres
        return np.tanh((np.sin(offsets) if self.periodic else offsets) / self.widths) @ self.heights
