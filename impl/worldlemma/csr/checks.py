"""Checks on arrays and options, made before any training starts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from worldlemma._core.errors import InputError

Array = NDArray[Any]

MAX_CHANNELS = 4096
MAX_WIDTH = 2048
MAX_MAGNITUDE = np.float64(1e100)  # squares, and their sums, must stay finite


def real_array(values: Any, name: str) -> Array:
    """`values` as an array, NaN where masked. Tensors are accepted; NumPy dtypes are kept."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu()
    elif isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        values = np.ma.filled(values.astype(np.result_type(values, np.float32)), np.nan)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} has dtype {array.dtype}. It must hold real numbers.")
    return array


def finite_array(values: Any, name: str) -> Array:
    """`real_array` for what cannot be missing: actions, rewards, conditions and options."""
    array = real_array(values, name)
    if array.dtype.kind == "f" and not (usable := np.abs(array) < MAX_MAGNITUDE).all():
        place = tuple(np.argwhere(~usable)[0].tolist())
        raise InputError(
            f"{name} holds {array[place]} at index {place}. "
            f"Remove or fill every value that is NaN, infinite or beyond {MAX_MAGNITUDE:g}."
        )
    return array


def no_overflow(*results: Array) -> None:
    """Refuse results that have left float32's range, as finite but extreme inputs make them."""
    if not all(np.isfinite(result).all() for result in results):
        raise InputError(
            "A value lies so far from the others, in units of the noise, that the estimate "
            "overflows. Check the noise level, and remove any value that marks a missing reading."
        )


def float_like(values: Array, original: Array) -> Array:
    """`values` in float32 if that is what the caller gave, and otherwise in float64."""
    return values.astype(np.float32 if original.dtype == np.float32 else np.float64, copy=False)


def noise_levels(noise_std: Any) -> list[float]:
    """One standard deviation or several, as a list."""
    levels = np.atleast_1d(finite_array(noise_std, "noise_std")).astype(np.float64)
    if levels.ndim > 1 or not levels.size or (levels[levels != 0] < 1 / MAX_MAGNITUDE).any():
        raise InputError(
            f"noise_std is {noise_std}. It must be positive, or 0 for an exact channel: "
            "one value, or one per channel."
        )
    return list(levels)


def per_channel(levels: Sequence[float], channels: int) -> Array:
    """The noise levels (D,), from one value or one for each channel."""
    if len(levels) not in (1, channels):
        raise InputError(
            f"noise_std has {len(levels)} values. Give one, or one for each of {channels} channels."
        )
    return np.resize(levels, channels)


def whole_number(value: Any, name: str, low: int, high: float = math.inf) -> int:
    """`value` as an int from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} is {value!r}. It must be a whole number, {limits}.")
    return int(value)


def at_least(value: Any, name: str, low: float) -> float:
    """`value` as a finite float, `low` or more."""
    if not isinstance(value, Real) or not low <= float(value) < math.inf:
        raise InputError(f"{name} is {value!r}. It must be a number, at least {low:g}.")
    return float(value)
