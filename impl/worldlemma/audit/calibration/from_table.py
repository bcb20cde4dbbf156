"""audit.json documents from a table of figures, for `worldlemma calibrate`."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from worldlemma import __version__
from worldlemma._core.errors import InputError
from worldlemma._core.storage import strict_json
from worldlemma.audit.calibration.checkpoints import calibrate_checkpoints
from worldlemma.audit.measures.estimate import Estimate, Figures, Unmeasured, as_columns
from worldlemma.audit.measures.paper import CORRECTED_CHANNELS, PAPER_METRICS
from worldlemma.audit.record import Record
from worldlemma.tables import Repeats, Table, find_returns, find_steps, series_by_step

MOST_CHECKPOINTS = 5000

_EMPTY = Unmeasured("The table has no value for it.")
_ALIASES = {"kappa": ("κ",), "tc": ("total correlation",), "lee": ("local equivariance error",)}


def calibrate_table(
    table: Table,
    *,
    columns: Mapping[str, str | None],
    repeats: Repeats,
    window: tuple[int, int] | None,
    seed: int,
) -> list[dict[str, Any]]:
    """One document for each run in the table.

    `columns` names the table's column for any of step, return, kappa, tc and lee.
    """
    steps = find_steps(table, columns.get("step"))
    found = _find_columns(table, columns)
    if np.isinf(returns := table.numbers(found["return"])).any():
        place = table.place(int(np.argmax(np.isinf(returns))), found["return"])
        raise InputError(f"{place} is not a finite return. Correct it or empty the cell.")
    documents = []
    for name, part in _runs(table).items():
        rows = _checkpoints(part, steps, found, repeats)
        at, earned = ([row[key] for row in rows] for key in ("step", "return"))
        measures = {key: [row[key] for row in rows] for key in PAPER_METRICS if key in found}
        calibrated = calibrate_checkpoints(at, earned, measures, window=window, seed=seed)
        reasons = dict(calibrated.uncalibrated)
        if all(row["return"] is None for row in rows):
            reason = (
                "No step has both a return and the channels. Put each return in its step's row."
            )
            reasons = dict.fromkeys(reasons, reason)
        elif calibrated.calibration and not found.keys() & CORRECTED_CHANNELS:
            reasons["calibration_corrected"] = (
                f"The table has none of the corrected channels: {', '.join(CORRECTED_CHANNELS)}."
            )
        provenance = {
            "version": __version__,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "table": str(table.path.resolve()),
            "columns": {key: table.names[i] for key, i in ({"step": steps} | found).items()},
            "repeats": repeats,
            "window": window,
            "seed": seed,
            "libraries": {"numpy": np.__version__},
            "inputs": _digest(rows),
        }
        record = Record(
            name=name,
            checkpoints=rows,
            calibrations=replace(calibrated, uncalibrated=reasons),
            notes=table.notes,
            provenance=provenance,
        )
        documents.append(record.to_json())
    return documents


def _digest(rows: list[dict[str, Any]]) -> str:
    """Of what the table gave, by which a folder of results knows it again."""
    given = [{key: value for key, value in row.items() if key != "intervals"} for row in rows]
    return hashlib.sha256(json.dumps(given).encode()).hexdigest()


def _find_columns(table: Table, named: Mapping[str, str | None]) -> dict[str, int]:
    """The return, the three printed channels, and whichever other metrics are there."""
    found = {"return": find_returns(table, named.get("return"))}
    for name, aliases in _ALIASES.items():
        given = named.get(name)
        found[name] = table.find(
            given or name, aliases=() if given else aliases, option=f"--{name}-column"
        )
    numeric = set(table.numeric_columns())
    for name in PAPER_METRICS:
        if name not in found and (matches := [i for i in table.matching(name) if i in numeric]):
            found[name] = table.choose(matches, name)
    return found


def _runs(table: Table) -> dict[str, Table]:
    """The table's parts by its `run` column, unless that only names each row."""
    rows: dict[str, list[int]] = {}
    for column in table.matching("run")[:1]:
        for row, name in enumerate(table.labels(column)):
            rows.setdefault(name, []).append(row)
    if not rows or "" in rows or len(rows) == len(table.lines) > 1:
        return {table.path.stem: table}
    return {name: table.select(own) for name, own in rows.items()}


def _checkpoints(
    table: Table, steps: int, columns: Mapping[str, int], repeats: Repeats
) -> list[dict[str, Any]]:
    series = series_by_step(table, steps, columns, repeats=repeats)
    # A dashboard's export also has rows for the steps at which only other things were logged.
    measured = ~np.isnan([series.values[name] for name in columns if name != "return"]).all(axis=0)
    if not measured.any():
        raise InputError(f"{table.path} has no values of kappa, tc or lee. Fill those columns in.")
    if measured.sum() > MOST_CHECKPOINTS:
        raise InputError(
            f"{table.path} has {measured.sum():,} checkpoints in one run, and the limit is "
            f"{MOST_CHECKPOINTS:,}. Keep every tenth row, for example."
        )
    rows = []
    for index in np.flatnonzero(measured):
        values = {name: column[index] for name, column in series.values.items()}
        figures: Figures = {n: _EMPTY if math.isnan(x) else Estimate(x) for n, x in values.items()}
        rows.append(strict_json({"step": series.steps[index], **as_columns(figures)}))
    return rows
