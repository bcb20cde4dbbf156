"""Choosing which rows of a replay to read."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from worldlemma.runs.replay import Columns, Rows, Segment

Indices = NDArray[np.int64]

MOST_FILES = 512
"""Those opened for their rewards and flags alone."""

# Compressed files can only be read whole. So a sample comes from evenly spread files that hold
# this many times the rows wanted, and at least the second number, rather than from every file.
_POOL_FACTOR = 8
_POOL_ROWS = 2**16


class Line:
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


def spread_starts(line: Line, count: int, steps: int, random: np.random.Generator) -> Indices:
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
        opened = usable[spread(len(usable), math.ceil(share * len(usable)), random)]
        if sizes[opened].sum() >= count:
            break
    before = np.cumsum([0, *sizes[opened]])
    chosen = spread(int(before[-1]), count, random)
    home = np.searchsorted(before, chosen, side="right") - 1
    starts: Indices = (begin + first * steps)[opened[home]] + (chosen - before[home]) * steps
    return starts


def event_starts(
    line: Line, kinds: list[Indices], count: int, length: int, random: np.random.Generator
) -> tuple[Indices, int]:
    """The kinds share `count` equally, and one that runs short leaves its share to the other."""
    kinds = [rows for rows in kinds if len(rows)]
    spans = [rows - line.chain_edges[line.chain_of(rows)] + 1 for rows in kinds]
    steps = min([length, *(int(np.sort(span)[len(span) // 2]) for span in spans)])
    kinds = sorted((rows[span >= steps] for rows, span in zip(kinds, spans, strict=True)), key=len)
    ends: list[int] = []
    for place, rows in enumerate(kinds):
        share = -((len(ends) - count) // (len(kinds) - place))
        ends += rows[spread(len(rows), share, random)].tolist() if share else []
    return np.array(ends, np.int64) - (steps - 1), steps


def stretches(line: Line, steps: int, places: int) -> Indices:
    """At most `steps` rows, in evenly spread stretches that together open few files."""
    total, size = int(line.edges[-1]), min(max(steps // places, 1), int(line.edges[-1]))
    if total <= steps and len(line.segments) <= MOST_FILES:
        return np.arange(total)
    # Each goes back from its end, so that the newest rows are among them.
    ends = np.linspace(0, total, min(places, steps) + 1)[1:].astype(np.int64)
    opened = line.segment_of(ends - 1) + 1 - MOST_FILES // places
    starts = np.maximum(ends - size, line.edges[np.maximum(opened, 0)])
    return np.unique(np.concatenate(list(map(np.arange, starts, ends))))


def whole_episodes(
    line: Line, rows: Indices, found: Rows, columns: Columns, episodic: bool
) -> list[Indices]:
    """The whole episodes among `rows`, as places in it. Marks their starts if the files do not."""
    opens, closes = np.isin(rows, line.chain_edges), np.isin(rows + 1, line.chain_edges)
    follows = np.append(False, np.diff(rows) == 1) & ~opens
    if columns.is_first is None:
        found["is_first"] |= opens | (follows & np.roll(episode_ends(found), 1))
    first = opens if episodic else found["is_first"]
    last = closes if episodic else np.roll(first & follows, -1) | (closes & episode_ends(found))
    pieces = np.split(np.arange(len(rows)), np.flatnonzero(first | ~follows)[1:])
    return [piece for piece in pieces if first[piece[0]] and last[piece[-1]]]


def spread(total: int, count: int, random: np.random.Generator) -> Indices:
    """One number from each of `count` equal parts of range(total); all if there are no more."""
    if count >= total:
        return np.arange(total)
    bounds = np.arange(count + 1) * total // count
    return random.integers(bounds[:-1], bounds[1:])


def episode_ends(found: Rows) -> NDArray[np.bool_]:
    """The rows that end an episode, as far as the flags in `found` tell."""
    return found.get("is_last", found.get("is_terminal", np.zeros_like(found["is_first"])))
