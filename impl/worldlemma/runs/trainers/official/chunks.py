"""The official trainer's replay files, whose names say how they join."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from worldlemma.runs.replay import Segment, chunk

CHUNK_NAME = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<next>\w+)-(?P<length>\d+)\.npz")

_SECONDS_A_ROW = 0.01  # serves only to order the rows of chunks that have no successor


def chain_chunks(paths: Sequence[Path]) -> list[list[Segment]]:
    """Replay files, sorted by time, as one chain for each environment.

    A name gives the time at which the chunk was begun, its id, its successor's and its length,
    past which rows are junk. One id may have been saved several times as it grew.
    """
    longest: dict[str, tuple[int, str, Path]] = {}
    chains = []
    for path in paths:
        if match := CHUNK_NAME.fullmatch(path.name):
            version = (int(match["length"]), match["next"], path)
            longest[match["id"]] = max(longest.get(match["id"], version), version)
        else:
            chains.append([chunk(path)])
    begun = {name: seconds(path.name) or 0 for name, (_, _, path) in longest.items()}
    successors = {successor for _, successor, _ in longest.values()}
    for current in sorted(longest, key=lambda name: name in successors):
        chain, pace, start = [], _SECONDS_A_ROW, begun[current]
        while current in longest:
            start = max(start, begun[current])  # a clock that was put back must not reorder a chain
            length, current, path = longest.pop(current)
            if length and begun.get(current, start) > start:
                pace = (begun[current] - start) / length
            chain.append(chunk(path, length, (start, pace)))
            start += pace * length
        chains += [chain] if chain else []
    return chains


def seconds(name: str) -> float | None:
    """The time that begins the name of a chunk or a save, as seconds from an arbitrary start."""
    with suppress(ValueError):
        return (datetime.fromisoformat(name[:15]) - datetime(2000, 1, 1)).total_seconds()
    return None
