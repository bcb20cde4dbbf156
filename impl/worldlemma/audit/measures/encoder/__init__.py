"""Measuring one representation: its geometry, its dependence and its symmetry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import nn

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.measures.encoder.checked import CheckedEncoder, RowEncoder
from worldlemma.audit.measures.encoder.dependence import measure_dependence
from worldlemma.audit.measures.encoder.jacobian import measure_jacobian
from worldlemma.audit.measures.encoder.layers import Layer, inspect_layers
from worldlemma.audit.measures.encoder.occupancy import measure_occupancy
from worldlemma.audit.measures.encoder.picture import LeePicture, lee_picture
from worldlemma.audit.measures.encoder.probes import probe
from worldlemma.audit.measures.encoder.scatter import Scatter
from worldlemma.audit.measures.encoder.symmetry import measure_symmetry
from worldlemma.audit.measures.encoder.transforms import Transform
from worldlemma.audit.measures.estimate import Figures
from worldlemma.audit.measures.inputs import Inputs

ProtocolName = Literal["fast", "paper"]


@dataclass(frozen=True, kw_only=True)
class MeasuredEncoder:
    """All that was found of one encoder."""

    figures: Figures
    notes: tuple[str, ...]
    """Where the method had to differ from the usual one."""
    units: int
    """The width of the latent."""
    layers: tuple[Layer, ...]
    picture: LeePicture | None


def measure_encoder(
    encode: RowEncoder,
    inputs: Inputs,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    *,
    protocol: ProtocolName = "fast",
    seed: int = 0,
    transforms: Mapping[str, Transform] | None = None,
    region: tuple[int, int] | None = None,
    root: nn.Module | None = None,
    picture: bool = True,
    progress: Progress = silent,
) -> MeasuredEncoder:
    """Measure an encoder whose model is in `measuring_mode`. `root` names its layers.

    Each family has a generator of its own, so that it draws the same numbers at every checkpoint
    however many the others needed.

    Raises:
        InputError: If the encoder fails on the inputs, is random, or mixes the rows of a batch.
    """
    encoder = CheckedEncoder(encode, inputs, device, dtype, progress)
    fast = protocol == "fast"
    ordering, probing, starting, sketching, rolling = np.random.default_rng(seed).spawn(5)
    order = torch.from_numpy(ordering.permutation(len(inputs)))

    scatter = Scatter(encoder.latents.cpu().numpy())
    progress("dependence", 0, 1)
    figures = measure_occupancy(scatter, sketching) | measure_dependence(scatter, rolling)
    del scatter  # the largest thing in memory

    probed = probe(encoder, order, _for_torch(probing), fast=fast)
    spectrum, notes = measure_jacobian(encoder, order, probed.mean_squares, _for_torch(starting))
    symmetry = measure_symmetry(encoder, order, fast=fast, transforms=transforms, region=region)
    pair = torch.arange(2)
    return MeasuredEncoder(
        figures=figures | probed.figures | spectrum | symmetry,
        notes=tuple(notes),
        units=encoder.latents.shape[1],
        layers=inspect_layers(lambda: encoder(encoder.take(pair), pair), root),
        picture=lee_picture(encoder) if picture else None,
    )


def check_protocol(protocol: str) -> None:
    """Refuse an unknown protocol."""
    if protocol not in get_args(ProtocolName):
        raise InputError(f"Unknown protocol {protocol!r}. Use 'fast' or 'paper'.")


def check_seed(seed: int) -> None:
    """Refuse a seed that NumPy would."""
    if seed < 0:
        raise InputError(f"The seed is {seed}. Use a whole number from 0.")


def _for_torch(rng: np.random.Generator) -> torch.Generator:
    return torch.Generator().manual_seed(int(rng.integers(2**62)))
