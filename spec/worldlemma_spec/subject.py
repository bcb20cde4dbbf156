"""Calling somebody else's function, so that whatever it does wrong becomes a report."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldlemma_spec.outcome import Array

__all__ = ["Answer", "Breach", "Subject"]


class Breach(Exception):
    """The function under test broke its contract before any claim could be judged."""


@dataclass(frozen=True)
class Answer:
    """What the function returned. Read it with the method for the form that is due."""

    value: Any

    def array(self, shape: tuple[int, ...], *, infinite: bool = False) -> Array:
        """Real numbers of exactly this shape: never NaN, and finite unless `infinite`."""
        try:
            plain = self.value.tolist() if hasattr(self.value, "tolist") else self.value
            numbers = np.asarray(plain)
        except Exception:  # whatever it is, it is not an array
            numbers = np.asarray(None)
        if numbers.dtype.kind not in "iuf":
            raise Breach(f"returned {self.value!r:.80}, which is not made of real numbers")
        if numbers.shape != shape:
            raise Breach(f"returned shape {numbers.shape}; the contract needs {shape}")
        if np.isnan(numbers).any():
            raise Breach("returned NaN")
        if not infinite and np.isinf(numbers).any():
            raise Breach("returned an infinite value")
        return numbers.astype(np.float64)

    def scalar(self, *, infinite: bool = False) -> float:
        """One real number."""
        return float(self.array((), infinite=infinite))

    def field(self, name: str) -> Answer:
        """The key or attribute of that name."""
        if isinstance(self.value, Mapping) and name in self.value:
            return Answer(self.value[name])
        if hasattr(self.value, name):
            return Answer(getattr(self.value, name))
        raise Breach(f"returned {self.value!r:.80}, which has no {name!r}")


@dataclass(frozen=True)
class Subject:
    """The function under test. It gets copies of the arrays, and must leave them as they were."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Answer:
        originals = {str(position): value for position, value in enumerate(args, start=1)} | kwargs
        given = {
            key: copy.copy(value) if isinstance(value, np.ndarray) else value
            for key, value in originals.items()
        }
        try:
            value = self.function(
                *(given[str(position)] for position in range(1, len(args) + 1)),
                **{name: given[name] for name in kwargs},
            )
        except (Exception, SystemExit) as error:
            raise Breach(f"raised {type(error).__name__}: {error}") from error
        for key, original in originals.items():
            if isinstance(original, np.ndarray) and not _same(original, given[key]):
                raise Breach(f"changed its argument {key} in place")
        return Answer(value)


def _same(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
