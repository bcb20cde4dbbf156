"""Measuring an encoder as a user hands it over: any callable, with inputs in any array."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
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
from worldlemma.audit.measures.encoder.observations import Observations, adapt, from_integers
from worldlemma.audit.measures.encoder.transforms import Transform
from worldlemma.audit.measures.estimate import Unmeasured
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.measuring_mode import measuring_mode
from worldlemma.audit.measures.modules import modules_of, unwrapped
from worldlemma.protocols import Described, Encoder

Transforms = Mapping[str, tuple[Callable[[Tensor, float], Tensor], float]]


def measure_given_encoder(
    encoder: object,
    inputs: Observations,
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
    model = getattr(encode, "__self__", encode)
    adapted = adapt(encode, inputs)
    stored = adapted.stored
    weights = (weight for module in modules_of(encode).values() for weight in module.parameters())
    weight = next(weights, stored)
    # Counts may be so large that float32 would lose a small step from them.
    narrow = stored.dtype in (torch.uint8, torch.float16, torch.bfloat16, torch.float32)
    dtype = torch.float32 if narrow and weight.dtype != torch.float64 else torch.float64
    place = resolve_device(weight.device if device is None else device)
    data = Inputs(stored)
    _check_symmetries(data, transforms, region)
    if isinstance(model, Described) and model.traits.unit_pixels:
        data.require_pixels()
        if not stored.is_floating_point():
            raise InputError("Give this model floats in [0, 1]: frames.permute(0, 3, 1, 2) / 255.")

    family = {name: Transform(*entry) for name, entry in (transforms or {}).items()}
    with measuring_mode(encode, place, dtype, seed):
        if not stored.is_floating_point():
            adapted = from_integers(adapted, place, dtype)
        measured = measure_encoder(
            adapted.encode,
            data,
            place,
            dtype,
            protocol=protocol,
            seed=seed,
            transforms=family or None,
            region=region,
            root=encode,
            uses_rows=adapted.uses_rows,
            continuous=adapted.continuous,
            picture=False,
        )
    if measured.not_finite and isinstance(failure := measured.figures["kappa"], Unmeasured):
        raise InputError(failure.reason)
    return replace(measured, notes=adapted.notes + measured.notes)


def as_function(model: object) -> Callable[[Tensor], Tensor]:
    """A model's `encode` method, or the model itself if it is a plain callable."""
    model = unwrapped(model)
    function = model.encode if isinstance(model, Encoder) else model
    if isinstance(model, str) or not callable(function):
        held = ", ".join(modules_of(model))
        raise InputError(
            f"Cannot audit a {type(model).__name__}. "
            "Give a torch callable, or an object with an encode(inputs) method."
            + (f" This one holds the modules {held}." if held else "")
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
