"""Stored experience: the files that it lies in, and the columns of theirs that a model reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.arrays import StoredArray, list_arrays
from worldlemma.runs.formats.limits import reading, require_within

Arrays = Mapping[str, StoredArray]
Rows = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Columns:
    """Which of a file's arrays the model reads. The arrays of each group are concatenated."""

    images: tuple[str, ...] = ()
    vectors: tuple[str, ...] = ()
    """The observation where there are no images, and otherwise extras beside them."""
    actions: tuple[str, ...] = ("action",)
    reward: str | None = "reward"
    is_first: str | None = "is_first"
    is_terminal: str = "is_terminal"
    is_last: tuple[str, ...] = ("is_last",)
    """A frame is last if any of these says so. A file may lack them, and `is_terminal`."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The width that the model gives a key. Integers are made one-hot to fill it."""
    action_follows: bool = True
    """Whether a row's action was taken after its frame, rather than led to it."""
    channels_first: bool = False

    def sized(self, arrays: Arrays) -> Columns:
        """With a width for each observation in `arrays`: its channels, or its entries."""
        sizes = {}
        for key in arrays.keys() & {*self.images, *self.vectors}:
            shape = arrays[key].shape[1:]
            if key in self.images:
                shape = shape[:-2] if self.channels_first else shape[2:]
            sizes[key] = math.prod(shape)
        return replace(self, widths=sizes | dict(self.widths))


@dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive rows of some arrays."""

    path: Path
    arrays: Callable[[], Arrays]
    length: int | None = None
    """None: all the rows, counted when they are needed."""
    start: int = 0
    clock: tuple[float, float] = (0, 0)
    """When the first row was collected, and the time from one row to the next, in any unit.
    Without it, segments are taken to be listed oldest first."""


def chunk(path: Path, length: int | None = None, clock: tuple[float, float] = (0, 0)) -> Segment:
    """The first `length` rows of an .npz file."""
    return Segment(path, partial(list_arrays, path), length, 0, clock)


def first_arrays(chains: Iterable[Iterable[Segment]]) -> Arrays:
    """Those of the first readable segment, which show the observations' names, order and shapes."""
    for segment in (segment for chain in chains for segment in chain):
        with suppress(InputError):
            return segment.arrays()
    return {}


def count_rows(segment: Segment, columns: Callable[[Arrays], Columns]) -> int:
    """The segment's length, for which its file is opened only if its name does not tell."""
    rows = segment.length
    if rows is None:
        arrays = segment.arrays()
        rows = min(array.shape[0] for array in _needed(segment, arrays, columns(arrays)))
    require_within(segment.path, "rows", rows, limits.ROWS)
    return rows


def _needed(segment: Segment, arrays: Arrays, columns: Columns) -> list[StoredArray]:
    observed = columns.images + columns.vectors
    scalars = (key for key in (columns.reward, columns.is_first) if key is not None)
    keys = (*observed, *columns.actions, *scalars)
    missing = [repr(key) for key in keys if key not in arrays or not arrays[key].shape]
    if missing or not observed:
        raise InputError(
            f"{segment.path} has no {', '.join(missing) or 'frames'}. Its keys are: "
            f"{', '.join(arrays) or 'none'}. Pass frames with --frames."
        )
    return [arrays[key] for key in keys]


def read_outcomes(
    segment: Segment, arrays: Arrays, columns: Columns, rows: NDArray[np.int64]
) -> Rows:
    """The rewards and flags at `rows`, which ascend, under the names that `Clips` gives them."""

    def scalars(key: str | None, absent: float = 0) -> NDArray[Any]:
        if key is None:
            return np.full(len(rows), absent)
        return arrays[key].rows(rows).reshape(len(rows))

    with reading(segment.path), np.errstate(over="ignore"):
        if any(array.shape[0] <= rows[-1] for array in _needed(segment, arrays, columns)):
            raise ValueError("it has fewer rows than it should")
        found: Rows = {
            "rewards": scalars(columns.reward, np.nan).astype(np.float32),
            "is_first": scalars(columns.is_first).astype(bool),
        }
        for name, keys in (("is_terminal", (columns.is_terminal,)), ("is_last", columns.is_last)):
            if arrays.keys() >= set(keys):
                found[name] = np.any([scalars(key) for key in keys], axis=0)
    return found


def read_rows(
    segment: Segment, arrays: Arrays, columns: Columns, rows: NDArray[np.int64], observed: bool
) -> Rows:
    """The same, with the actions, and the observations if they are `observed`."""

    def joined(keys: tuple[str, ...]) -> NDArray[np.float32]:
        parts = [_flat(arrays[key].rows(rows), columns.widths.get(key, 0)) for key in keys]
        return np.concatenate([np.zeros((len(rows), 0), np.float32), *parts], 1)

    found = read_outcomes(segment, arrays, columns, rows)
    with reading(segment.path):
        found["actions"] = joined(columns.actions)
        if not observed:
            return found | {"observations": joined(())}
        if columns.vectors:
            found["extras" if columns.images else "observations"] = joined(columns.vectors)
        if columns.images:
            images = [_images(arrays[key].rows(rows), columns) for key in columns.images]
            found["observations"] = np.concatenate(images, -1) if len(images) > 1 else images[0]
    return found


def _flat(values: NDArray[Any], width: int) -> NDArray[np.float32]:
    """(N, ·): integers are made one-hot if that is what fills `width`."""
    values = values.reshape(len(values), -1)
    classes, remainder = divmod(width, values.shape[1])
    if values.dtype.kind != "f" and classes > 1 and not remainder:
        if values.max() >= classes:
            raise ValueError(f"it holds the index {values.max()}, of a model's {classes} choices")
        values = (values[..., None] == np.arange(classes)).reshape(len(values), -1)
    return values.astype(np.float32)


def _images(values: NDArray[Any], columns: Columns) -> NDArray[Any]:
    """(N, H, W, C), from grey frames or those with channels first or last."""
    if columns.channels_first or values.ndim == 3:
        return np.moveaxis(values.reshape(len(values), -1, *values.shape[-2:]), 1, -1)
    if values.ndim != 4:
        raise ValueError(f"its frames have the shape {values.shape[1:]}")
    return values
