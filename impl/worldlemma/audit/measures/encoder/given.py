"""Measuring an encoder as a user hands it over: any callable, with inputs in any array."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma.audit.measures.encoder import (
    MeasuredEncoder,
    ProtocolName,
    check_protocol,
    check_seed,
    measure_encoder,
)
from worldlemma.audit.measures.encoder.transforms import Transform
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.measuring_mode import measuring_mode, module_behind
from worldlemma.protocols import Described, Encoder

Transforms = Mapping[str, tuple[Callable[[Tensor, float], Tensor], float]]


def measure_given_encoder(
    encoder: object,
    inputs: Tensor | NDArray[Any],
    protocol: ProtocolName,
    seed: int,
    *,
    transforms: Transforms | None,
    region: tuple[int, int] | None,
    device: str | torch.device | None,
) -> MeasuredEncoder:
    """Check the arguments of `audit_encoder`, which describes them, and measure."""
    check_protocol(protocol)
    check_seed(seed)
    encode = as_function(encoder)
    stored = inputs if isinstance(inputs, Tensor) else torch.tensor(np.array(inputs))
    if not stored.is_floating_point():
        raise InputError(
            f"Inputs are {stored.dtype}. Give floats on the scale that the encoder expects, "
            "such as frames.permute(0, 3, 1, 2) / 255."
        )
    data = Inputs(stored)
    _check_symmetries(data, transforms, region)
    model = getattr(encode, "__self__", encode)
    if isinstance(model, Described) and model.traits.unit_pixels:
        data.require_pixels()

    module = module_behind(encode)
    weight = next(module.parameters(), stored) if module is not None else stored
    dtype = torch.float64 if weight.dtype == torch.float64 else data.dtype
    place = resolve_device(weight.device if device is None else device)
    family = {name: Transform(*entry) for name, entry in (transforms or {}).items()}
    with measuring_mode(encode, place, dtype):
        return measure_encoder(
            lambda x, _rows: encode(x),
            data,
            place,
            dtype,
            protocol=protocol,
            seed=seed,
            transforms=family or None,
            region=region,
            root=module,
            picture=False,
        )


def as_function(model: object) -> Callable[[Tensor], Tensor]:
    """A model's `encode` method, or the model itself if it is a plain callable."""
    function = model.encode if isinstance(model, Encoder) else model
    if isinstance(model, str) or not callable(function):
        raise InputError(
            f"Cannot audit a {type(model).__name__}. "
            "Give a torch callable, or an object with an encode(inputs) method."
        )
    return function


def _check_symmetries(
    inputs: Inputs,
    transforms: Mapping[str, tuple[object, float]] | None,
    region: tuple[int, int] | None,
) -> None:
    for name, entry in (transforms or {}).items():
        apply, epsilon = entry if isinstance(entry, Sequence) and len(entry) == 2 else (None, 0)
        if not callable(apply) or not 0 < epsilon < math.inf:
            raise InputError(f"Transform {name!r} must be (apply(inputs, t), a positive step).")
    if region is not None and not (
        inputs.are_images
        and len(region) == 2
        and all(1 < r <= s for r, s in zip(region, inputs.shape[1:], strict=True))
    ):
        raise InputError(f"Region {region} does not lie within inputs of shape {inputs.shape}.")
