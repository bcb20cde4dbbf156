"""Sampling clips from experience that is spread over files, without loading it."""

from __future__ import annotations

import logging
import math
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma.protocols import Clips
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import require_within
from worldlemma.runs.replay import (
    Arrays,
    Columns,
    Rows,
    Segment,
    count_rows,
    read_outcomes,
    read_rows,
)

Indices = NDArray[np.int64]
Damage = dict[Segment, InputError]

# Compressed files can only be read whole. So a sample comes from evenly spread files that hold
# this many times the rows wanted, and at least the second number, rather than from every file.
_POOL_FACTOR = 8
_POOL_ROWS = 2**16
# Events are looked for in the rewards and flags of at most this many files and rows.
_SEARCHED_FILES = 512
_SEARCHED_ROWS = 2**20
_FILES_NAMED = 5


class _Line:
    """The intact segments laid end to end, chain after chain, so that one number names a row."""

    def __init__(self, chains: list[list[tuple[Segment, int]]]) -> None:
        self.segments = [segment for chain in chains for segment, _ in chain]
        self.lengths = np.array([rows for chain in chains for _, rows in chain])
        self.edges = np.cumsum([0, *self.lengths])
        self.chain_edges = self.edges[np.cumsum([0, *map(len, chains)])]

    def segment_of(self, rows: Indices) -> Indices:
        return np.searchsorted(self.edges, rows, side="right") - 1

    def chain_of(self, rows: Indices) -> Indices:
        return np.searchsorted(self.chain_edges, rows, side="right") - 1

    def oldest_first(self, rows: Indices) -> Indices:
        """The rows in the order in which they were collected."""
        times = []
        for row, index in zip(rows.tolist(), self.segment_of(rows).tolist(), strict=True):
            first, pace = self.segments[index].clock
            times.append(first + pace * (row - self.edges[index]))
        return rows[np.lexsort((rows, times))]


