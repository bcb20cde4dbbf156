"""One run's returns, from a table of them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.protocols import Returns
from worldlemma.tables.history import follow
from worldlemma.tables.series import (
    find_returns,
    find_steps,
    names_no_return,
    with_values,
)
from worldlemma.tables.table import Table, read_table

_SERIES_LABELS = ("run", "seed", "tag", "metric")
_RUN_LABELS = ("run", "run name", "name")
_CLOCKS = ("wall time", "timestamp")
_MONITOR = ("r", "l", "t")
_ONE_OF_MANY = re.compile(r"\d+\.monitor\.csv")
_SHORTEST_CLIMB = 4


def read_returns(
    path: str | Path,
    *,
    step_column: str | None = None,
    return_column: str | None = None,
    decimal: str | None = None,
    run: Path | None = None,
    others: Sequence[Path] = (),
) -> Returns:
    """Read one run's returns from a table. Rows without a return are passed over.

    Several returns at one step are several episodes. Where no step has two different returns,
    a repeated row is a copy and counts once. Rows that a resume abandoned are left out.

    Args:
        run: The folder of the run whose returns are wanted, from a table of several runs'. Those
            name each in a column called `run`, or each in the header of a column of its own.
        others: The folders of the other runs that the table serves.

    Raises:
        InputError: If it holds no returns, or those of several trainings.
    """
    table = read_table(path, decimal=decimal)
    if run is not None:
        table = _of_run(table, run.resolve(), [other.resolve() for other in others])
    if all(map(table.matching, _MONITOR)) and (step_column or "l").lower() in _MONITOR:
        return _monitored(table, return_column or "r", decimal)
    step_index, return_index = find_steps(table, step_column), find_returns(table, return_column)
    table = with_values(table, [return_index])
    _require_one_series(table, return_index, named=return_column is not None)
    steps, values = table.steps(step_index), table.numbers(return_index, finite=True)
    rows = np.lexsort((values, steps))
    repeated = np.diff(steps[rows]) == 0
    if not np.diff(values[rows])[repeated].any():
        rows = rows[np.concatenate([[True], ~repeated])]
    standing = _one_history(table, steps, np.sort(rows))
    notes = table.notes
    if left_out := len(rows) - len(standing):
        notes += (f"Left out {left_out} row(s) that a resume abandoned or that came out of turn.",)
    rows = rows[np.isin(rows, standing)]
    source = f"{table.path.name}, column {table.names[return_index]!r}; one entry is one row"
    return Returns(steps[rows], values[rows], _with_notes(source, notes))


def _of_run(table: Table, run: Path, others: list[Path]) -> Table:
    """Its rows, or the table without the other runs' columns."""

    def own(labels: list[str]) -> str | None:
        name = _first_among(_names(run), labels)
        for other in others:
            if name and other != run and _first_among(_names(other), labels) == name:
                raise InputError(
                    f"In {table.path}, {name!r} could be {run} or {other}. Name each run by more "
                    "of its path, or give --returns once for each run."
                )
        return name

    for column in table.matching(*_RUN_LABELS)[:1]:
        paths = (label.replace("\\", "/") for label in table.labels(column))
        labels = [path.removeprefix("./").strip("/") for path in paths]
        if name := own(labels):
            return table.select(row for row, label in enumerate(labels) if label == name)
    owners = [header.rpartition(" - ")[0] or header for header in table.names]
    if not (name := own(owners)):
        raise InputError(
            f"{table.path} does not name the run {run.name}. Give it a column called run with "
            "the folders' names, or a column named after each folder, or give --returns once for "
            "each run."
        )
    # Weights & Biases calls a column "run - metric". A bare name heads that run's returns.
    renamed = (
        ("return" if header == name else header) if owner == name else header * (owner == header)
        for header, owner in zip(table.names, owners, strict=True)
    )
    return replace(table, names=tuple(renamed))


def _names(run: Path) -> list[str]:
    """What a table may call a run, the most telling first."""
    endings = ["/".join(run.parts[depth:]) for depth in range(len(run.parts))]
    return [run.as_posix(), *endings, *reversed(run.parts[:-1])]


def _first_among(names: list[str], labels: list[str]) -> str | None:
    """The first label that one of the names spells, in any case and with any accents' coding."""

    def plain(text: str) -> str:
        return " ".join(unicodedata.normalize("NFC", text).casefold().split()).strip("/")

    exact, known = set(labels), {plain(label): label for label in labels}
    return next(filter(None, (n if n in exact else known.get(plain(n)) for n in names)), None)


