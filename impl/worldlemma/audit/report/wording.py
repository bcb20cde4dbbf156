"""What the report calls each measure, and why a checkpoint has no value for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from worldlemma.audit.measures.catalogue import METRICS

Document = Mapping[str, Any]
Stored = float | str
"""A number as audit.json holds it: infinities are the strings "inf" and "-inf"."""

TRACKS = {"calibration": "as printed", "calibration_corrected": "corrected"}
"""The key of each calibration in a document, and the channels that it uses."""

_BASELINES = {"return": "Return", "step": "Step number"}


def label(name: str) -> str:
    """What a metric, the return or the step is called."""
    return METRICS[name].label if name in METRICS else _BASELINES.get(name, name)


def reason_missing(row: Document, name: str) -> str:
    """Why a checkpoint has no value for `name`."""
    fallback = "No return was logged near this step." if name == "return" else "Not recorded."
    return str(row.get("unmeasured", {}).get(name, fallback))
