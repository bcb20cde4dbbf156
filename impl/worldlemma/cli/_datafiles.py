"""The files that `worldlemma denoise` reads, and writes back in the same form."""

from __future__ import annotations

import shutil
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma._core.storage import atomic_path
from worldlemma.tables import Table, read_table

Array = NDArray[Any]

_ARRAY_SUFFIXES = (".npy", ".npz")
_STEPS = ("step", "global step", "frame")
_TIMES = ("time", "timestamp", "wall time")
_COUNTERS = (*_STEPS, *_TIMES, "index", "id", "episode", "label", "seed")


@dataclass(frozen=True)
class DataFile:
    """N rows of D noisy channels, in the file's order."""

    values: Array
    """(N, D), float64."""
    actions: Array
    """(N, A); A may be 0."""
    names: list[str]
    episodes: list[Array]
    """The rows of each sequence, in order of time. Empty if the rows are independent."""
    notes: list[str]
    suffix: str
    write: Callable[[Path, Array], None]
    """Writes the file again, with other values (N, D)."""

    @property
    def sequential(self) -> bool:
        return bool(self.episodes)

    def check_destination(self, path: Path) -> None:
        """Refuse a name that promises another format than `write` gives."""
        suffix = path.suffix.lower()
        special = (*_ARRAY_SUFFIXES, ".xlsx", ".json", ".jsonl")
        if suffix != self.suffix and (suffix in special or self.suffix in special):
            raise InputError(f"The result is a {self.suffix} file. Give --out that ending.")


def open_data(
    path: Path,
    columns: str | None,
    actions: str | None,
    episode_column: str | None,
    decimal: str | None,
    *,
    sequence: bool,
) -> DataFile:
    """Read an array or a table. The names are the command's options, separated by commas."""
    sequence = sequence or actions is not None or episode_column is not None
    if path.suffix.lower() not in _ARRAY_SUFFIXES:
        table = read_table(path, decimal=decimal)
        return _from_table(table, columns, actions, episode_column, sequence=sequence)
    if episode_column is not None:
        raise InputError(
            "--episode-column is for tables. Shape arrays (episodes, steps, channels)."
        )
    return _from_arrays(path, columns, actions, sequence=sequence)


def _find_all(table: Table, names: str | None, option: str) -> list[int]:
    if names is None:
        return []
    wanted = [names] if names in table.names else names.split(",")
    return list(dict.fromkeys(table.find(name.strip(), option=option) for name in wanted))


def _named(table: Table, names: tuple[str, ...]) -> list[int]:
    return [column for name in names for column in table.matching(name)]


def _is_counter(table: Table, column: int) -> bool:
    """Named like one, or evenly spaced throughout, as nothing with noise on it is."""
    if column in _named(table, _COUNTERS):
        return True
    gaps = np.diff(table.numbers(column))
    return len(gaps) > 1 and bool(np.allclose(gaps, gaps[0], rtol=1e-6, atol=0))


def _from_table(
    table: Table,
    columns: str | None,
    actions: str | None,
    episode_column: str | None,
    *,
    sequence: bool,
) -> DataFile:
    inputs = _find_all(table, actions, "--actions")
    labels = _find_all(table, episode_column, "--episode-column")
    if sequence and not labels:
        labels = table.matching("episode")[:1]
    chosen = _find_all(table, columns, "--columns") or [
        column
        for column in table.numeric_columns()
        if column not in inputs + labels and not _is_counter(table, column)
    ]
    if not chosen:
        raise InputError(f"{table.path} has no column of measurements. Name them with --columns.")
    notes = list(table.notes)
    if others := [name for column, name in enumerate(table.names) if column not in chosen]:
        notes.append(f"Copied unchanged: {', '.join(others)}.")

    def matrix(positions: list[int]) -> Array:
        found = [table.numbers(column, finite=True) for column in positions]
        return np.array(found).reshape(len(positions), len(table.lines)).T

    return DataFile(
        values=matrix(chosen),
        actions=matrix(inputs),
        names=[table.names[column] for column in chosen],
        episodes=_sequences(table, labels) if sequence else [],
        notes=notes,
        suffix=".tsv" if table.separator == "\t" else ".csv",
        write=lambda path, values: table.write(path, dict(zip(chosen, values.T, strict=True))),
    )


