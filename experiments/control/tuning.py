"""Choosing each method's settings from a tuning sweep, by one rule for all."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from worldlemma._core.errors import InputError
from worldlemma._core.settings import flatten_config
from worldlemma._core.wording import markdown_table, number
from worldlemma.sweep.results import Results
from worldlemma.sweep.tables import gate_sentence

EVALUATIONS = 3
"""A candidate's score is the mean of its last so many evaluations, which is steadier than one."""


class Candidate(NamedTuple):
    """One configuration that was tried."""

    choices: dict[str, Any]
    """The settings in which the method's candidates differ."""
    score: float


def candidates(results: Results) -> dict[tuple[str, str], list[Candidate]]:
    """What was tried for each task and method."""
    if results["unfinished"]:
        raise InputError(f"{results['title']} has unfinished jobs. Run the sweep again.")
    tried: dict[tuple[str, str], list[Mapping[str, Any]]] = {}
    for panel in results["training"]:
        for series in panel["series"]:
            tried.setdefault((panel["task"], series["settings"]["method"]), []).append(series)
    return {key: _scored(group) for key, group in tried.items()}


def best(tried: list[Candidate]) -> Candidate:
    """The candidate that the study runs."""
    return max(tried, key=lambda candidate: candidate.score)


def tuning_table(results: Results) -> str:
    """A row for each task and method, with the chosen candidate in bold."""
    rows = []
    for (task, method), tried in candidates(results).items():
        cells = [f"{_values(each)}: {number(each.score)}" for each in tried]
        chosen = tried.index(best(tried))
        cells[chosen] = f"**{cells[chosen]}**"
        keys = " / ".join(f"`{key}`" for key in tried[0].choices)
        rows.append((task, f"`{method}`", keys, " · ".join(cells)))
    table = markdown_table(("Task", "Method", "Setting", "Candidate: score"), rows)
    return f"{table}\n\n{gate_sentence(results)}"


def _scored(group: list[Mapping[str, Any]]) -> list[Candidate]:
    settings = [flatten_config(series["settings"]) for series in group]
    varied = [key for key, value in settings[0].items() if any(s[key] != value for s in settings)]
    return [
        Candidate(
            {key: own[key] for key in varied},
            fmean(fmean(run["returns"][-EVALUATIONS:]) for run in series["runs"]),
        )
        for own, series in zip(settings, group, strict=True)
    ]


def _values(candidate: Candidate) -> str:
    values = candidate.choices.values()
    return " / ".join("+".join(v) if isinstance(v, list) else f"{v:g}" for v in values)