class SegmentReplay:
    """A `protocols.Replay` over chains of segments, which also finds events and notes damage.

    Nothing is read before the first sample. A file that cannot be read breaks its chain.

    Args:
        chains: The segments. Those of one chain continue one another.
        columns: Chooses the columns, given a segment's arrays.
    """

    def __init__(
        self, chains: Sequence[Sequence[Segment]], columns: Callable[[Arrays], Columns]
    ) -> None:
        self._chains, self._columns = chains, columns
        self._lengths: dict[Segment, int] = {}
        self._torn: Damage = {}
        self._skipped: dict[Path, InputError] = {}

    @property
    def notes(self) -> Sequence[str]:
        """What the samples so far had to leave out."""
        if not self._skipped:
            return ()
        reason = next(iter(self._skipped.values()))
        return (f"{_left_out(self._skipped)} {reason}",)

    def leave_out_torn(self) -> list[str]:
        """Find the .npz files that are empty or cut short, from their last bytes, and note them."""
        for segment in (segment for chain in self._chains for segment in chain):
            if not zipfile.is_zipfile(segment.path):
                message = f"Cannot read {segment.path}: it is cut short. Restore it from a copy."
                self._torn[segment] = InputError(message)
        return [_left_out(segment.path for segment in self._torn)] if self._torn else []

    def sample(self, count: int, length: int, seed: int) -> Clips:
        """Up to `count` clips that do not overlap, spread over the replay, oldest first."""

        def plan(line: _Line, _: Damage) -> tuple[Indices, int]:
            steps = min(length, int(np.diff(line.chain_edges).max()))
            return _spread_starts(line, count, steps, np.random.default_rng(seed)), steps

        clips = self._clips(plan, count, length)
        assert clips is not None
        return clips

    def sample_events(self, count: int, length: int, seed: int) -> Clips | None:
        """Up to `count` clips that each end on a terminal frame or a rare reward, oldest first.

        They are shorter than `length` if most events of a kind have fewer rows before them.
        """

        def plan(line: _Line, damaged: Damage) -> tuple[Indices, int]:
            random = np.random.default_rng(seed)
            return _event_starts(line, self._events(line, damaged, random), count, length, random)

        return self._clips(plan, count, length)

    def _clips(
        self, plan: Callable[[_Line, Damage], tuple[Indices, int]], count: int, length: int
    ) -> Clips | None:
        """Read the clips whose starts and length `plan` gives, planning anew around any damage."""
        if count < 1 or length < 1:
            raise InputError(f"Cannot sample {count} clips of {length} steps. Ask for 1 or more.")
        damaged = dict(self._torn)
        while chains := self._intact_chains(damaged):
            line, known = _Line(chains), len(damaged)
            starts, steps = plan(line, damaged)
            rows = line.oldest_first(starts)[:, None] + np.arange(steps)
            clips = self._read(line, rows, damaged) if len(starts) else None
            if len(damaged) == known:
                self._note(damaged)
                return clips
        empty = InputError("The replay holds no experience yet. Pass frames with --frames.")
        raise next(iter(damaged.values()), empty)

    def _note(self, damaged: Damage) -> None:
        for segment, error in damaged.items():
            if segment not in self._torn and segment.path not in self._skipped:
                self._skipped[segment.path] = error
                logging.getLogger("worldlemma").warning("Left out of the replay. %s", error)

    def _intact_chains(self, damaged: Damage) -> list[list[tuple[Segment, int]]]:
        chains: list[list[tuple[Segment, int]]] = []
        for chain in self._chains:
            chains.append([])
            for segment in chain:
                if segment not in damaged and segment not in self._lengths:
                    try:
                        self._lengths[segment] = count_rows(segment, self._columns)
                    except InputError as error:
                        damaged[segment] = error
                if segment not in damaged and self._lengths[segment]:
                    chains[-1].append((segment, self._lengths[segment]))
                else:
                    chains.append([])
        return [chain for chain in chains if chain]

    def _events(self, line: _Line, damaged: Damage, random: np.random.Generator) -> list[Indices]:
        """The terminal rows and those with a rare reward, in a bounded part of the replay."""
        searched = _spread(len(line.segments), _SEARCHED_FILES, random)
        share = min(_SEARCHED_ROWS / line.lengths[searched].sum(), 1)
        parts = []
        for index in searched:
            segment, length = line.segments[index], line.lengths[index]
            size = math.ceil(share * length)
            rows = random.integers(length - size + 1) + np.arange(size)
            try:
                arrays = segment.arrays()
                found = read_outcomes(segment, arrays, self._columns(arrays), rows + segment.start)
            except InputError as error:
                damaged[segment] = error
                continue
            ends = found.get("is_terminal", np.zeros(size, bool))
            parts.append((rows + line.edges[index], found["rewards"], found["is_first"], ends))
        if not parts:
            return []
        rows, rewards, first, terminal = map(np.concatenate, zip(*parts, strict=True))
        earned = ~first & ~np.isnan(rewards)  # an episode's first frame comes with no reward
        values, counts = np.unique(rewards[earned], return_counts=True)
        if 2 * counts.max(initial=0) <= earned.sum():
            return [rows[terminal]]
        return [rows[terminal], rows[earned & ~terminal & (rewards != values[counts.argmax()])]]

    def _read(self, line: _Line, rows: Indices, damaged: Damage) -> Clips | None:
        """The clips made of `rows` (N, T), or None after adding to `damaged`."""
        homes, known = line.segment_of(rows.ravel()), len(damaged)
        within = rows.ravel() - line.edges[homes]
        order = np.argsort(homes, kind="stable")
        sources = defaultdict(list)  # segments of one file are read in one pass
        for places in np.split(order, np.flatnonzero(np.diff(homes[order])) + 1):
            segment = line.segments[homes[places[0]]]
            within[places] += segment.start
            sources[segment.arrays].append((segment, places))
        found: Rows = {}
        for pieces in sources.values():
            segment, places = pieces[0][0], np.concatenate([places for _, places in pieces])
            wanted, repeats = np.unique(within[places], return_inverse=True)
            try:
                arrays = segment.arrays()
                columns = self._columns(arrays)
                part = read_rows(segment, arrays, columns, wanted)
                found = found or _allocate(segment.path, part, rows.size)
                if _layout(part) != _layout(found):
                    raise InputError(f"{segment.path} differs in shape from the replay before it.")
            except InputError as error:
                damaged |= {segment: error for segment, _ in pieces}
                continue
            in_order = np.array_equal(repeats, np.arange(len(places)))
            for name, values in part.items():
                found[name][places] = values if in_order else values[repeats]
        if len(damaged) > known:
            return None
        return _as_clips(
            {k: a.reshape(*rows.shape, *a.shape[1:]) for k, a in found.items()}, columns
        )


