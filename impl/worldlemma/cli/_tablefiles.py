"""A table as data to denoise: its channels, its sequences and its clock."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.cli._datafiles import Array, DataFile, Selection
from worldlemma.csr.sensors.exact import is_counter
from worldlemma.tables import Table

# These say only how the rows are ordered. What is left unchanged is decided by its values.
_STEPS = ("step", "global step", "frame")
_TIMES = ("time", "timestamp", "wall time", "datetime", "t")
_IN_ORDER = 0.75


def from_table(table: Table, wanted: Selection) -> DataFile:
    """Every numeric column is a channel, but for actions, labels of sequences and clocks."""
    inputs = _find_all(table, wanted.actions, "--actions")
    labels = _find_all(table, wanted.episode_column, "--episode-column")
    if wanted.sequence and not labels:
        labels = table.matching("episode")[:1]
    named = _find_all(table, wanted.columns, "--columns")
    numeric = [column for column in table.numeric_columns() if column not in inputs + labels]
    episodes, times, clocks, notes = [], None, [], list(table.notes)
    groups = _groups(table, labels)
    if wanted.sequence:
        clocks = _find_all(table, wanted.time_column, "--time-column")
        clocks = clocks or _named_clocks(table, [*inputs, *labels, *named])
        episodes = _in_order(table, groups, clocks[0], notes) if clocks else groups
    counters = [c for c in numeric if c not in named and _counts(table, c, episodes or groups)]
    if wanted.sequence and (timed := clocks + counters):
        if wanted.time_column or set(clocks) - set(table.matching(*_STEPS)):
            timed = clocks
        # Of several clocks, the finest that never runs backwards.
        readings = [_clock(table, column) for column in timed]
        forward = [t for t in readings if all((np.diff(t[rows]) >= 0).all() for rows in episodes)]
        times = max(forward, key=lambda t: len(np.unique(np.diff(t))), default=None)
    chosen = named or [column for column in numeric if column not in clocks + counters]
    if not chosen:
        raise InputError(f"{table.path} has no column of measurements. Name them with --columns.")

    def matrix(columns: list[int], *, finite: bool) -> Array:
        found = [table.numbers(column, finite=finite) for column in columns]
        return np.array(found).reshape(len(columns), len(table.lines)).T

    values = matrix(chosen, finite=False)

    def write(path: Path, results: Array) -> None:
        """A cell whose value has not changed keeps its text."""
        cells = np.array([table.columns[column] for column in chosen], object).T
        cells = np.where(
            np.isclose(results, values, 0, 0, equal_nan=True), cells, results.astype(object)
        )
        table.write(path, dict(zip(chosen, cells.T, strict=True)))

    return DataFile(
        values=values,
        actions=matrix(inputs, finite=True),
        times=times,
        names=[table.names[column] for column in chosen],
        episodes=episodes,
        copied=[name for column, name in enumerate(table.names) if column not in chosen],
        notes=notes,
        suffix=".tsv" if table.separator == "\t" else ".csv",
        write=write,
    )


def _find_all(table: Table, names: str | None, option: str) -> list[int]:
    if names is None:
        return []
    wanted = [names] if names in table.names else names.split(",")
    return list(dict.fromkeys(table.find(name.strip(), option=option) for name in wanted))


def _groups(table: Table, labels: list[int]) -> list[Array]:
    """The rows that share each label."""
    columns = [table.labels(column) for column in labels]
    for column, cells in zip(labels, columns, strict=True):
        if "" in cells and any(cells):
            place = table.place(cells.index(""), column)
            raise InputError(f"{place} names no sequence. Label every row.")
    groups: dict[tuple[str, ...], list[int]] = {}
    for row in range(len(table.lines)):
        groups.setdefault(tuple(cells[row] for cells in columns), []).append(row)
    return [np.array(rows) for rows in groups.values()]


def _named_clocks(table: Table, taken: list[int]) -> list[int]:
    """The columns named like a step or a time. "t" may be a temperature, so it has to count."""
    clocks: list[int] = []
    for name in (*_STEPS, *_TIMES):
        for column in table.matching(name):
            with suppress(InputError):
                steps = np.diff(_clock(table, column))
                if column not in taken + clocks and (name != "t" or is_counter(steps)):
                    clocks.append(column)
    return clocks


def _counts(table: Table, column: int, episodes: list[Array]) -> bool:
    values = table.numbers(column)
    runs = (values[rows][np.isfinite(values[rows])] for rows in episodes)
    return is_counter(np.concatenate([np.diff(run) for run in runs]))


def _clock(table: Table, column: int) -> Array:
    """A column of numbers, of steps such as 50k, or of ISO 8601 times. Gaps are interpolated."""
    cells = table.columns[column]
    if column in table.numeric_columns():
        times = table.steps(column) if column in table.matching(*_STEPS) else table.numbers(column)
    else:
        try:
            stamps = [datetime.fromisoformat(cell.strip()) if cell else None for cell in cells]
        except ValueError as error:
            raise InputError(
                f"{table.path}, column {table.names[column]!r}: {error}. Write times as numbers, "
                "or like 2024-01-05 10:00:00.250."
            ) from error
        times = np.array(
            [s.replace(tzinfo=s.tzinfo or UTC).timestamp() if s else np.nan for s in stamps]
        )
    if not (known := np.isfinite(times)).any():
        raise InputError(f"{table.path} has no times in its column {table.names[column]!r}.")
    return np.asarray(np.interp(np.arange(len(times)), np.flatnonzero(known), times[known]))


def _in_order(table: Table, groups: list[Array], clock: int, notes: list[str]) -> list[Array]:
    """Each group sorted by time, and split where a clock that mostly runs forward starts again."""
    times, name, episodes = _clock(table, clock), table.names[clock], []
    for rows in groups:
        steps = np.diff(times[rows])
        if len(steps) and np.mean(steps >= 0) < _IN_ORDER:
            if len(np.unique(times[rows])) < 0.6 * len(rows):
                raise InputError(
                    f"{table.path}: the rows are out of order, and most values of {name!r} occur "
                    "more than once. Tell the sequences apart with --episode-column."
                )
            episodes.append(rows)
            continue
        # A late row goes back a few steps. A restart goes back about as far as the run has come.
        starts = [0]
        for drop in np.flatnonzero(steps < 0):
            if -steps[drop] > (times[rows[drop]] - times[rows[starts[-1]]]) / 2:
                starts.append(int(drop) + 1)
        episodes += np.split(rows, starts[1:])
    if restarts := len(episodes) - len(groups):
        notes.append(f"A new sequence begins where {name!r} starts again: {restarts} time(s).")
    return [rows[np.argsort(times[rows], kind="stable")] for rows in episodes]
