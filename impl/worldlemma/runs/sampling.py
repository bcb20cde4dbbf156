"""Sampling clips from experience that is spread over files, without loading it."""

from __future__ import annotations

import logging
import math
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma.protocols import Clips
from worldlemma.runs.choosing import (
    MOST_FILES,
    Indices,
    Line,
    episode_ends,
    event_starts,
    spread,
    spread_starts,
    stretches,
    whole_episodes,
)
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

T = TypeVar("T")
Damage = dict[Segment, InputError]

# Events are looked for in the rewards and flags of at most this many rows.
_SEARCHED_ROWS = 2**20
_OUTLINE_PLACES = 8
_FILES_NAMED = 5


class SegmentReplay:
    """A `protocols.Replay` over chains of segments, which also finds events and notes damage.

    Nothing is read before the first sample. A file that cannot be read breaks its chain.

    Args:
        chains: The segments. Those of one chain continue one another.
        columns: Chooses the columns, given a segment's arrays.
        episodic: Whether each chain is one whole episode.
    """

    def __init__(
        self,
        chains: Sequence[Sequence[Segment]],
        columns: Callable[[Arrays], Columns],
        *,
        episodic: bool = False,
    ) -> None:
        self._chains, self._columns, self._episodic = chains, columns, episodic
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

        def read(line: Line, damaged: Damage) -> Clips | None:
            steps = min(length, int(np.diff(line.chain_edges).max()))
            starts = spread_starts(line, count, steps, np.random.default_rng(seed))
            return self._clips(line, starts, steps, damaged)

        _require_some(count, length)
        clips = self._around_damage(read)
        assert clips is not None
        return clips

    def sample_events(self, count: int, length: int, seed: int) -> Clips | None:
        """Up to `count` clips that each end on a terminal frame or a rare reward, oldest first.

        They are shorter than `length` if most events of a kind have fewer rows before them.
        """

        def read(line: Line, damaged: Damage) -> Clips | None:
            random = np.random.default_rng(seed)
            events = self._events(line, damaged, random)
            starts, steps = event_starts(line, events, count, length, random)
            return self._clips(line, starts, steps, damaged) if len(starts) else None

        _require_some(count, length)
        return self._around_damage(read)

    def outline(self, steps: int) -> Clips:
        """One clip without observations: whole episodes from several places, or else one piece."""

        def read(line: Line, damaged: Damage) -> Clips | None:
            for places in (_OUTLINE_PLACES, 1):  # long episodes fit only in the one long stretch
                rows = stretches(line, steps, places)
                if (got := self._read(line, rows, damaged, observed=False)) is None:
                    return None
                found, columns = got
                episodes = whole_episodes(line, rows, found, columns, self._episodic)
                if 4 * sum(map(len, episodes)) >= len(rows):
                    break
            if episodes:
                begun = line.oldest_first(rows[[episode[0] for episode in episodes]])
                by_start = {rows[episode[0]]: episode for episode in episodes}
                chosen = np.concatenate([by_start[row] for row in begun])
            else:
                chosen = np.flatnonzero(line.chain_of(rows) == line.chain_of(rows[-1:]))
            return _as_clips({name: a[None, chosen] for name, a in found.items()}, columns)

        _require_some(1, steps)
        clips = self._around_damage(read)
        assert clips is not None
        return clips

    def _around_damage(self, read: Callable[[Line, Damage], T]) -> T:
        """What `read` gives once it meets no more damage, which it adds to its second argument."""
        damaged = dict(self._torn)
        while chains := self._intact_chains(damaged):
            known, found = len(damaged), read(Line(chains), damaged)
            if len(damaged) == known:
                self._note(damaged)
                return found
        empty = InputError("The replay holds no experience yet. Pass frames with --frames.")
        raise next(iter(damaged.values()), empty)

    def _clips(self, line: Line, starts: Indices, steps: int, damaged: Damage) -> Clips | None:
        rows = line.oldest_first(starts)[:, None] + np.arange(steps)
        got = self._read(line, rows, damaged, observed=True)
        return got and _as_clips(*got)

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

    def _events(self, line: Line, damaged: Damage, random: np.random.Generator) -> list[Indices]:
        """The terminal rows and those with a rare reward, in a bounded part of the replay."""
        searched = spread(len(line.segments), MOST_FILES, random)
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

    def _read(
        self, line: Line, rows: Indices, damaged: Damage, *, observed: bool
    ) -> tuple[Rows, Columns] | None:
        """What is stored at `rows`, in their shape, or None after adding to `damaged`."""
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
                part = read_rows(segment, arrays, columns, wanted, observed)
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
        return {k: a.reshape(*rows.shape, *a.shape[1:]) for k, a in found.items()}, columns


def _require_some(count: int, length: int) -> None:
    if count < 1 or length < 1:
        raise InputError(f"Cannot sample {count} clips of {length} steps. Ask for 1 or more.")


def _as_clips(found: Rows, columns: Columns) -> Clips:
    if columns.is_first is None:
        found["is_first"][:, 1:] |= episode_ends(found)[:, :-1]
    found["is_first"][:, 0] = True
    if columns.action_follows:
        found["actions"] = np.roll(found["actions"], 1, axis=1)
        found["actions"][found["is_first"]] = 0
    return Clips(**found)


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
