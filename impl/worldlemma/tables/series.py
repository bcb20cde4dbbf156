"""Tables whose rows are training steps: checkpoint figures and logged returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.protocols import Returns
from worldlemma.tables.cells import is_missing
from worldlemma.tables.table import Table, read_table

Repeats = Literal["refuse", "first", "last", "mean"]
"""What to do where one step has different values in one column."""

_STEP_NAMES = ("step", "steps", "global step", "env step", "env steps", "environment steps")
_OTHER_STEP_NAMES = ("timestep", "timesteps", "total timesteps", "training step", "checkpoint")
_RETURN_NAMES = (
    ("return", "returns"),
    ("episode return", "episodic return", "mean return", "eval return", "train return"),
    ("score", "episode score", "episode reward", "ep rew mean", "rew avg", "mean reward"),
    ("reward",),
    ("value",),
)
_SERIES_LABELS = ("run", "seed", "tag", "metric")


@dataclass(frozen=True)
class Series:
    """Columns with one value per step, sorted by step. NaN where the table has none."""

    steps: NDArray[np.int64]
    values: dict[str, NDArray[np.float64]]


def find_steps(table: Table, name: str | None) -> int:
    """The column of steps: the one called `name`, or by default any usual name for it."""
    if name is not None:
        return table.find(name, option="--step-column")
    # Weights & Biases counts its own "Step" beside the trainer's, so neither name wins.
    found = sorted({index for usual in _STEP_NAMES for index in table.matching(usual)})
    return table.choose(found or table.matching(*_OTHER_STEP_NAMES), "step", option="--step-column")


def find_returns(table: Table, name: str | None) -> int:
    """The column of returns: the one called `name`, or by default any usual name for it."""
    choices = _RETURN_NAMES if name is None else ((name,),)
    found = next(filter(None, (table.matching(*names) for names in choices)), [])
    return table.choose(found, name or "return", option="--return-column")


def series_by_step(
    table: Table, steps: int, columns: Mapping[str, int], *, repeats: Repeats = "refuse"
) -> Series:
    """Gather `columns` by the column `steps`, merging the rows of a step that is repeated.

    Rows that agree, or that fill each other's empty cells, merge whatever `repeats` says.
    """
    table = _with_values(table, [steps, *columns.values()])
    unique, position = np.unique(table.steps(steps), return_inverse=True)
    values = {}
    for name, column in columns.items():
        numbers = table.numbers(column)
        rows_at: dict[int, list[int]] = {}
        for row in np.flatnonzero(~np.isnan(numbers)).tolist():
            rows_at.setdefault(position[row], []).append(row)
        values[name] = np.full(len(unique), np.nan)
        for index, rows in rows_at.items():
            other = next((row for row in rows if numbers[row] != numbers[rows[0]]), None)
            if other is not None and repeats == "refuse":
                raise InputError(
                    f"{table.place(other, column)} contradicts {table.row_name(rows[0])}, which "
                    f"is also step {unique[index]}. Remove one, or pass --repeats first, last "
                    "or mean."
                )
            if other is not None and repeats == "mean":
                values[name][index] = sum(numbers[rows].tolist()) / len(rows)
            else:
                values[name][index] = numbers[rows[-1 if repeats == "last" else 0]]
    return Series(unique, values)


def read_returns(
    path: str | Path,
    *,
    step_column: str | None = None,
    return_column: str | None = None,
    decimal: str | None = None,
) -> Returns:
    """Read one run's returns from a table. Rows without a return are passed over.

    Several returns at one step are several episodes. Where no step has two different returns,
    a repeated row is a copy and counts once.
    """
    table = read_table(path, decimal=decimal)
    step_index, return_index = find_steps(table, step_column), find_returns(table, return_column)
    table = _with_values(table, [return_index])
    for label in table.matching(*_SERIES_LABELS):
        if len(kinds := sorted(set(table.labels(label)))) > 1:
            raise InputError(
                f"{table.path} mixes several series: column {table.names[label]!r} holds both "
                f"{kinds[0]!r} and {kinds[1]!r}. Keep only the rows of one run's returns."
            )
    steps, values = table.steps(step_index), table.numbers(return_index, finite=True)
    order = np.lexsort((values, steps))
    steps, values = steps[order], values[order]
    repeated = np.diff(steps) == 0
    if not np.diff(values)[repeated].any():
        first = np.concatenate([[True], ~repeated])
        steps, values = steps[first], values[first]
    source = f"{table.path.name}, column {table.names[return_index]!r}; one entry is one row"
    if table.notes:
        source += f". {' '.join(table.notes).removesuffix('.')}"
    return Returns(steps, values, source)


def _with_values(table: Table, columns: Sequence[int]) -> Table:
    """The rows that have something in at least one of these columns."""
    cells = zip(*(table.columns[column] for column in columns), strict=True)
    rows = [row for row, found in enumerate(cells) if not all(map(is_missing, found))]
    if not rows:
        name = table.names[columns[0]]
        raise InputError(f"{table.path} has no values in column {name!r}. Name another column.")
    return table.select(rows)
