"""Calling somebody else's function, so that whatever it does wrong becomes a report."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from worldlemma_spec.outcome import Array

__all__ = ["Answer", "Breach", "Call", "Subject", "described"]


class Breach(Exception):
    """The function under test broke its contract before any claim could be judged."""


def described(value: Any) -> str:
    """A value in a few whole words."""
    if isinstance(value, Mapping):
        return f"a mapping with the keys {', '.join(map(str, value)) or 'none'}"
    text = repr(value)
    return text if len(text) <= 60 else f"a value of type {type(value).__name__}"


@dataclass(frozen=True)
class Answer:
    """What the function returned. Read it with the method for the form that is due."""

    value: Any
    name: str = ""
    """Which field of the whole answer this is."""
    read: dict[str, Array] = field(default_factory=dict)
    """The fields of the whole answer that have been read so far."""

    def array(self, shape: tuple[int | None, ...], *, infinite: bool = False) -> Array:
        """Real numbers of this shape (None is any length): no NaN, and finite unless `infinite`."""
        try:
            plain = self.value.tolist() if hasattr(self.value, "tolist") else self.value
            numbers = np.asarray(plain)
        except Exception:  # whatever it is, it is not an array
            numbers = np.asarray(None)
        where = f" for {self.name}" if self.name else ""
        if numbers.dtype.kind not in ("biuf" if shape else "iuf"):
            raise Breach(
                f"returned {described(self.value)}{where}, which is not made of real numbers"
            )
        if numbers.ndim != len(shape) or any(
            due not in (None, size) for due, size in zip(shape, numbers.shape, strict=True)
        ):
            needed = str(shape).replace("None", "N")
            raise Breach(f"returned shape {numbers.shape}{where}; the contract needs {needed}")
        if np.isnan(numbers).any():
            raise Breach(f"returned NaN{where}")
        if not infinite and np.isinf(numbers).any():
            raise Breach(f"returned an infinite value{where}")
        self.read[self.name] = numbers.astype(np.float64)
        return self.read[self.name]

    def scalar(self, *, infinite: bool = False) -> float:
        """One real number."""
        return float(self.array((), infinite=infinite))

    def field(self, name: str) -> Answer:
        """The key or attribute of that name."""
        if isinstance(self.value, Mapping):
            if name in self.value:
                return Answer(self.value[name], name, self.read)
        elif hasattr(self.value, name):
            return Answer(getattr(self.value, name), name, self.read)
        raise Breach(
            f"returned {described(self.value)}; the contract needs a key or attribute {name!r}"
        )


@dataclass(frozen=True)
class Call:
    """One call of the function under test, and what the clause read of its answer."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    read: Mapping[str, Array]


@dataclass(frozen=True)
class Subject:
    """The function under test. It gets copies of the arrays, and must leave them as they were."""

    function: Callable[..., Any]
    calls: list[Call] = field(default_factory=list)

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
        answer = Answer(value)
        self.calls.append(Call(args, kwargs, answer.read))
        return answer


def _same(first: Array, second: Array) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
