"""What a rule is given, and what it finds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.encoder.layers import Layer
from worldlemma.audit.measures.family import Readings


@dataclass(frozen=True)
class Finding:
    """A fault at one checkpoint: what it is, what shows it, and what to try."""

    step: int
    kind: str
    message: str
    evidence: tuple[str, ...]
    remedy: str


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint's values. One that was not measured is NaN, so that every test of it fails."""

    step: int
    values: Mapping[str, float]
    layers: Sequence[Layer] = ()

    @classmethod
    def of(cls, step: int, readings: Readings) -> Snapshot:
        """With the latent's width among the values, as `units`."""
        found = {name: readings.value(name) for name in METRICS} | {"units": readings.units}
        values = {name: math.nan if value is None else value for name, value in found.items()}
        return cls(step, values, readings.layers)


@dataclass(frozen=True)
class Change:
    """A value then and now. With nothing to compare, both are NaN and every test is false."""

    then: float
    now: float
    step: int | None

    def rose(self, factor: float) -> bool:
        return self.now >= factor * self.then and self.now > self.then

    def fell(self, factor: float) -> bool:
        return self.now * factor <= self.then and self.now < self.then

    def __format__(self, spec: str) -> str:
        return f"from {self.then:{spec}} at step {self.step:,} to {self.now:{spec}}"


@dataclass(frozen=True)
class Case:
    """A checkpoint, the healthy ones before it, and whether nulls apply to its latent."""

    now: Snapshot
    history: Sequence[Snapshot]
    nulls: bool

    @property
    def values(self) -> Mapping[str, float]:
        """The checkpoint's own."""
        return self.now.values

    def exceeds(self, name: str, null: float) -> bool:
        """Whether nulls apply, and the value reaches this one."""
        return self.nulls and self.values[name] >= null

    def since(self, name: str, pick: Callable[..., Snapshot] | None = None) -> Change:
        """The change from the last healthy checkpoint, or from the one that `pick` selects."""
        earlier = [other for other in self.history if not math.isnan(other.values[name])]
        if not earlier:
            return Change(math.nan, math.nan, None)
        reference = pick(earlier, key=lambda other: other.values[name]) if pick else earlier[-1]
        return Change(reference.values[name], self.values[name], reference.step)


@dataclass(frozen=True)
class Rule:
    """One kind of finding."""

    kind: str
    evidence: Callable[[Case], Iterator[str]]
    """A sentence for each sign of the fault. One is enough."""
    message: str
    remedy: str
    hidden_by: str | None = None
    """A kind that shows the same signs, beside which this is no finding of its own."""
