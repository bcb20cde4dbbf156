"""A user's table of returns, put on the steps of a run's checkpoints or refused."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.wording import LARGEST_STEP
from worldlemma.protocols import Returns, Run
from worldlemma.tables import read_returns

_USUAL_SCALES = (1, 2, 4, 3, 8, 1 / 2, 1 / 4)
_REMEDY = (
    "say with --returns-scale how many of its steps make one of theirs (1 takes them as they are)"
)


def returns_from_table(
    run: Run,
    path: str | Path,
    *,
    step_column: str | None = None,
    return_column: str | None = None,
    decimal: str | None = None,
    scale: float | None = None,
    among: Sequence[Run] = (),
) -> Returns:
    """The returns in a table, at steps that count as the run's checkpoints do.

    Args:
        scale: How many of the table's steps make one of the checkpoints', such as an action
            repeat. By default the run's own log shows it, where the table repeats that log.
            Otherwise it is 1 or the run's action repeat, whichever fits the checkpoints' range.
        among: All the runs whose returns the table holds, if several, under their folders' names.

    Raises:
        InputError: If the table cannot be read, or its steps fit the checkpoints under no scale
            or under several.
    """
    if scale is not None and not 0 < scale < math.inf:
        raise InputError(f"--returns-scale is {scale}. Give a number above 0.")
    table = read_returns(
        path,
        step_column=step_column,
        return_column=return_column,
        decimal=decimal,
        run=run.path if among else None,
        others=[other.path for other in among],
    )
    if not run.checkpoints:
        return table
    steps = sorted(checkpoint.step for checkpoint in run.checkpoints)
    why, supplied = "as supplied", scale is not None
    if scale is None and (scale := _scale_of_copy(table, run)):
        why = "which makes them agree with the run's own log"
    elif scale is None:
        scale, why = _scale_that_fits(table, run, steps, path), "the run's action repeat"
    first, last = table.steps[[0, -1]] / scale
    slack = max(_spacing(steps), _spacing(table.steps.tolist()) / scale)
    if first > steps[-1] + slack or last < steps[0] - slack or last > LARGEST_STEP:
        raise InputError(f"{_ranges(table, steps, path, scale)} Give the returns of this run.")
    if scale == 1:
        if supplied or _shows_unit(run) or last <= 1.5 * (steps[-1] + _spacing(steps)):
            return table
        remark = (
            f"Its steps run to {last:,.0f}, far past the last checkpoint's {steps[-1]:,}, and are "
            "taken to count as theirs do. If they count frames, give --returns-scale"
        )
        return replace(table, source=f"{table.source}. {remark}")
    source = f"{table.source}; steps are divided by {scale:g}, {why}"
    return Returns(np.floor(table.steps / scale + 1e-9).astype(np.int64), table.values, source)


def _shows_unit(run: Run) -> bool:
    """Whether the run has anything but its checkpoints' steps to hold a table against."""
    return run.log_scale > 1 or (run.returns is not None and len(run.returns.steps) > 0)


def _scale_of_copy(table: Returns, run: Run) -> float | None:
    """The scale under which most entries of the table are entries of the run's own log."""
    if run.returns is None or len(np.unique(table.values)) < 2:
        return None
    own, rows = run.returns, np.linspace(0, len(table.steps) - 1, min(len(table.steps), 200))
    shares = {}
    for scale in (run.log_scale, *_USUAL_SCALES):
        found = 0
        for row in rows.astype(int):
            near = np.searchsorted(own.steps, table.steps[row] / scale + np.array([-1, 1]))
            found += bool(np.isclose(own.values[slice(*near)], table.values[row], rtol=1e-4).any())
        shares[scale] = found / len(rows)
    best, second = sorted(shares, key=shares.__getitem__, reverse=True)[:2]
    return best if shares[best] > max(0.5, shares[second]) else None


def _scale_that_fits(table: Returns, run: Run, steps: list[int], path: str | Path) -> float:
    """Units differ by a factor of 2 or more, so a table fits if it ends within one of 1.5."""
    if set(table.steps.tolist()) <= set(steps):  # one evaluation of each checkpoint
        return 1
    logged = run.returns is not None and len(run.returns.steps) > 0
    ended = max(steps[-1], int(run.returns.steps[-1]) if run.returns and logged else 0)
    latest = max(ended, steps[-1] + _spacing(steps)) or math.inf  # training goes on after a save
    if not _shows_unit(run):  # its checkpoints may be only the early ones
        latest = math.inf
    end, gap = int(table.steps[-1]), _spacing(table.steps.tolist())
    fitting = [
        scale
        for scale in sorted({1, run.log_scale})
        if steps[-1] <= 1.5 * (end + gap) / scale and end / scale <= 1.5 * latest
    ]
    if len(fitting) > 1:
        raise InputError(
            f"{_ranges(table, steps, path)} The table may count the agent's actions, as they do, "
            f"or frames, {run.log_scale} to an action: {_REMEDY}."
        )
    if not fitting:
        raise InputError(
            f"{_ranges(table, steps, path)} So the table counts something else, such as frames, "
            "episodes or its own rows, or covers another run or only part of this one. Name "
            f"another column with --step-column, or {_REMEDY}."
        )
    return fitting[0]


def _spacing(steps: list[int]) -> float:
    """The usual distance between steps. A lone one is measured from 0."""
    distinct = np.unique(steps)
    return float(np.median(np.diff(distinct)) if len(distinct) > 1 else distinct[0])


def _ranges(table: Returns, steps: list[int], path: str | Path, scale: float = 1) -> str:
    first, last = table.steps[[0, -1]] / scale
    return (
        f"{path} has returns from step {first:,.0f} to {last:,.0f}, and the checkpoints run from "
        f"{steps[0]:,} to {steps[-1]:,}."
    )
