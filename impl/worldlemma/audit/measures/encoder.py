"""Measuring one representation."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma.audit.measures.borrow import borrowed, owner
from worldlemma.audit.measures.dependence import measure_dependence
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.jacobian import measure_jacobian
from worldlemma.audit.measures.occupancy import measure_occupancy
from worldlemma.audit.measures.probes import probe
from worldlemma.audit.measures.scatter import Scatter
from worldlemma.audit.measures.subject import Subject
from worldlemma.audit.measures.symmetry import measure_symmetry
from worldlemma.audit.measures.transforms import Transform
from worldlemma.protocols import Encoder

ProtocolName = Literal["fast", "paper"]


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The figures of one representation, defined in docs/reference/measurements.md.

    A figure that could not be measured is None, with its reason in `unmeasured`.
    """

    # As printed.
    kappa: float
    probe_max: float
    probe_min: float
    tc: float
    lee: float | None
    lee_rotation: float | None
    lee_translation: float | None
    lee_scale: float | None
    # Corrected.
    sigma_max: float | None
    condition: float | None
    stable_rank: float | None
    effective_rank: float | None
    spread: float
    dormant: float
    duplicated: float | None
    tc_debiased: float | None
    tc_score: float | None
    tc_null: float | None
    equivariance_residual: float | None
    equivariance_speed: float | None
    aliasing: float | None

    intervals: Mapping[str, tuple[float, float]]
    """95% intervals, by figure."""
    unmeasured: Mapping[str, str]
    """Why each figure that is None could not be measured."""
    notes: tuple[str, ...]
    """Where the method had to differ from the usual one."""


def audit_encoder(
    encoder: Callable[[Tensor], Tensor] | Encoder,
    inputs: Tensor | NDArray[Any],
    protocol: ProtocolName = "fast",
    seed: int = 0,
    *,
    transforms: Mapping[str, tuple[Callable[[Tensor, float], Tensor], float]] | None = None,
    region: tuple[int, int] | None = None,
    device: str | torch.device | None = None,
) -> Measurements:
    """Measure a representation, as printed and corrected.

    The encoder runs in eval mode and in float32 (float64 if it or the inputs are). It and the
    inputs are left as they were found.

    Args:
        encoder: Any torch callable, or an object with an `encode` method. Its output is
            flattened to (B, E).
        inputs: Floats, scaled as the encoder expects: images (B, C, H, W) or vectors (B, D).
            If they come from episodes, keep them in time order. A world model from `open_run`
            expects images in [0, 1], and refuses those in 0-255 or [-0.5, 0.5].
        protocol: "paper" probes and transforms every input. "fast" samples inputs until κ and
            LEE are known to 1.5%, within a budget. TC uses every input in both.
        seed: Seeds the probes and the sampling.
        transforms: Symmetries to test in place of rotation, translation and scale:
            {name: (apply(inputs, t), step in t)}.
        region: The top-left (height, width) of each image that the corrected symmetry figures
            transform, such as (49, 63) to leave out Crafter's inventory bar.
        device: Where to compute. By default, where the encoder's weights or else the inputs are.

    Raises:
        InputError: If the inputs are malformed, or the encoder fails on them, is random in
            eval mode, or returns NaN.

    Example:
        >>> stretch = lambda x: x * torch.tensor([3.0, 1.0])
        >>> inputs = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        >>> round(audit_encoder(stretch, inputs).condition, 3)
        3.0
    """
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
    if hasattr(getattr(encode, "__self__", None), "stored_dtype"):  # a model from `open_run`
        data.require_pixels()

    module = owner(encode)
    weight = next(module.parameters(), stored) if module is not None else stored
    dtype = torch.float64 if weight.dtype == torch.float64 else data.dtype
    place = resolve_device(weight.device if device is None else device)
    family = {name: Transform(*entry) for name, entry in (transforms or {}).items()}
    with borrowed(encode, place, dtype):
        subject = Subject(lambda x, _rows: encode(x), data, place, dtype)
        figures, notes = measure(subject, protocol, seed, transforms=family or None, region=region)
    return Measurements(**as_columns(figures), notes=tuple(notes))


def measure(
    subject: Subject,
    protocol: ProtocolName,
    seed: int,
    *,
    transforms: Mapping[str, Transform] | None = None,
    region: tuple[int, int] | None = None,
) -> tuple[Figures, list[str]]:
    """Every figure of a representation, and notes on the method.

    Each part has a generator of its own, so that it draws the same numbers at every checkpoint
    however many the other parts needed.
    """
    fast = protocol == "fast"
    ordering, probing, starting, sketching, rolling = np.random.default_rng(seed).spawn(5)
    order = torch.from_numpy(ordering.permutation(len(subject.inputs)))

    scatter = Scatter(subject.latents)
    subject.progress("dependence", 0, 1)
    figures = measure_occupancy(scatter, sketching) | measure_dependence(scatter, rolling)
    del scatter  # the largest thing in memory

    probed = probe(subject, order, _for_torch(probing), fast=fast)
    spectrum, notes = measure_jacobian(subject, order, probed.mean_squares, _for_torch(starting))
    symmetry = measure_symmetry(subject, order, fast=fast, transforms=transforms, region=region)
    return figures | probed.figures | spectrum | symmetry, notes


def as_columns(figures: Figures) -> dict[str, Any]:
    """Each figure's value or None under its name, beside `intervals` and `unmeasured`."""
    measured = {name: f for name, f in figures.items() if isinstance(f, Estimate)}
    return {
        **{name: measured[name].value if name in measured else None for name in figures},
        "intervals": {name: f.interval for name, f in measured.items() if f.interval},
        "unmeasured": {name: f.reason for name, f in figures.items() if isinstance(f, Unmeasured)},
    }


def as_function(model: object) -> Callable[[Tensor], Tensor]:
    """A model's `encode` method, or the model itself if it is a plain callable."""
    function = model.encode if isinstance(model, Encoder) else model
    if isinstance(model, str) or not callable(function):
        raise InputError(
            f"Cannot audit a {type(model).__name__}. "
            "Give a torch callable, or an object with an encode(inputs) method."
        )
    return function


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
