"""A sweep's results as tables of text, for the report, the terminal and the docs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from worldlemma._core.wording import counted, markdown_table, number, step_text
from worldlemma.sweep.results import Results

FLOORS = {"random": "Random actions", "constant": "Best constant action"}


class Table(NamedTuple):
    """Text in rows and columns."""

    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def markdown_tables(results: Results) -> str:
    """Every table of the report, in Markdown."""
    tables = [*map(training_table, results["training"]), *other_tables(results)]
    parts = []
    for title, header, rows in tables:
        body = markdown_table(header, (list(map(_escaped, row)) for row in rows))
        parts.append(f"**{_escaped(title)}**\n\n{body}\n")
    return "\n".join([*parts, gate_sentence(results) + "\n"])


def training_table(panel: Mapping[str, Any]) -> Table:
    """One row for each series of the panel, in order, and then one for each floor."""
    floors = panel["floors"]
    rows: list[tuple[str, ...]] = []
    for series in panel["series"]:
        notes = [_standing(series["final"], floors)]
        if collapsed := sum(run["collapse"] is not None for run in series["runs"]):
            notes.append(f"collapsed in {counted(collapsed, 'seed')}")
        steps, note = step_text(series["settings"]["steps"]), "; ".join(filter(None, notes))
        rows.append((series["label"], _seeds(series), steps, *_figures(series["final"]), note))
    rows += [
        (label, "", "", *_figures(floors and floors[key]), "") for key, label in FLOORS.items()
    ]
    header = ("Method", "Seeds", "Steps", "Return (IQM)", "95% interval", "Against the floors")
    return Table(panel["title"], header, rows)


def other_tables(results: Results) -> list[Table]:
    """Denoising errors, audits and unfinished jobs, where there are any."""
    tables = [
        Table(
            "Denoising error",
            ("Task", "Noise", "Method", "Seeds", "Raw", "Shrinkage", "Filter", "95% interval"),
            [_denoising_row(series) for series in results["denoising"]],
        ),
        Table(
            "Audits",
            ("Run", "Checkpoints", "Verdict"),
            [(a["label"], str(a["checkpoints"]), a["verdict"]) for a in results["audits"]],
        ),
        Table(
            "Unfinished jobs",
            ("Job", "Reason"),
            [(job["name"], job["reason"]) for job in results["unfinished"]],
        ),
    ]
    return [table for table in tables if table.rows]


def passed_gate(results: Results) -> bool:
    """Whether every finished job started only after the properties had passed."""
    return all(gate["status"] == "passed" for gate in results["gates"])


def gate_sentence(results: Results) -> str:
    """What the gate says of these results."""
    if not results["gates"]:
        return "No job has finished."
    sources = len({gate["source"] for gate in results["gates"]})
    mixed = f" They ran on {sources} versions of the source." * (sources > 1)
    if passed_gate(results):
        return "The properties had passed before each job started." + mixed
    return "The gate was overridden: jobs started without a pass of the properties." + mixed


def _denoising_row(series: Mapping[str, Any]) -> tuple[str, ...]:
    settings, errors = series["settings"], series["errors"] or {}
    baselines = [_figures(errors.get(name))[0] for name in ("raw", "shrinkage")]
    where = settings["task"], f"{settings['noise']:g}", series["label"], _seeds(series)
    return (*where, *baselines, *_figures(errors.get("filter")))


def _seeds(series: Mapping[str, Any]) -> str:
    done, planned = len(series["runs"]), series["planned"]
    return str(done) if done == planned else f"{done} of {planned}"


def _figures(estimate: Mapping[str, Any] | None) -> tuple[str, str]:
    if estimate is None:
        return number(None), ""
    interval = estimate["interval"]
    spread = estimate["reason"] if interval is None else " to ".join(map(number, interval))
    return number(estimate["value"]), spread


def _standing(final: Mapping[str, Any] | None, floors: Mapping[str, Any] | None) -> str:
    """A method is above or below a floor only if their intervals are apart."""
    if final is None or floors is None:
        return ""
    if final["interval"] is None:
        higher = all(final["value"] > floor["value"] for floor in floors.values())
        return "higher, untested" if higher else "no higher"
    low, high = final["interval"]
    if all(low > floor["interval"][1] for floor in floors.values()):
        return "above both"
    over = [key for key, floor in floors.items() if high < floor["interval"][0]]
    if not over:
        return "not clearly above"
    return "below both" if len(over) == len(floors) else f"below {over[0]}"


def _escaped(text: str) -> str:
    return re.sub(r"([\\|*`<\[])", r"\\\1", " ".join(text.split()))
