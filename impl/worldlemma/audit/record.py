"""One run's document in audit.json, whether it was measured or read from a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from worldlemma._core.storage import strict_json
from worldlemma.audit.calibration.results import Calibrations
from worldlemma.audit.report.outputs import FORMAT

Row = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Record:
    """Every key of the document. Those with a default take a model, which a table lacks."""

    name: str
    verdict: str | None = None
    findings: Sequence[Row] = ()
    parts: Sequence[Row] = ()
    checkpoints: Sequence[Row]
    superseded: Sequence[Row] = ()
    calibrations: Calibrations
    lee_picture: Row | None = None
    exhibits: Row = field(default_factory=lambda: {"returns": None})
    notes: Sequence[str]
    configuration: Mapping[str, object] = field(default_factory=dict)
    seed: int | None = None
    provenance: Mapping[str, object]
    unreadable: Sequence[Row] = ()

    def to_json(self) -> dict[str, Any]:
        """The rows keep their infinities as floats."""
        return {
            "format": FORMAT,
            "name": self.name,
            "verdict": self.verdict,
            "findings": list(self.findings),
            "parts": list(self.parts),
            "checkpoints": list(self.checkpoints),
            "superseded": list(self.superseded),
            **strict_json(asdict(self.calibrations)),
            "lee_picture": self.lee_picture,
            "exhibits": strict_json(self.exhibits),
            "notes": list(dict.fromkeys(self.notes)),
            "configuration": strict_json(self.configuration),
            "seed": self.seed,
            "provenance": dict(self.provenance),
            "unreadable": list(self.unreadable),
        }
