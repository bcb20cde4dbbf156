"""Writing the three result files, and keeping other results from being overwritten."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.storage import atomic_path, explain_write_errors, read_json, strict_json
from worldlemma.audit.comparison import compare
from worldlemma.audit.report.wording import Document, metrics_by_part
from worldlemma.tables import csv_text

FORMAT = 2
FILES = ("report.html", "metrics.csv", "audit.json")

_POINT_COLUMNS = ("in_window", "gap", "rhs", "bound")
_SUFFIXES = {"calibration": "", "calibration_corrected": "_corrected"}


class OtherResultError(InputError):
    """The folder holds a result that came from other inputs."""


def guard_results(out: Path, inputs: Sequence[str], *, overwrite: bool = False) -> bool:
    """Refuse a folder that holds a result from other inputs. Call this before the work.

    Args:
        inputs: What identifies each run, as its document stores it in `provenance["inputs"]`.
            Adding runs to an earlier result loses nothing, and is allowed.

    Returns:
        Whether the folder holds a result that will be replaced.
    """
    with explain_write_errors(out):
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file. Name a folder for the results.")
        present = [name for name in FILES if (out / name).exists()]
    if present and not overwrite:
        earlier = read_documents(out)
        if not earlier or not earlier.keys() <= set(inputs):
            raise OtherResultError(
                f"{out} already holds {', '.join(present)} from other inputs. "
                "Choose another folder, or pass --overwrite."
            )
    return bool(present)


def read_documents(out: Path) -> dict[str, Document]:
    """The documents in a folder's audit.json, by their inputs. Empty if it cannot be read."""
    try:
        stored = read_json(out / "audit.json", newest_format=FORMAT)
        return {run["provenance"]["inputs"]: run for run in stored.get("runs", [stored])}
    except (InputError, KeyError, TypeError):
        return {}


def write_outputs(documents: Sequence[Document], out: Path, at: int | None = None) -> None:
    """Write audit.json, metrics.csv and report.html for one run, or several compared `at` a step.

    All three are written in full before any takes the place of an earlier one.
    """
    from worldlemma.audit.report.page import render_page

    runs = strict_json(documents)
    whole = runs[0] if len(runs) == 1 else together(runs, at)
    texts = render_page(runs, at), metrics_csv(runs), json.dumps(whole, indent=1, allow_nan=False)
    # The last in is the first to be put in place, and audit.json marks the other two as ours.
    with ExitStack() as stack:
        for name, text in zip(FILES, texts, strict=True):
            partial = stack.enter_context(atomic_path(out / name))
            partial.write_bytes(text.encode(errors="replace"))


def together(documents: Sequence[Document], at: int | None = None) -> dict[str, Any]:
    """The content of audit.json for several runs."""
    comparisons = [asdict(comparison) for comparison in compare(documents, at)]
    return {"format": FORMAT, "at": at, "comparisons": comparisons, "runs": list(documents)}


def metrics_csv(documents: Sequence[Document]) -> str:
    """One row for each checkpoint: values, interval ends, calibration, findings and reasons."""
    records = [record for document in documents for record in _records(document)]
    metrics = [name for own in metrics_by_part(documents).values() for name in own]
    order = ["run", "step", "return", "episodes", *metrics]
    order += [f"{name}_{end}" for name in ("return", *metrics) for end in ("low", "high")]
    order += [name + suffix for suffix in _SUFFIXES.values() for name in _POINT_COLUMNS]
    present = {name for record in records for name in record}
    names = [name for name in [*order, "findings", "unmeasured"] if name in present]
    return csv_text([names, *([record.get(name) for name in names] for record in records)])


def _records(document: Document) -> list[dict[str, object]]:
    records = {}
    for row in document["checkpoints"]:
        record = {"run": document["name"], **row, "findings": ""}
        for name, (low, high) in row.get("intervals", {}).items():
            record |= {f"{name}_low": low, f"{name}_high": high}
        reasons = row.get("unmeasured", {}).items()
        record["unmeasured"] = " | ".join(f"{name}: {reason}" for name, reason in reasons)
        records[row["step"]] = record
    for key, suffix in _SUFFIXES.items():
        for point in document[key]["points"] if document.get(key) else []:
            records[point["step"]] |= {name + suffix: point[name] for name in _POINT_COLUMNS}
    for finding in document.get("findings") or []:
        record = records[finding["step"]]
        record["findings"] = f"{record['findings']} {finding['kind']}".strip()
    return list(records.values())
