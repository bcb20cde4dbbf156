"""The data of the paper's Figure 11: where a small rotation moves each latent."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from worldlemma.audit.measures.encoder.checked import CheckedEncoder
from worldlemma.audit.measures.encoder.transforms import ROTATION_STEP, rotate
from worldlemma.audit.measures.inputs import evenly_spaced
from worldlemma.audit.measures.png import as_png

_POINTS = 48


@dataclass(frozen=True, kw_only=True)
class LeePicture:
    """Some latents, and where a rotation moves them."""

    frames: list[str]
    """One input turned by −5°, 0° and +5°, as base64 PNG."""
    points: list[list[float]]
    displacements: list[list[float]]
    mean_cosine: float
    """Between the displacements of different inputs, in the whole latent space."""


def lee_picture(encoder: CheckedEncoder) -> LeePicture | None:
    """Latents and their displacements under +5°, on the two leading directions of both.

    None for vectors, and where nothing moves.
    """
    if not encoder.inputs.are_images:
        return None
    rows = evenly_spaced(len(encoder.inputs), _POINTS)
    images, latents = encoder.take(rows), encoder.latents[rows].double()
    moves = encoder(rotate(images, ROTATION_STEP), rows).double() - latents
    directions = torch.nn.functional.normalize(moves[moves.norm(dim=1) > 0])
    count = len(directions)
    if count < 2 or latents.shape[1] < 2:
        return None
    cloud = torch.cat([latents, latents + moves])
    plane = torch.linalg.svd(cloud - cloud.mean(0), full_matrices=False).Vh[:2].T
    shown = images[len(images) // 2][None]
    return LeePicture(
        frames=[as_png(rotate(shown, turn * ROTATION_STEP)[0]) for turn in (-1, 0, 1)],
        points=((latents - cloud.mean(0)) @ plane).tolist(),
        displacements=(moves @ plane).tolist(),
        mean_cosine=float((directions.sum(0).square().sum() - count) / (count * (count - 1))),
    )
