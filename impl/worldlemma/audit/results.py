"""An audit's result as typed records, and how they become a `Record`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from worldlemma.audit.calibration.results import Calibrations
from worldlemma.audit.findings.diagnosis import Diagnosis
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.encoder.layers import Layer
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured, as_columns
from worldlemma.audit.measures.family import Readings
from worldlemma.audit.measures.paper import ENCODER_METRICS
from worldlemma.audit.measures.signature import Signature
from worldlemma.audit.record import Record, Row

_PREDATES = Unmeasured("An earlier version measured this checkpoint, and its file is gone.")


@dataclass(frozen=True)
class Source:
    """The file that a checkpoint was read from, and the frames that it was measured on."""

    path: str
    """Relative to the run."""
    sha256: str
    stored_dtype: str | None
    frames: str
    """Their SHA-256."""
    loader: str | None = None
    """The run's `fingerprint`."""
    gone: bool = False
    """Whether the file has since been deleted or damaged."""
    outdated: bool = False
    """Whether it would now load as another agent, had it not gone."""
    shared: str | None = None
    """The SHA-256 of the sample that it shares with other runs."""

    @property
    def basis(self) -> str:
        """The same for checkpoints whose values can be compared."""
        return self.frames + " outdated" * self.outdated


@dataclass(frozen=True)
class Measured:
    """One checkpoint, as the cache keeps it."""

    step: int
    updates: int | None
    readings: Readings
    source: Source
    signature: Signature | None = None
    shared: Figures = field(default_factory=dict)
    """Its parts' measures on the sample that it shares with other runs. Its findings rest on
    `readings`, which are of its own experience."""

    def to_json(self) -> dict[str, Any]:
        """Its entry in audit.json, less its return."""
        readings, extras = self.readings | Readings(self.shared), self.readings.extras_encoder
        own = {name: self.readings.figures.get(name, _PREDATES) for name in self.shared}
        return {
            "step": self.step,
            "updates": self.updates,
            **_encoder_to_json(readings, METRICS),
            "own": as_columns(own) if own else None,
            "extras_encoder": extras and _encoder_to_json(extras, ENCODER_METRICS),
            "decoder_keys": {key: asdict(x) for key, x in readings.decoder_keys.items()},
            "not_finite": list(readings.not_finite),
            "source": asdict(self.source),
        }

    @classmethod
    def from_json(cls, row: Row, frames: str) -> Measured:
        """From an entry of any format. Those of format 1 were measured on the report's `frames`."""
        keys: Figures = {
            key: Unmeasured(x["reason"]) if "reason" in x else _estimate(x["value"], x["interval"])
            for key, x in row.get("decoder_keys", {}).items()
        }
        extras = row.get("extras_encoder")
        whole = _encoder_from_json(row, METRICS)
        own = _figures(row["own"], METRICS) if row.get("own") else {}
        rest = Readings(
            own,
            extras_encoder=extras and _encoder_from_json(extras, ENCODER_METRICS),
            decoder_keys=keys,
            not_finite=tuple(row.get("not_finite", ())),
        )
        source = Source(**{"frames": frames, **row["source"]})
        shared = {name: whole.figures[name] for name in own}
        return cls(row["step"], row.get("updates"), whole | rest, source, shared=shared)


def _encoder_to_json(readings: Readings, names: Iterable[str]) -> dict[str, Any]:
    return {
        **as_columns({name: readings.figures.get(name, _PREDATES) for name in names}),
        "units": readings.units,
        "layers": [asdict(layer) for layer in readings.layers],
        "input_rank": readings.input_rank,
        "frozen_encoder": readings.frozen_encoder,
        "simplex_latent": readings.simplex_latent,
    }


def _figures(row: Row, names: Iterable[str]) -> Figures:
    figures: Figures = {name: Unmeasured(reason) for name, reason in row["unmeasured"].items()}
    for name in names:
        if row.get(name) is not None:
            figures[name] = _estimate(row[name], row["intervals"].get(name))
    figures.pop("return", None)
    return figures


def _encoder_from_json(row: Row, names: Iterable[str]) -> Readings:
    described: list[dict[str, Any]] = [{"roughness": None, **layer} for layer in row["layers"]]
    layers = tuple(Layer(**layer) for layer in described)
    later = {k: row[k] for k in ("input_rank", "frozen_encoder", "simplex_latent") if k in row}
    return Readings(_figures(row, names), units=row["units"], layers=layers, **later)


def _estimate(value: float | str, ends: Sequence[float | str] | None) -> Estimate:
    return Estimate(float(value), (float(ends[0]), float(ends[1])) if ends else None)


@dataclass(frozen=True)
class CheckpointResult:
    """One checkpoint, with the mean of the returns that were logged around it."""

    measured: Measured
    mean_return: Estimate | Unmeasured
    episodes: int

    def column(self, name: str) -> float:
        """The return or a measure. NaN unless it was measured."""
        figure = self.mean_return if name == "return" else self.measured.readings.figures.get(name)
        return figure.value if isinstance(figure, Estimate) else math.nan

    def to_json(self) -> dict[str, Any]:
        """Its entry under `checkpoints`."""
        row, earned = self.measured.to_json(), as_columns({"return": self.mean_return})
        shared = {key: row[key] | earned[key] for key in ("intervals", "unmeasured")}
        return (
            {"step": row["step"], "return": earned["return"], "episodes": self.episodes}
            | row
            | shared
        )


@dataclass(frozen=True)
class Unreadable:
    """A checkpoint that was left out."""

    path: str
    reason: str
    newest: bool
    """Whether it is newer than every one that was measured, so that the verdict may be stale."""


@dataclass(frozen=True, kw_only=True)
class Audit:
    """The audit of one run."""

    name: str
    verdict: str
    diagnosis: Diagnosis
    checkpoints: Sequence[CheckpointResult]
    superseded: Sequence[Measured]
    """Checkpoints that were measured, of a training that this one has since replaced."""
    calibrations: Calibrations
    learning_curve: Mapping[str, Sequence[float]] | None
    notes: Sequence[str]
    unreadable: Sequence[Unreadable]
    configuration: Mapping[str, object]
    seed: int | None
    provenance: Mapping[str, object]

    def to_json(self) -> dict[str, Any]:
        """The run's document in audit.json, with infinities as floats."""
        exhibits: dict[str, Any] = {"returns": self.learning_curve}
        for checkpoint in self.checkpoints:  # each picture is of the last that has it
            step, drawn = checkpoint.measured.step, checkpoint.measured.readings.exhibits
            exhibits |= {name: {"step": step, **exhibit} for name, exhibit in drawn.items()}
        return Record(
            name=self.name,
            verdict=self.verdict,
            **asdict(self.diagnosis),
            checkpoints=[checkpoint.to_json() for checkpoint in self.checkpoints],
            superseded=[measured.to_json() for measured in self.superseded],
            calibrations=self.calibrations,
            lee_picture=exhibits.pop("lee_picture", None),
            exhibits=exhibits,
            notes=self.notes,
            configuration=self.configuration,
            seed=self.seed,
            provenance=self.provenance,
            unreadable=[asdict(entry) for entry in self.unreadable],
        ).to_json()