def _sequences(table: Table, labels: list[int]) -> list[Array]:
    """The rows that share each label, ordered by the table's clock if it has one."""
    columns = [table.labels(column) for column in labels]
    for column, cells in zip(labels, columns, strict=True):
        if "" in cells and any(cells):
            place = table.place(cells.index(""), column)
            raise InputError(f"{place} names no sequence. Label every row.")
    groups: dict[tuple[str, ...], list[int]] = {}
    for row in range(len(table.lines)):
        groups.setdefault(tuple(cells[row] for cells in columns), []).append(row)
    episodes = [np.array(rows) for rows in groups.values()]
    counted = _named(table, _STEPS)
    timed = [column for column in _named(table, _TIMES) if column in table.numeric_columns()]
    if not counted + timed:
        return episodes
    clock = (counted + timed)[0]
    times = table.steps(clock) if counted else table.numbers(clock, finite=True)
    episodes = [rows[np.argsort(times[rows], kind="stable")] for rows in episodes]
    for rows in episodes:
        if (repeated := np.diff(times[rows]) == 0).any():
            raise InputError(
                f"{table.place(rows[1:][repeated][0], clock)} occurs twice in one sequence. "
                "Remove the repeat, or tell the sequences apart with --episode-column."
            )
    return episodes


def _from_arrays(path: Path, key: str | None, actions: str | None, *, sequence: bool) -> DataFile:
    from worldlemma.runs.formats.arrays import list_arrays, verify_archive

    stored = list_arrays(path)
    inputs = [] if actions is None else actions.split(",")
    candidates = [name for name in stored if name not in inputs] if key is None else [key]
    listed = ", ".join(filter(None, stored)) or "none"
    if missing := [name for name in (*candidates, *inputs) if name not in stored]:
        raise InputError(f"{path} has no array {missing[0]!r}. Its named arrays: {listed}.")
    if len(candidates) != 1:
        raise InputError(
            f"{path} must hold one array of numbers, or --columns must name one. It has: {listed}."
        )
    key = candidates[0]
    if key:  # the other members will be copied
        verify_archive(path)
    array = stored[key].read()
    if not 1 <= array.ndim <= 3 or not array.size or array.dtype.kind not in "fiu":
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}. Give real numbers shaped (rows,), "
            "(rows, channels) or (episodes, steps, channels)."
        )
    leading = array.shape[: max(array.ndim - 1, 1)]
    count = int(np.prod(leading))
    blocks = [np.zeros((count, 0))]
    for name in inputs:
        if stored[name].shape[: len(leading)] != leading:
            raise InputError(f"{path}: {name!r} has shape {stored[name].shape}, not {leading}.")
        blocks.append(stored[name].read().reshape(count, -1))
    values = array.reshape(count, -1).astype(np.float64)
    if not np.isfinite(values).all():
        place = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise InputError(f"{path} holds {array[place]} at index {place}. Remove or fill it.")

    def write(out: Path, clean: Array) -> None:
        dtype = array.dtype if array.dtype.kind == "f" else np.dtype(np.float64)
        _write_array(path, key, out, clean.reshape(array.shape).astype(dtype))

    rows = np.arange(count).reshape(-1, leading[-1])
    return DataFile(
        values=values,
        actions=np.concatenate(blocks, 1),
        names=[f"channel {index}" for index in range(values.shape[1])],
        episodes=list(rows) if sequence or array.ndim == 3 else [],
        notes=[],
        suffix=".npz" if key else ".npy",
        write=write,
    )


def _write_array(source: Path, key: str, out: Path, array: Array) -> None:
    """An .npy file, or the archive `source` with one member replaced and the rest copied."""
    with atomic_path(out) as partial, partial.open("wb") as file:
        if not key:
            np.save(file, array)
            return
        with (
            zipfile.ZipFile(source) as old,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in old.namelist():
                with old.open(name) as original, new.open(name, "w", force_zip64=True) as member:
                    if name.removesuffix(".npy") == key:
                        np.save(member, array)
                    else:
                        shutil.copyfileobj(original, member)
