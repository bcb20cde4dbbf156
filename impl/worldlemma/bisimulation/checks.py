"""Turning a caller's arguments into float64 arrays and numbers, or saying what is wrong."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

_SUM_SLACK = 1e-6  # admits probabilities that were normalised in float32
_FLOAT32_EPSILON = 2.0**-23  # the error of a long sum grows as this times the root of its length
_NEGATIVE_SLACK = 1e-7  # admits 1 - sum(the others), computed in float32


def finite_array(value: Any, name: str, axes: str) -> Floats:
    """A float64 copy of `value`, with one axis for each name in `axes`, such as "S, A"."""
    array = _real_array(value, name)
    if array.ndim != len(axes.split(",")) or array.size == 0:
        raise InputError(
            f"{name} has shape {array.shape}. It must have shape ({axes}), with no empty axis."
        )
    if not np.isfinite(array).all():
        raise InputError(f"{_entry(name, array, ~np.isfinite(array))}. Use finite numbers.")
    return array.astype(np.float64, order="C")


def require_shape(array: NDArray[Any], name: str, shape: tuple[int, ...], meaning: str) -> None:
    """Refuse any other shape."""
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}. It must be {shape}: {meaning}.")


def probabilities(value: Any, name: str, axes: str) -> Floats:
    """Laws along the last axis. Round-off is clipped and renormalised away; more is refused."""
    array = finite_array(value, name, axes)
    if array.min() < -_NEGATIVE_SLACK:
        entry = _entry(name, array, array < -_NEGATIVE_SLACK)
        raise InputError(f"{entry}. A probability cannot be negative.")
    np.maximum(array, 0.0, out=array)
    sums = array.sum(axis=-1)
    wrong = np.abs(sums - 1) > max(_SUM_SLACK, _FLOAT32_EPSILON * math.sqrt(array.shape[-1]))
    if wrong.any():
        entry = _entry(name, sums, wrong, verb="sums to")
        advice = "Probabilities must sum to 1 along the last axis"
        if array.ndim == 3 and sums[wrong][0] == 0:
            advice += "; let a terminal state lead to itself"
        raise InputError(f"{entry}. {advice}.")
    array /= sums[..., None]
    return array


def nonnegative(value: Any, name: str, axes: str) -> Floats:
    """A finite array with no negative entry."""
    array = finite_array(value, name, axes)
    if array.min() < 0:
        raise InputError(f"{_entry(name, array, array < 0)}. It cannot be negative.")
    return array


def distance_matrix(value: Any, name: str, size: int | None = None) -> Floats:
    """A symmetric, non-negative matrix with a zero diagonal, up to round-off."""
    array = nonnegative(value, name, "S, S")
    size = len(array) if size is None else size
    require_shape(array, name, (size, size), "one row and one column for each state")
    slack = 1e-6 * array.max()
    if (wrong := np.abs(array - array.T) > slack).any():
        raise InputError(f"{_entry(name, array, wrong)}, unlike its mirror. It must be symmetric.")
    if (wrong := np.diag(array.diagonal() > slack)).any():
        raise InputError(f"{_entry(name, array, wrong)}. The diagonal must be zero.")
    np.fill_diagonal(array, 0.0)
    return np.maximum(array, array.T)


def indices(value: Any, name: str, states: int) -> Integers:
    """One whole, non-negative number for each state."""
    array = nonnegative(value, name, "S")
    require_shape(array, name, (states,), "one entry for each state")
    if (wrong := (array % 1 != 0) | (array >= 2**53)).any():
        raise InputError(f"{_entry(name, array, wrong)}. Use whole numbers, counting from 0.")
    return array.astype(np.int64)


def at_least(value: Any, name: str, lowest: float) -> float:
    """A finite number, `lowest` or more."""
    number = _number(value)
    if not lowest <= number < math.inf:
        raise InputError(f"{name} is {value!r}. It must be a finite number, at least {lowest:g}.")
    return number


def discount(value: Any, name: str) -> float:
    """A number in [0, 1)."""
    number = _number(value)
    if not 0 <= number < 1:
        raise InputError(
            f"{name} is {value!r}. It must be at least 0 and below 1, "
            "or there is no unique fixed point."
        )
    return number


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _real_array(value: Any, name: str) -> NDArray[Any]:
    if hasattr(value, "detach"):  # a torch tensor, on any device
        value = value.detach().cpu().tolist()
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries. Fill them with the values that you mean.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a rectangular array of numbers.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} is a {type(value).__name__} of dtype {array.dtype}. "
            "It must be a dense array of real numbers."
        )
    return array


def _entry(name: str, array: NDArray[Any], wrong: NDArray[np.bool_], verb: str = "is") -> str:
    """Describe the first wrong entry, as in "P[0, 2] sums to 0.9"."""
    where = np.unravel_index(np.argmax(wrong), np.shape(wrong))
    subscript = f"[{', '.join(map(str, where))}]" if where else ""
    return f"{name}{subscript} {verb} {array[where]:.9g}"
