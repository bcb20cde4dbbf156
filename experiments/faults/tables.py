"""trained.csv, and the manual's tables made from it."""

from __future__ import annotations

import csv
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

from pydantic import TypeAdapter

from experiments.faults.judging import Outcome
from experiments.faults.kinds import FAULTS, HEALTHY
from experiments.faults.unseen import UNSEEN
from worldlemma._core.wording import markdown_table, number, percent
from worldlemma.tables import write_table

FILE = "trained.csv"
_DESCRIPTIONS = {kind.name: kind.description for kind in (*HEALTHY, *FAULTS, *UNSEEN)}
_TASKS = {"catch": "Catch", "cartpole": "CartPole"}


def write_outcomes(folder: Path, outcomes: Sequence[Outcome]) -> None:
    """Write trained.csv."""
    names = [field.name for field in fields(Outcome)]
    write_table(folder / FILE, names, [astuple(outcome) for outcome in outcomes])


def read_outcomes(folder: Path) -> list[Outcome]:
    """The rows of trained.csv."""
    with (folder / FILE).open(encoding="utf-8-sig", newline="") as file:
        return TypeAdapter(list[Outcome]).validate_python(list(csv.DictReader(file)))


def blocks(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """The generated blocks of the page."""
    faulty = [outcome for outcome in outcomes if outcome.expected]
    healthy = [outcome for outcome in outcomes if not outcome.expected]
    groups = {
        "The kinds that the rules were written for, on new seeds": "faults",
        "Three kinds that they were not": "unseen",
        "Runs by dreamerv3-torch": "public",
    }
    found = {label: [o for o in faulty if o.group == group] for label, group in groups.items()}
    detection = [
        [label, share([bool(o.part) for o in own]), share([_named(o) for o in own])]
        for label, own in (found | {"**All**": faulty}).items()
        if own
    ]
    alarms = {
        "The last checkpoint, alone": [bool(o.part) for o in healthy if o.last],
        "Each earlier checkpoint, alone": [bool(o.part) for o in healthy if not o.last],
        "Each checkpoint, in an audit of the whole run": [bool(o.with_history) for o in healthy],
    }
    return {
        "detection": markdown_table(["Faulty runs", "Flagged", "The right part first"], detection),
        "alarms": markdown_table(
            ["Healthy runs", "False alarms"],
            [[label, share(x)] for label, x in alarms.items() if x],
        ),
        "kinds": _kinds([outcome for outcome in outcomes if outcome.last]),
    }


def _named(outcome: Outcome) -> bool:
    return outcome.part in outcome.expected.split()


def _kinds(outcomes: Sequence[Outcome]) -> str:
    by_kind: dict[tuple[str, str, str], list[Outcome]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: bool(outcome.expected)):
        by_kind.setdefault((outcome.group, outcome.kind, outcome.task), []).append(outcome)
    marks = {"faults": "", "unseen": " (held out)", "public": " (dreamerv3-torch)"}
    rows = []
    for (group, kind, task), own in by_kind.items():
        said = Counter(f"{o.part}: `{o.finding}`" if o.part else "none" for o in own)
        rows.append(
            [
                _DESCRIPTIONS[kind] + marks[group],
                _TASKS[task],
                number(statistics.fmean(outcome.final_return for outcome in own)),
                " or ".join(own[0].expected.split()) or "none",
                "; ".join(f"{words} ({count}/{len(own)})" for words, count in said.most_common()),
            ]
        )
    return markdown_table(
        ["How it was trained", "Task", "Return", "Faulty part", "First finding"], rows
    )


def share(hits: Sequence[bool]) -> str:
    """As in "75% (3/4)"."""
    return f"{percent(sum(hits) / len(hits))} ({sum(hits)}/{len(hits)})"