def _require_one_series(table: Table, column: int, *, named: bool) -> None:
    """A column called `value` holds whatever a tag, or the name of a download, says."""
    tags = [table.path.stem.rpartition("tag-")[2]] if "tag-" in table.path.stem else []
    for label in sorted({index for name in _SERIES_LABELS for index in table.matching(name)}):
        if len(kinds := sorted(set(table.labels(label)))) > 1:
            raise InputError(
                f"{table.path} mixes several series: column {table.names[label]!r} holds both "
                f"{kinds[0]!r} and {kinds[1]!r}. Keep only the rows of one run's returns."
            )
        tags += kinds if label in table.matching("tag", "metric") else []
    if not named and column in table.matching("value"):
        for tag in filter(names_no_return, tags or re.findall("(?i)loss", table.path.stem)):
            raise InputError(
                f"{table.path} holds values of {tag!r}, which is not a return. Export the returns, "
                f"or if these are, pass --return-column {table.names[column]}."
            )


def _one_history(
    table: Table, steps: NDArray[np.int64], rows: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Those of `rows` that training went on from. All of them, unless they are in its order."""
    clocks = [index for index in table.matching(*_CLOCKS) if index in table.numeric_columns()]
    times = table.numbers(clocks[0])[rows] if clocks else np.zeros(len(rows))
    if timed := bool(np.isfinite(times).all() and len(np.unique(times)) > len(rows) / 2):
        rows = rows[np.argsort(times, kind="stable")]
    elif 2 * (np.diff(steps[rows]) < 0).sum() > len(rows):  # newest first
        rows = rows[::-1]
    if not (timed or _is_a_log(steps[rows])):
        return rows
    history = follow(steps[rows])
    if history.interleaved:
        raise InputError(
            f"{table.path} mixes trainings that ran at the same time: its steps go to and fro. "
            "Keep only the rows of one."
        )
    if history.restart is not None:
        before, after = rows[history.restart - 1], rows[history.restart]
        raise InputError(
            f"{table.path} holds more than one training: at {table.row_name(after)} the steps "
            f"start again, from {steps[before]:,} to {steps[after]:,}. Keep only the rows of one."
        )
    return rows[history.stands] if history.resumed else rows


def _is_a_log(steps: NDArray[np.int64]) -> bool:
    """Whether steps climb, fall back and climb over the same ground, as no sorting makes them."""
    if list(map(str, steps)) == sorted(map(str, steps)):
        return False
    climbs = [np.unique(part) for part in np.split(steps, np.flatnonzero(np.diff(steps) < 0) + 1)]
    if max(climb[0] for climb in climbs[:2]) > min(climb[-1] for climb in climbs[:2]):
        return len(climbs) > 2 and len(steps) >= 2 * _SHORTEST_CLIMB * len(climbs)
    repeats = all(len(climb) > 1 and np.isin(climb, climbs[0]).all() for climb in climbs)
    return repeats or sum(map(len, climbs)) >= _SHORTEST_CLIMB * len(climbs)


def _monitored(table: Table, column: str, decimal: str | None) -> Returns:
    """Stable-Baselines3's Monitor logs each episode's return `r` and length `l`, and no step.

    Environments that run side by side write N.monitor.csv each, and take their steps together.
    """
    tables, paths = [table], [table.path]
    if _ONE_OF_MANY.fullmatch(table.path.name):
        paths = sorted(p for p in table.path.parent.iterdir() if _ONE_OF_MANY.fullmatch(p.name))
        # An environment in which no episode has ended has written only its two first lines.
        filled = (path for path in paths if path.read_bytes().strip().count(b"\n") > 1)
        tables = [read_table(path, decimal=decimal) for path in filled] or tables
    steps = np.concatenate([t.steps(t.find("l")).cumsum() * len(paths) for t in tables])
    values = np.concatenate([t.numbers(t.find(column, option="--return-column")) for t in tables])
    order = np.argsort(steps, kind="stable")
    order = order[np.isfinite(values[order])]
    if not len(order):
        raise InputError(f"{table.path} has no values in column {column!r}. Name another column.")
    others = f" and the {len(paths) - 1} beside it" if len(paths) > 1 else ""
    source = (
        f"{table.path.name}{others}, column {column!r}; one entry is one episode, and steps are "
        "the running sum of the episodes' lengths"
    )
    notes = tuple(note for each in tables for note in each.notes)
    if len(order) < len(values):
        notes += (f"Left out {len(values) - len(order)} return(s) that are not finite numbers.",)
    return Returns(steps[order], values[order], _with_notes(source, notes))


def _with_notes(source: str, notes: tuple[str, ...]) -> str:
    return f"{source}. {' '.join(notes).removesuffix('.')}" if notes else source
