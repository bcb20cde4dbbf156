"""The result files: one row for each checkpoint, with its return and every candidate."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from experiments.choice.experience import Array
from experiments.choice.pools import Pool, Store
from experiments.choice.scores import MEANINGS, candidates
from worldlemma._core.progress import Progress, silent
from worldlemma.tables import write_table

_NUMBERS = ("step", "return", "gain_error", *MEANINGS)


@dataclass(frozen=True)
class Measured:
    """One pool."""

    name: str
    family: str
    columns: Mapping[str, Array]
    """The step, the mean return, the standard error of its excess over the last checkpoint's on
    the same episodes (NaN across runs), and the candidates."""


def measure(pool: Pool, store: Store, progress: Progress = silent) -> Measured:
    """Rehearse each checkpoint that the store lacks."""
    gains = pool.returns - pool.returns[-1]
    paired = pool.family != "across"
    errors = gains.std(1, ddof=1) / np.sqrt(gains.shape[1]) if paired else gains[:, 0] * np.nan
    known = {
        "step": np.array([checkpoint.step for checkpoint in pool.checkpoints]),
        "return": pool.returns.mean(1),
        "gain_error": errors,
    }
    rehearsals = []
    for done, checkpoint in enumerate(pool.checkpoints):
        progress(pool.name, done, len(pool.checkpoints))
        rehearsals.append(store.rehearsal(checkpoint, pool.clips))
    return Measured(pool.name, pool.family, known | candidates(rehearsals))


def write_results(path: Path, pools: Iterable[Measured]) -> None:
    """To six digits. An unmeasured value is an empty cell."""
    rows = [
        [pool.name, pool.family, *(None if np.isnan(x) else float(f"{x:.6g}") for x in row)]
        for pool in pools
        for row in zip(*(pool.columns[name] for name in _NUMBERS), strict=True)
    ]
    write_table(path, ("pool", "family", *_NUMBERS), rows)


def read_results(path: Path) -> list[Measured]:
    """What `write_results` wrote."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    pools = []
    for (name, family), group in groupby(rows, lambda row: (row["pool"], row["family"])):
        table = np.array([[float(row[key] or "nan") for key in _NUMBERS] for row in group])
        pools.append(Measured(name, family, dict(zip(_NUMBERS, table.T, strict=True))))
    return pools
