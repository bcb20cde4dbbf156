"""Tables whose rows are training steps: checkpoint figures and logged returns."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.tables.cells import is_missing
from worldlemma.tables.table import Table

Repeats = Literal["refuse", "first", "last", "mean"]
"""What to do where one step has different values in one column."""

_STEP_NAMES = (
    *("step", "steps", "global step", "env step", "env steps", "environment steps"),
    *("total timesteps", "total steps"),
)
_OTHER_STEP_NAMES = ("timestep", "timesteps", "training step", "checkpoint")
_RETURN_NAMES = (
    ("return", "returns"),
    ("episode return", "episodic return", "mean return", "eval return", "train return"),
    ("score", "episode score", "episode reward", "ep rew mean", "rew avg", "mean reward"),
    ("reward",),
    ("value",),
)
_NO_RETURN = re.compile(r"loss|grad|imag|pred|report|length|_len|entropy|fps|learning.?rate", re.I)
_OF_EPISODES = re.compile(r"episod|eval|rollout|test", re.I)


@dataclass(frozen=True)
class Series:
    """Columns with one value per step, sorted by step. NaN where the table has none."""

    steps: NDArray[np.int64]
    values: dict[str, NDArray[np.float64]]


def find_steps(table: Table, name: str | None) -> int:
    """The column of steps: the one called `name`, or by default any usual name for it."""
    if name is not None:
        return table.find(name, option="--step-column")
    # Weights & Biases numbers its own rows, as `_step` and in its exports as "Step".
    leaves = [name.rpartition(" - ")[2] for name in table.names]
    exported = "_step" in leaves or any(leaf.endswith("__MIN") for leaf in leaves)
    counters = {"_step", "Step"} if exported else set()
    without = _hiding(table, [leaf in counters for leaf in leaves])
    found = _step_columns(without) or _step_columns(table)
    return table.choose(found, "step", option="--step-column")


def _step_columns(table: Table) -> list[int]:
    found = sorted({index for usual in _STEP_NAMES for index in table.matching(usual)})
    return found or table.matching(*_OTHER_STEP_NAMES)


def find_returns(table: Table, name: str | None) -> int:
    """The column of returns: the one called `name`, or by default any usual name for it."""
    if name is not None:
        return table.find(name, option="--return-column")
    plausible = _hiding(table, [_is_other_quantity(name) for name in table.names])
    found = next(filter(None, (plausible.matching(*names) for names in _RETURN_NAMES)), [])
    return table.choose(found, "return", option="--return-column")


def names_no_return(tag: str) -> bool:
    """Whether a logger's tag plainly names something else, such as train/loss/value."""
    return bool(_NO_RETURN.search(tag)) or not re.search("(?i)ret|rew|score", tag)


def _is_other_quantity(name: str) -> bool:
    """Under a prefix, `value` is the critic's, and `reward` a loss unless it is an episode's."""
    prefix, _, leaf = name.rpartition(" - ")[2].lower().rpartition("/")
    vague = leaf == "value" or (leaf == "reward" and not _OF_EPISODES.search(prefix))
    return bool(prefix) and (vague or bool(_NO_RETURN.search(prefix)))


def _hiding(table: Table, hidden: Sequence[bool]) -> Table:
    """The table with some columns left nameless, so that no name finds them."""
    names = ("" if hide else name for name, hide in zip(table.names, hidden, strict=True))
    return replace(table, names=tuple(names))


def series_by_step(
    table: Table, steps: int, columns: Mapping[str, int], *, repeats: Repeats = "refuse"
) -> Series:
    """Gather `columns` by the column `steps`, merging the rows of a step that is repeated.

    Rows that agree, or that fill each other's empty cells, merge whatever `repeats` says.
    """
    table = with_values(table, [steps, *columns.values()])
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


def with_values(table: Table, columns: Sequence[int]) -> Table:
    """The rows that have something in at least one of these columns."""
    cells = zip(*(table.columns[column] for column in columns), strict=True)
    rows = [row for row, found in enumerate(cells) if not all(map(is_missing, found))]
    if not rows:
        name = table.names[columns[0]]
        raise InputError(f"{table.path} has no values in column {name!r}. Name another column.")
    return table.select(rows)
