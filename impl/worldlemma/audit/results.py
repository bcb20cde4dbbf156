"""An audit's result as typed records, and the one place where they become audit.json."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from worldlemma._core.storage import strict_json
from worldlemma.audit.calibration import Calibrations
from worldlemma.audit.findings.rule import Finding
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.estimate import Estimate, Unmeasured, as_columns
from worldlemma.audit.measures.family import Readings

FORMAT = 1


@dataclass(frozen=True)
class Source:
    """The file that a checkpoint was read from."""

    path: str
    """Relative to the run."""
    sha256: str
    stored_dtype: str | None


@dataclass(frozen=True)
class Measured:
    """One checkpoint, as the cache keeps it."""

    step: int
    readings: Readings
    source: Source


@dataclass(frozen=True)
class CheckpointResult:
    """One checkpoint, with the mean of the returns that were logged around it."""

    measured: Measured
    mean_return: Estimate | Unmeasured
    episodes: int

    def column(self, name: str) -> float:
        """The step, the return or a measure. NaN unless it was measured."""
        figures = {"step": Estimate(self.measured.step), "return": self.mean_return}
        figure = figures.get(name) or self.measured.readings.figures.get(name)
        return figure.value if isinstance(figure, Estimate) else math.nan

    def to_json(self) -> dict[str, Any]:
        """Its entry under `checkpoints`."""
        readings = self.measured.readings
        figures = {"return": self.mean_return} | {name: readings.figures[name] for name in METRICS}
        return {
            "step": self.measured.step,
            "episodes": self.episodes,
            **as_columns(figures),
            "units": readings.units,
            "layers": [asdict(layer) for layer in readings.layers],
            "source": asdict(self.measured.source),
        }


@dataclass(frozen=True, kw_only=True)
class Audit:
    """The audit of one run."""

    name: str
    verdict: str
    findings: Sequence[Finding]
    checkpoints: Sequence[CheckpointResult]
    calibrations: Calibrations
    notes: Sequence[str]
    unreadable: Sequence[tuple[str, str]]
    """The checkpoints that were left out: each path, with the reason."""
    provenance: Mapping[str, object]

    def to_json(self) -> dict[str, Any]:
        """The run's document in audit.json, with infinities as floats."""
        exhibits: dict[str, Any] = {"lee_picture": None}
        for checkpoint in self.checkpoints:  # each picture is of the last that has it
            step, drawn = checkpoint.measured.step, checkpoint.measured.readings.exhibits
            exhibits |= {name: {"step": step, **exhibit} for name, exhibit in drawn.items()}
        return {
            "format": FORMAT,
            "name": self.name,
            "verdict": self.verdict,
            "findings": [asdict(finding) for finding in self.findings],
            "checkpoints": [checkpoint.to_json() for checkpoint in self.checkpoints],
            **strict_json(asdict(self.calibrations)),
            **exhibits,
            "notes": list(dict.fromkeys(self.notes)),
            "provenance": dict(self.provenance),
            "unreadable": [{"path": path, "reason": reason} for path, reason in self.unreadable],
        }
