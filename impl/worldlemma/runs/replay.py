"""Sampling clips from experience that is spread over files, without loading it."""

from __future__ import annotations

import logging
import math
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.protocols import Clips
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.arrays import StoredArray, list_arrays
from worldlemma.runs.formats.limits import reading, require_within

Arrays = Mapping[str, StoredArray]
Rows = dict[str, NDArray[Any]]

# Compressed files can only be read whole. So a sample comes from evenly spread files that hold
# this many times the rows wanted, and at least the second figure, rather than from every file.
_POOL_FACTOR = 8
_POOL_ROWS = 2**16
_FILES_NAMED = 5


@dataclass(frozen=True)
class Columns:
    """Which of a file's arrays the model reads. The arrays of each group are concatenated."""

    images: tuple[str, ...] = ()
    vectors: tuple[str, ...] = ()
    """The observation where there are no images, and otherwise extras beside them."""
    actions: tuple[str, ...] = ("action",)
    reward: str | None = "reward"
    is_first: str | None = "is_first"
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


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of some arrays."""

    path: Path
    arrays: Callable[[], Arrays] = field(compare=False)
    length: int | None = None
    """None: all the rows, counted when they are needed."""
    start: int = 0


def chunk(path: Path, length: int | None = None) -> Segment:
    """The first `length` rows of an .npz file."""
    return Segment(path, partial(list_arrays, path), length)


def first_arrays(chains: Iterable[Iterable[Segment]]) -> Arrays:
    """Those of the first readable segment, which show the observations' names, order and shapes."""
    for segment in (segment for chain in chains for segment in chain):
        with suppress(InputError):
            return segment.arrays()
    return {}


def note_torn(paths: Iterable[Path]) -> list[str]:
    """A note on any .npz files that are empty or cut short. Only their last bytes are read."""
    torn = [path.name for path in paths if not zipfile.is_zipfile(path)]
    named = ", ".join(torn[:_FILES_NAMED]) + (", ..." if len(torn) > _FILES_NAMED else "")
    return [f"Left out {len(torn)} replay file(s) that cannot be read: {named}."] if torn else []


