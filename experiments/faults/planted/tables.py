"""The study's result files, and the manual's tables made from them."""

from __future__ import annotations

import csv
from collections.abc import Callable, Sequence
from pathlib import Path

from experiments.faults.planted.planting import FAULTS, STRENGTHS
from experiments.faults.planted.scoring import (
    BASELINES,
    PAPER_READING,
    Row,
    alarms,
    baseline_thresholds,
)
from experiments.faults.tables import share
from worldlemma._core.wording import markdown_table
from worldlemma.audit.measures.paper import PAPER_METRICS, PRINTED_CHANNELS


def read_cases(folder: Path) -> list[Row]:
    """The rows of cases.csv."""
    with (folder / "cases.csv").open(encoding="utf-8-sig", newline="") as file:
        return [
            row | {name: float(row[name]) if row[name] else None for name in BASELINES}
            for row in csv.DictReader(file)
        ]


def blocks(cases: Sequence[Row]) -> dict[str, str]:
    """The generated blocks of the page. Every figure comes from the scoring runs alone."""
    scored = [case for case in cases if case["role"] == "score"]
    runs = {
        role: ", ".join(dict.fromkeys(f"`{c['run']}`" for c in cases if c["role"] == role))
        for role in ("fit", "score")
    }
    return {
        "runs": f"The baselines' thresholds were fixed on {runs['fit']}. "
        f"The numbers come from {runs['score']}.",
        "detectors": _detectors(scored, baseline_thresholds(cases)),
        "faults": _faults(scored),
    }


def _detectors(cases: Sequence[Row], thresholds: dict[str, float]) -> str:
    def channels(*names: str) -> Callable[[Row], set[str] | None]:
        def reading(case: Row) -> set[str] | None:
            raised = [name for name in alarms(case, thresholds) if name in names]
            return PAPER_READING[raised[0]] if raised else None

        return reading

    detectors: dict[str, Callable[[Row], set[str] | None]] = {
        "**Findings** (corrected)": lambda c: {c["named"]} if c["named"] else None,
        "Findings, with no history": lambda c: {c["named_alone"]} if c["named_alone"] else None,
        **{f"{PAPER_METRICS[name].label} (as printed)": channels(name) for name in BASELINES},
        "Any of κ, TC and LEE": channels(*PRINTED_CHANNELS),
    }
    strong = [case for case in cases if case["strength"] == "strong"]
    healthy = [case for case in cases if not case["fault"]]
    rows = [
        [
            label,
            share([detect(case) is not None for case in strong]),
            share([FAULTS[case["fault"]].kind in (detect(case) or ()) for case in strong]),
            share([detect(case) is not None for case in healthy]),
        ]
        for label, detect in detectors.items()
    ]
    return markdown_table(
        ["Detector", "Strong faults found", "and named rightly", "False alarms"], rows
    )


def _faults(cases: Sequence[Row]) -> str:
    rows = []
    for name, fault in FAULTS.items():
        cells = []
        for strength, amount in zip(STRENGTHS, fault.amounts, strict=True):
            named = [c["named"] for c in cases if (c["fault"], c["strength"]) == (name, strength)]
            cells.append(f"{named.count(fault.kind)}/{len(named)} at {amount:.2g}")
        rows.append([f"{name.capitalize()} ({fault.unit})", f"`{fault.kind}`", *cells])
    return markdown_table(["Fault", "Right name", *map(str.capitalize, STRENGTHS)], rows)
