"""Measuring one representation: its geometry, its dependence and its symmetry."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.measures.encoder import dependence, jacobian, occupancy, probes, symmetry
from worldlemma.audit.measures.encoder.checked import (
    CheckedEncoder,
    EncoderError,
    NotFiniteError,
    RowEncoder,
)
from worldlemma.audit.measures.encoder.layers import Layer, are_frozen, inspect_layers, modules_used
from worldlemma.audit.measures.encoder.picture import LeePicture, lee_picture
from worldlemma.audit.measures.encoder.scatter import Scatter
from worldlemma.audit.measures.encoder.sufficiency import withhold
from worldlemma.audit.measures.encoder.transforms import Transform
from worldlemma.audit.measures.estimate import Figures, unmeasured
from worldlemma.audit.measures.inputs import Inputs

ProtocolName = Literal["fast", "paper"]

NAMES = (*occupancy.NAMES, *dependence.NAMES, *probes.NAMES, *jacobian.NAMES, *symmetry.NAMES)


@dataclass(frozen=True, kw_only=True)
class MeasuredEncoder:
    """All that was found of one encoder."""

    figures: Figures
    """One for each of `NAMES`."""
    notes: tuple[str, ...] = ()
    """Where the method had to differ from the usual one."""
    units: int | None = None
    """The width of the latent."""
    input_rank: float = 0.0
    """The inputs' own effective rank, up to 16. A sound encoder's need be no higher."""
    layers: tuple[Layer, ...] = ()
    picture: LeePicture | None = None
    frozen: bool = False
    """Whether none of the weights that it uses asks for a gradient."""
    not_finite: bool = False
    """Whether it returns NaN, infinity or overflowing values, so that nothing was measured."""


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
    root: object = None,
    uses_rows: bool = True,
    continuous: bool = True,
    picture: bool = True,
    progress: Progress = silent,
) -> MeasuredEncoder:
    """Measure an encoder whose model is in `measuring_mode`.

    Each family has a generator of its own, so that it draws the same numbers at every checkpoint
    however many the others needed.

    Args:
        root: The agent or module within which the layers are named.
        uses_rows: False if `encode` ignores its rows. Equal inputs are then encoded once.
        continuous: False if the inputs are codes, which cannot be moved a little.

    Raises:
        InputError: If the encoder fails on the inputs, is random, or mixes the rows of a batch.
    """
    try:
        encoder = CheckedEncoder(encode, inputs, device, dtype, progress, uses_rows=uses_rows)
        scatter = Scatter(encoder.latents)
    except NotFiniteError as error:
        return MeasuredEncoder(figures=unmeasured(str(error), *NAMES), not_finite=True)
    fast = protocol == "fast"
    ordering, probing, starting, sketching, rolling = np.random.default_rng(seed).spawn(5)
    order = torch.from_numpy(ordering.permutation(len(inputs)))

    progress("dependence", 0, 1)
    figures = unmeasured("The inputs are codes, which cannot be moved a little.", *NAMES)
    figures |= occupancy.measure_occupancy(scatter, inputs.principal_deviations, sketching)
    figures |= dependence.measure_dependence(scatter, rolling)
    width, varying, persistence = scatter.width, scatter.units, scatter.persistence
    del scatter  # the largest thing in memory

    notes: list[str] = []
    drawn = None
    if continuous:
        mean_squares = np.empty(0)
        with _kept_apart(figures, probes.NAMES):
            probed = probes.probe(encoder, order, _for_torch(probing), fast=fast)
            figures |= probed.figures
            mean_squares = probed.mean_squares
        with _kept_apart(figures, jacobian.NAMES):
            found, notes = jacobian.measure_jacobian(
                encoder, order, mean_squares, _for_torch(starting)
            )
            figures |= found
        with _kept_apart(figures, symmetry.NAMES):
            figures |= symmetry.measure_symmetry(
                encoder, order, fast=fast, transforms=transforms, region=region
            )
        with suppress(EncoderError):
            drawn = lee_picture(encoder) if picture else None

    pair = torch.arange(2)
    used = modules_used(lambda: encoder(encoder.take(pair), pair))
    figures, few = withhold(figures, inputs, width=width, units=varying, persistence=persistence)
    return MeasuredEncoder(
        figures=figures,
        notes=(*sorted(encoder.notes), *notes, *few),
        units=width,
        input_rank=occupancy.effective_rank(inputs.principal_deviations),
        layers=inspect_layers(used, root),
        picture=drawn,
        frozen=are_frozen(used),
    )


@contextmanager
def _kept_apart(figures: Figures, names: tuple[str, ...]) -> Iterator[None]:
    """An encoder that fails just off its inputs, as a root of a pixel does, loses only these."""
    try:
        yield
    except EncoderError as error:
        figures |= unmeasured(f"This needs inputs that are moved a little. {error}", *names)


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