class SegmentReplay:
    """A `protocols.Replay` over chains of segments. Nothing is read before the first sample.

    A file that cannot be read is left out with a logged warning, and breaks its chain.

    Args:
        chains: The segments. Those of one chain continue one another.
        columns: Chooses the columns, given a segment's arrays.
    """

    def __init__(
        self, chains: Sequence[Sequence[Segment]], columns: Callable[[Arrays], Columns]
    ) -> None:
        self._chains, self._columns = chains, columns

    def sample(self, count: int, length: int, seed: int) -> Clips:
        """Up to `count` clips that do not overlap, spread over the replay and in its order."""
        if count < 1 or length < 1:
            raise InputError(f"Cannot sample {count} clips of {length} steps. Ask for 1 or more.")
        damaged: dict[Segment, InputError] = {}
        while chains := self._intact_chains(damaged):
            steps = min(length, max(sum(rows for _, rows in chain) for chain in chains))
            plan = _plan(chains, count, steps, np.random.default_rng(seed))
            if (clips := self._read(plan, steps, damaged)) is not None:
                for error in damaged.values():
                    logging.getLogger("worldlemma").warning("Left out of the replay. %s", error)
                return clips
        empty = InputError("The replay holds no experience yet. Pass frames with --frames.")
        raise next(iter(damaged.values()), empty)

    def _intact_chains(self, damaged: dict[Segment, InputError]) -> list[list[tuple[Segment, int]]]:
        chains: list[list[tuple[Segment, int]]] = []
        for chain in self._chains:
            chains.append([])
            for segment in chain:
                try:
                    rows = 0 if segment in damaged else self._count_rows(segment)
                except InputError as error:
                    damaged[segment], rows = error, 0
                if rows:
                    chains[-1].append((segment, rows))
                else:
                    chains.append([])
        return [chain for chain in chains if chain]

    def _count_rows(self, segment: Segment) -> int:
        rows = segment.length
        if rows is None:
            arrays = segment.arrays()
            rows = min(array.shape[0] for array in _needed(segment, arrays, self._columns(arrays)))
        require_within(segment.path, "rows", rows, limits.ROWS)
        return rows

    def _read(
        self,
        plan: list[tuple[Segment, NDArray[np.int64]]],
        steps: int,
        damaged: dict[Segment, InputError],
    ) -> Clips | None:
        """The planned clips, or None after adding to `damaged`."""
        total, filled, known = sum(len(rows) for _, rows in plan), 0, len(damaged)
        found: Rows = {}
        for segment, rows in plan:
            try:
                arrays = segment.arrays()
                columns = self._columns(arrays)
                part = _read_rows(segment, arrays, columns, rows + segment.start)
                found = found or _allocate(segment.path, part, total)
                if _layout(part) != _layout(found):
                    raise InputError(f"{segment.path} differs in shape from the replay before it.")
            except InputError as error:
                damaged[segment] = error
                continue
            for name, values in part.items():
                found[name][filled : filled + len(rows)] = values
            filled += len(rows)
        if len(damaged) > known:
            return None
        shaped = {name: a.reshape(total // steps, steps, *a.shape[1:]) for name, a in found.items()}
        shaped["is_first"][:, 0] = True
        if columns.action_follows:
            shaped["actions"] = np.roll(shaped["actions"], 1, axis=1)
            shaped["actions"][shaped["is_first"]] = 0
        return Clips(**shaped)


def _plan(
    chains: list[list[tuple[Segment, int]]], count: int, steps: int, random: np.random.Generator
) -> list[tuple[Segment, NDArray[np.int64]]]:
    """The rows to read from each segment, in order.

    Each chain is cut into slots of `steps` rows, and a slot belongs to the segment it starts in.
    """
    segments = [segment for chain in chains for segment, _ in chain]
    lengths = [np.array([rows for _, rows in chain]) for chain in chains]
    edges = np.cumsum([0, *np.concatenate(lengths)])  # of the segments, with all chains end to end
    first_slot: list[int] = []
    slots: list[int] = []
    for chain in lengths:
        ends = np.cumsum(chain)
        numbers = np.minimum(-(-np.append(0, ends) // steps), ends[-1] // steps)
        first_slot += (edges[len(slots)] + numbers[:-1] * steps).tolist()
        slots += np.diff(numbers).tolist()
    sizes = np.array(slots)
    pool = max(_POOL_FACTOR * count, _POOL_ROWS // steps)
    usable = np.flatnonzero(sizes)
    for share in (pool / sizes.sum(), 1):  # all of them if the first choice happens to fall short
        opened = usable[_spread(len(usable), math.ceil(share * len(usable)), random)]
        if sizes[opened].sum() >= count:
            break
    before = np.cumsum([0, *sizes[opened]])
    chosen = _spread(int(before[-1]), count, random)
    home = np.searchsorted(before, chosen, side="right") - 1
    starts = np.array(first_slot)[opened[home]] + (chosen - before[home]) * steps
    rows = (starts[:, None] + np.arange(steps)).ravel()
    pieces = np.split(rows, np.searchsorted(rows, edges[1:-1]))
    return [(segments[i], piece - edges[i]) for i, piece in enumerate(pieces) if len(piece)]


def _spread(total: int, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """One number from each of `count` equal parts of range(total); all if there are no more."""
    if count >= total:
        return np.arange(total)
    bounds = np.arange(count + 1) * total // count
    return random.integers(bounds[:-1], bounds[1:])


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


def _read_rows(segment: Segment, arrays: Arrays, columns: Columns, rows: NDArray[np.int64]) -> Rows:
    def joined(keys: tuple[str, ...]) -> NDArray[np.float32]:
        parts = [_flat(arrays[key].rows(rows), columns.widths.get(key, 0)) for key in keys]
        return np.concatenate([np.zeros((len(rows), 0), np.float32), *parts], 1)

    def scalars(key: str | None, absent: float) -> NDArray[Any]:
        return (
            np.full(len(rows), absent) if key is None else arrays[key].rows(rows).reshape(len(rows))
        )

    with reading(segment.path):
        if any(array.shape[0] <= rows[-1] for array in _needed(segment, arrays, columns)):
            raise ValueError("it has fewer rows than it should")
        found: Rows = {
            "actions": joined(columns.actions),
            "rewards": scalars(columns.reward, np.nan).astype(np.float32),
            "is_first": scalars(columns.is_first, 0).astype(bool),
        }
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


def _layout(rows: Rows) -> dict[str, Any]:
    return {name: (values.shape[1:], values.dtype) for name, values in rows.items()}


def _allocate(path: Path, like: Rows, total: int) -> Rows:
    size = total * sum(values[:1].nbytes for values in like.values())
    require_within(path, "bytes in a sample", size, limits.ARRAY_BYTES)
    return {name: np.empty((total, *a.shape[1:]), a.dtype) for name, a in like.items()}
