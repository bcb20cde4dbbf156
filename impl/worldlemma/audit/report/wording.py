"""What the report calls each measure, and why a checkpoint has no value for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from worldlemma.audit.measures.metric import Metric, Part
from worldlemma.audit.measures.paper import ENCODER_METRICS, PAPER_METRICS, PREDICTION_METRICS

Document = Mapping[str, Any]
Stored = float | str
"""A number as audit.json holds it: infinities are the strings "inf" and "-inf"."""

TRACKS = {"calibration": "as printed", "calibration_corrected": "corrected"}
"""The key of each calibration in a document, and the channels that it uses."""

_BASELINES = {"return": "Return", "step": "Step number"}


def label(name: str) -> str:
    """What one of the paper's measures, the return or the step is called."""
    return PAPER_METRICS[name].label if name in PAPER_METRICS else _BASELINES.get(name, name)


def reason_missing(row: Document, name: str) -> str:
    """Why a checkpoint has no value for `name`."""
    fallback = "No return was logged near this step." if name == "return" else "Not recorded."
    return str(row.get("unmeasured", {}).get(name, fallback))


def metrics_by_part(documents: Sequence[Document]) -> dict[Part | None, dict[str, Metric]]:
    """The measures that the documents may have. Those made from a table have only the paper's."""
    if not any(document.get("parts") for document in documents):
        return {"encoder": ENCODER_METRICS, None: PREDICTION_METRICS}
    from worldlemma.audit.measures.catalogue import FAMILIES  # which loads torch

    by_part: dict[Part | None, dict[str, Metric]] = {}
    for family in FAMILIES:
        by_part.setdefault(family.part, {}).update(family.metrics)
    return by_part
