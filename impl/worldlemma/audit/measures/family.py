"""What a family of measures declares, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from worldlemma.audit.measures.encoder.layers import Layer
from worldlemma.audit.measures.estimate import Estimate, Figures
from worldlemma.audit.measures.examination import Examination

Track = Literal["as printed", "corrected"]


@dataclass(frozen=True)
class Metric:
    """How one measure is presented."""

    label: str
    track: Track
    meaning: str


@dataclass(frozen=True)
class Readings:
    """What was measured of one model."""

    figures: Figures
    notes: tuple[str, ...] = ()
    exhibits: Mapping[str, Any] = field(default_factory=dict)
    """The data of the report's pictures, as JSON, by their keys in audit.json."""
    units: int | None = None
    """The width of the audited representation."""
    layers: tuple[Layer, ...] = ()

    def value(self, name: str) -> float | None:
        """None unless it was measured."""
        figure = self.figures.get(name)
        return figure.value if isinstance(figure, Estimate) else None

    def __or__(self, other: Readings) -> Readings:
        return Readings(
            self.figures | other.figures,
            self.notes + other.notes,
            {**self.exhibits, **other.exhibits},
            self.units or other.units,
            self.layers + other.layers,
        )


@dataclass(frozen=True)
class Family:
    """Measures that are taken together."""

    metrics: Mapping[str, Metric]
    measure: Callable[[Examination], Readings]


def on_track(track: Track, **entries: tuple[str, str]) -> dict[str, Metric]:
    """Metrics from the label and the meaning of each."""
    return {name: Metric(label, track, meaning) for name, (label, meaning) in entries.items()}
