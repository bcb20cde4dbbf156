"""Checks on arrays and options, made before any training starts."""

from __future__ import annotations

import math
from collections.abc import Collection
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


def finite_array(values: Any, name: str) -> Array:
    """`values` as an array of finite real numbers. Tensors are accepted; NumPy dtypes are kept."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu()
    elif isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries. Remove or fill them.")
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} has dtype {array.dtype}. It must hold real numbers.")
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


def noise_levels(noise_std: Any, channels: int | None, name: str = "noise_std") -> Array:
    """Positive standard deviations, one to a channel; as many as given if `channels` is None."""
    levels = np.atleast_1d(finite_array(noise_std, name)).astype(np.float64)
    if levels.ndim > 1 or not levels.size or (channels and len(levels) not in (1, channels)):
        each = f"one for each of the {channels} channels" if channels else "one per channel"
        raise InputError(f"{name} has shape {levels.shape}. Give one value, or {each}.")
    if (levels < 1 / MAX_MAGNITUDE).any():
        raise InputError(
            f"{name} is {noise_std}. It must be positive: it is the noise's standard deviation."
        )
    return np.broadcast_to(levels, channels or len(levels)).copy()


def whole_number(value: Any, name: str, low: int, high: float = math.inf) -> int:
    """`value` as an int from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} is {value!r}. It must be a whole number, {limits}.")
    return int(value)


def number_between(
    value: Any, name: str, low: float, high: float, *, closed: bool = False
) -> float:
    """`value` as a float below `high` and above `low`, or equal to `low` if `closed`."""
    if isinstance(value, Real):
        number = float(value)
        if low < number < high or (closed and number == low):
            return number
    bracket = "[" if closed else "("
    raise InputError(f"{name} is {value!r}. It must lie in {bracket}{low:g}, {high:g}).")


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    """`value`, which must be among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")
    return value


def score_and_loss(variant: str, score: str | None, loss: str | None) -> tuple[str, str]:
    """The score network and the loss, with the variant's defaults filled in."""
    printed = one_of(variant, "variant", ("corrected", "paper")) == "paper"
    if score is None:
        score = "unet" if printed else "mixture"
    one_of(score, "score", ("mixture", "mlp", "unet"))
    if printed:
        if loss not in (None, "printed"):
            raise InputError(
                f"variant='paper' trains on Eq. 5 as printed. Leave out loss={loss!r}."
            )
        return score, "printed"
    if loss is None:
        loss = "likelihood" if score == "mixture" else "two-term"
    if one_of(loss, "loss", ("likelihood", "two-term")) == "likelihood" and score != "mixture":
        raise InputError(f"score={score!r} has no likelihood. Use loss='two-term'.")
    return score, loss
