"""Auditing the runs that were trained with and without faults."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from worldlemma._core.progress import Progress, silent
from worldlemma.audit.assembly import assemble, snapshots_of, with_experience
from worldlemma.audit.cache import MeasurementCache
from worldlemma.audit.findings.diagnosis import diagnose
from worldlemma.audit.findings.rule import Finding
from worldlemma.audit.folder import RunSlot
from worldlemma.audit.history import History
from worldlemma.audit.options import Options
from worldlemma.audit.recognition import recognise
from worldlemma.audit.sharing import Company
from worldlemma.runs import open_run

GROUPS = ("faults", "unseen", "public")
"""The folders of the runs: our trainer's, its held-out kinds, and dreamerv3-torch's."""
_FITTING_SEEDS = {"faults": (0, 1), "unseen": (), "public": (0,)}


@dataclass(frozen=True)
class Outcome:
    """What the audit said of one checkpoint. The fields are the columns of trained.csv."""

    group: str
    task: str
    kind: str
    seed: int
    expected: str
    """The faulty part, or two with a space between. Empty for a healthy run."""
    final_return: float
    step: int
    last: bool
    part: str
    finding: str
    """The part and the kind of the first finding, from this checkpoint alone. Empty if none."""
    with_history: str
    """That kind where the audit also has the run's other checkpoints, which healthy runs keep."""


def judge_runs(
    root: Path, cache: Path, device: str | None, fitting: bool, progress: Progress = silent
) -> Iterator[Outcome]:
    """The last checkpoint of each faulty run under `root`, and every one of each healthy run.

    The runs are those of the seeds for `fitting` the rules, or else all the others.
    """
    entries = [(group, entry) for group in GROUPS for entry in _index(root / group)]
    for done, (group, entry) in enumerate(entries):
        progress(entry["folder"], done, len(entries))
        if (entry["seed"] in _FITTING_SEEDS[group]) != fitting:
            continue
        parts = entry["parts"] if "parts" in entry else [entry["part"]] * bool(entry["part"])
        run, options = open_run(root / group / entry["folder"]), Options(device=device)
        if parts:
            run = replace(run, checkpoints=run.checkpoints[-1:])
        slot = RunSlot(recognise([run], options, None)[0], None, MeasurementCache(cache), History())
        member = with_experience(run, entry["folder"], options, slot)
        audit = assemble(member, Company((member.name,)), options, slot, silent)
        measured = [result.measured for result in audit.checkpoints]
        for snapshot in snapshots_of(run, measured, own_replay=True):
            alone = _first(diagnose([snapshot]).findings, snapshot.step)
            in_run = _first(audit.diagnosis.findings, snapshot.step)
            yield Outcome(
                group=group,
                task=entry.get("task", "cartpole"),
                kind=entry["kind"],
                seed=entry["seed"],
                expected=" ".join(parts),
                final_return=round(entry["final_return"], 2),
                step=snapshot.step,
                last=snapshot.step == measured[-1].step,
                part=alone.part if alone else "",
                finding=alone.kind if alone else "",
                with_history=in_run.kind if in_run else "",
            )


def _index(folder: Path) -> list[dict[str, Any]]:
    path = folder / "index.json"
    stored = json.loads(path.read_bytes()) if path.exists() else []
    return list(stored["runs"] if isinstance(stored, dict) else stored)


def _first(findings: Sequence[Finding], step: int) -> Finding | None:
    return next((finding for finding in findings if finding.step == step), None)
