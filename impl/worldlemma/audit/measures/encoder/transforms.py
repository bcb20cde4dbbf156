"""One-parameter families of transformations: the symmetries that an audit tests."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ROTATION_STEP = math.radians(5)


class Transform(NamedTuple):
    """`apply(inputs, t)` transforms a batch by the amount t; differences use t = ±epsilon."""

    apply: Callable[[Tensor, float], Tensor]
    epsilon: float


def rotate(images: Tensor, angle: float) -> Tensor:
    """Rotate images (B, C, H, W) about their centre, by an angle in radians."""
    cos, sin = math.cos(angle), math.sin(angle)
    return _resample(images, (cos, -sin, 0.0, sin, cos, 0.0))


def scale(images: Tensor, amount: float) -> Tensor:
    """Magnify images about their centre by the factor 1 + amount."""
    return _resample(images, (1 / (1 + amount), 0.0, 0.0, 0.0, 1 / (1 + amount), 0.0))


def shift_x(images: Tensor, pixels: float) -> Tensor:
    """Move images right by a whole number of pixels."""
    return functional.pad(images, (round(pixels), -round(pixels)))


def shift_y(images: Tensor, pixels: float) -> Tensor:
    """Move images down by a whole number of pixels."""
    return functional.pad(images, (0, 0, round(pixels), -round(pixels)))


IMAGE_TRANSFORMS = {
    "rotation": Transform(rotate, ROTATION_STEP),
    "translation_x": Transform(shift_x, 1.0),
    "translation_y": Transform(shift_y, 1.0),
    "scale": Transform(scale, 0.05),
}
"""The paper's perturbations (Section 3.2): bilinear, with zeros moving in at the edges."""


def within(transform: Transform, region: tuple[int, int]) -> Transform:
    """The transform on the top-left (height, width) of each image, leaving the rest alone."""
    height, width = region

    def apply(images: Tensor, amount: float) -> Tensor:
        result = images.clone()
        result[..., :height, :width] = transform.apply(images[..., :height, :width], amount)
        return result

    return Transform(apply, transform.epsilon)


def _resample(images: Tensor, source: tuple[float, ...]) -> Tensor:
    """Each output pixel reads the position that the 2 × 3 map `source` sends it to."""
    grid = _grid(source, *images.shape[-2:]).to(images)
    # With the batch as channels, the interpolation weights are worked out once.
    planes = images.reshape(1, -1, *images.shape[-2:])
    return functional.grid_sample(planes, grid, align_corners=False).view(images.shape)


@lru_cache(maxsize=16)
def _grid(source: tuple[float, ...], height: int, width: int) -> Tensor:
    # grid_sample's coordinates span [-1, 1] on both axes, which would shear a wide image.
    half = torch.tensor([width / 2, height / 2, 1], dtype=torch.float64)
    theta = torch.tensor(source, dtype=torch.float64).view(2, 3) * half / half[:2, None]
    return functional.affine_grid(theta[None], [1, 1, height, width], align_corners=False)
