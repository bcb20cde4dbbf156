"""What is new in an audit that is repeated as training goes on, and what to log of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from worldlemma.audit.measures.catalogue import FAMILIES
from worldlemma.audit.report.wording import Document


@dataclass(frozen=True)
class News:
    """A checkpoint that the last audit did not have."""

    row: Document
    arisen: list[Document]
    """The findings that the checkpoint before it did not have."""
    cleared: list[str]
    """The kinds that only that one had."""


def news(document: Document, earlier: Document | None) -> Iterator[News]:
    """The checkpoints of `document` that `earlier` lacks, oldest first."""
    told = {_identity(row) for row in earlier["checkpoints"]} if earlier else set()
    standing = set(kinds_at(earlier, earlier["checkpoints"][-1])) if earlier else set()
    for row in document["checkpoints"]:
        if _identity(row) not in told:
            now = kinds_at(document, row)
            arisen = [finding for kind, finding in now.items() if kind not in standing]
            yield News(row, arisen, sorted(standing - now.keys()))
            standing = set(now)


def _identity(row: Document) -> object:
    return row["step"], row["source"]["sha256"]


def kinds_at(document: Document, row: Document) -> dict[str, Document]:
    """One checkpoint's findings by their kinds, the root cause first."""
    return {f["kind"]: f for f in document["findings"] if f["step"] == row["step"]}


def scalars(document: Document, row: Document) -> dict[str, float]:
    """A checkpoint's finite measures, as `audit/PART/NAME`. What was not measured is left out.

    `audit/findings` counts its findings. For the newest checkpoint, `audit/faulty/PART` is 1 or
    0 for each part that was judged.
    """
    values = {"audit/findings": float(len(kinds_at(document, row)))}
    for part in document["parts"] if row is document["checkpoints"][-1] else ():
        if part["status"] != "not judged":
            values[f"audit/faulty/{part['part']}"] = float(part["status"] == "faulty")
    for family in FAMILIES:
        for name in family.metrics:
            if row[name] is not None and math.isfinite(row[name]):
                values[f"audit/{family.part or 'prediction'}/{name}"] = float(row[name])
    return values
