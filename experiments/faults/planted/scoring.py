"""Scoring the findings, and the paper's figures as detectors, on the same cases."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from experiments.faults.planted.cases import PlantedCase
from worldlemma.audit.findings.diagnosis import diagnose
from worldlemma.audit.findings.rule import Snapshot

Row = dict[str, Any]

BASELINES = ("kappa", "tc", "lee", "reconstruction_mse")
COLUMNS = ("run", "role", "step", "fault", "strength", "named", "named_alone", *BASELINES)
FALSE_ALARMS = 0.05

PAPER_READING = {
    "kappa": {"collapse", "stretch"},
    "tc": {"entanglement", "dead_units"},
    "lee": {"symmetry"},
    "reconstruction_mse": set[str](),
}
"""The faults that an alarm of each figure counts as naming (the paper's Section 1)."""


def judge_cases(name: str, role: str, rows: Sequence[PlantedCase]) -> Iterator[Row]:
    """Each case as the last checkpoint of its run, after the run's real earlier ones.

    `named` is the kind of the leading finding, and `named_alone` the same with no history. A
    baseline's entry is how far it moved from the previous checkpoint.
    """
    healthy = [row.snapshot for row in rows if not row.fault]
    for fault, strength, row in rows:
        earlier = [other for other in healthy if other.step < row.step]
        yield {
            "run": name,
            "role": role,
            "step": row.step,
            "fault": fault,
            "strength": strength,
            "named": _leading([*earlier, row]),
            "named_alone": _leading([row]),
            **{
                b: _movement(b, earlier[-1][b].value, row[b].value) if earlier else None
                for b in BASELINES
            },
        }


def _leading(rows: Sequence[Snapshot]) -> str:
    return next((f.kind for f in diagnose(rows).findings if f.step == rows[-1].step), "")


def _movement(name: str, then: float, now: float) -> float:
    """The size of a change, as a log ratio. Reconstruction error counts only when it rises."""
    if then == now:
        return 0.0
    if not math.isfinite(then + now):
        return math.inf
    if name == "tc":  # which takes either sign
        return abs(math.asinh(now) - math.asinh(then))
    change = math.log(max(now, 1e-300) / max(then, 1e-300))
    return max(change, 0.0) if name == "reconstruction_mse" else abs(change)


def baseline_thresholds(cases: Sequence[Row]) -> dict[str, float]:
    """For each figure, the movement that 5% of the fitting runs' healthy checkpoints exceed."""
    healthy = [case for case in cases if case["role"] == "fit" and not case["fault"]]
    thresholds = {}
    for name in BASELINES:
        moves = sorted(case[name] for case in healthy if case[name] is not None)
        thresholds[name] = moves[math.ceil((1 - FALSE_ALARMS) * len(moves)) - 1]
    return thresholds


def alarms(case: Row, thresholds: Mapping[str, float]) -> list[str]:
    """The figures that moved beyond their thresholds, the furthest beyond first."""
    excess = {name: (case[name] or 0) / max(thresholds[name], 1e-12) for name in BASELINES}
    return sorted((name for name in BASELINES if excess[name] > 1), key=lambda name: -excess[name])