def _as_clips(found: Rows, columns: Columns) -> Clips:
    ends = found.get("is_last", found.get("is_terminal"))
    if columns.is_first is None and ends is not None:
        found["is_first"][:, 1:] = ends[:, :-1]
    found["is_first"][:, 0] = True
    if columns.action_follows:
        found["actions"] = np.roll(found["actions"], 1, axis=1)
        found["actions"][found["is_first"]] = 0
    return Clips(**found)


def _spread_starts(line: _Line, count: int, steps: int, random: np.random.Generator) -> Indices:
    """Each chain is cut into slots of `steps` rows. A slot belongs to the segment it starts in."""
    chain = line.chain_of(line.edges[:-1])
    begin, most = line.chain_edges[chain], np.diff(line.chain_edges)[chain] // steps
    first, last = (
        np.minimum(-((begin - edges) // steps), most) for edges in (line.edges[:-1], line.edges[1:])
    )
    sizes = last - first
    pool = max(_POOL_FACTOR * count, _POOL_ROWS // steps)
    usable = line.segment_of(line.oldest_first(line.edges[np.flatnonzero(sizes)]))
    for share in (pool / sizes.sum(), 1):  # all of them if the first choice happens to fall short
        opened = usable[_spread(len(usable), math.ceil(share * len(usable)), random)]
        if sizes[opened].sum() >= count:
            break
    before = np.cumsum([0, *sizes[opened]])
    chosen = _spread(int(before[-1]), count, random)
    home = np.searchsorted(before, chosen, side="right") - 1
    starts: Indices = (begin + first * steps)[opened[home]] + (chosen - before[home]) * steps
    return starts


def _event_starts(
    line: _Line, kinds: list[Indices], count: int, length: int, random: np.random.Generator
) -> tuple[Indices, int]:
    """The kinds share `count` equally, and one that runs short leaves its share to the other."""
    kinds = [rows for rows in kinds if len(rows)]
    spans = [rows - line.chain_edges[line.chain_of(rows)] + 1 for rows in kinds]
    steps = min([length, *(int(np.sort(span)[len(span) // 2]) for span in spans)])
    kinds = sorted((rows[span >= steps] for rows, span in zip(kinds, spans, strict=True)), key=len)
    ends: list[int] = []
    for place, rows in enumerate(kinds):
        share = -((len(ends) - count) // (len(kinds) - place))
        ends += rows[_spread(len(rows), share, random)].tolist() if share else []
    return np.array(ends, np.int64) - (steps - 1), steps


def _spread(total: int, count: int, random: np.random.Generator) -> Indices:
    """One number from each of `count` equal parts of range(total); all if there are no more."""
    if count >= total:
        return np.arange(total)
    bounds = np.arange(count + 1) * total // count
    return random.integers(bounds[:-1], bounds[1:])


def _left_out(paths: Iterable[Path]) -> str:
    names = [path.name for path in paths]
    listed = ", ".join(names[:_FILES_NAMED]) + (", ..." if len(names) > _FILES_NAMED else "")
    return f"Left out {len(names)} replay file(s) that cannot be read: {listed}."


def _layout(rows: Rows) -> dict[str, Any]:
    return {name: (values.shape[1:], values.dtype) for name, values in rows.items()}


def _allocate(path: Path, like: Rows, total: int) -> Rows:
    size = total * sum(values[:1].nbytes for values in like.values())
    require_within(path, "bytes in a sample", size, limits.ARRAY_BYTES)
    return {name: np.empty((total, *a.shape[1:]), a.dtype) for name, a in like.items()}
