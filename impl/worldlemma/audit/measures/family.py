"""What a family of measures declares, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from worldlemma.audit.measures.encoder.layers import Layer
from worldlemma.audit.measures.estimate import Estimate, Figures
from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.metric import Metric, Part


@dataclass(frozen=True)
class Readings:
    """What was measured of one agent."""

    figures: Figures
    notes: tuple[str, ...] = ()
    exhibits: Mapping[str, Any] = field(default_factory=dict)
    """The data of the report's pictures, as JSON, by their keys in audit.json."""
    units: int | None = None
    """The width of the audited representation."""
    layers: tuple[Layer, ...] = ()
    input_rank: float = 0.0
    """The effective rank of the encoder's inputs, up to 16."""
    frozen_encoder: bool = False
    extras_encoder: Readings | None = None
    """The same measures of the encoder of the vectors beside the frames."""
    decoder_keys: Figures = field(default_factory=dict)
    """`decoder_error` for each key of the observation."""
    not_finite: tuple[str, ...] = ()
    """The weights and the outputs that hold NaN or infinity."""
    simplex_latent: bool = False
    """Whether the encoder's units are probabilities, as `Traits` says."""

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
            self.input_rank or other.input_rank,
            self.frozen_encoder or other.frozen_encoder,
            self.extras_encoder or other.extras_encoder,
            self.decoder_keys | other.decoder_keys,
            tuple(dict.fromkeys(self.not_finite + other.not_finite)),
            self.simplex_latent or other.simplex_latent,
        )


@dataclass(frozen=True)
class Family:
    """Measures that are taken together. If `measure` raises `NotMeasurable`, none is."""

    part: Part | None
    """The part that they judge, if any."""
    metrics: Mapping[str, Metric]
    measure: Callable[[Examination], Readings]
