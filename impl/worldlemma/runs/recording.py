"""Experience that is recorded as it happens, and kept in memory."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from worldlemma.runs.replay import Arrays, Columns, Segment
from worldlemma.runs.sampling import SegmentReplay

_PIECE = 240  # rows, and a whole number of the audit's clips

Row = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class _Held:
    """What a replay reads of a stored array."""

    values: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def rows(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        return self.values[indices]


@dataclass(frozen=True)
class _Piece:
    """Consecutive rows of one stream, from its row `start`, and when they were added."""

    stream: Hashable
    start: int
    clock: tuple[float, float]
    arrays: dict[str, _Held]

    def __len__(self) -> int:
        return self.arrays["reward"].shape[0]


class Recording:
    """The rows of several streams of episodes, such as environments that run side by side.

    Beyond about `capacity` rows, half of what it keeps is the newest, and half is a uniform
    sample of the rest. An agent that no longer fails is then still asked about failing.
    """

    def __init__(self, capacity: int, seed: int = 0) -> None:
        self._half, self._random = max(1, capacity // (2 * _PIECE)), random.Random(seed)
        self._open: dict[Hashable, list[tuple[int, Row]]] = {}
        self._closed: dict[Hashable, int] = {}
        self._recent: list[_Piece] = []
        self._older: list[_Piece] = []
        self._retired = self.rows = 0

    def add(
        self,
        stream: Hashable,
        observation: NDArray[Any],
        action: NDArray[Any],
        reward: float = 0.0,
        *,
        first: bool = False,
        terminal: bool = False,
        last: bool = False,
        extras: NDArray[Any] | None = None,
    ) -> None:
        """Copy in the arrival at one observation, (H, W, C) or (D,), as `Clips` lays it out."""
        given = {"observation": observation, "action": action, "reward": np.float32(reward)}
        flags = {"is_first": first, "is_terminal": terminal, "is_last": last or terminal}
        beside = {} if extras is None else {"extras": extras}
        rows = self._open.setdefault(stream, [])
        rows.append((self.rows, {k: np.array(x) for k, x in {**given, **flags, **beside}.items()}))
        self.rows += 1
        if len(rows) == _PIECE:
            self._keep(self._piece(stream))
            self._closed[stream] = self._closed.get(stream, 0) + len(self._open.pop(stream))

    def replay(self) -> SegmentReplay:
        """What it holds now."""
        pieces = [*self._older, *self._recent, *map(self._piece, self._open)]
        chains: list[list[Segment]] = []
        ends: dict[tuple[Hashable, int], list[Segment]] = {}
        for piece in sorted(pieces, key=lambda piece: piece.clock):
            if not (chain := ends.pop((piece.stream, piece.start), [])):
                chains.append(chain)
            arrays = cast(Callable[[], Arrays], piece.arrays.copy)
            chain.append(Segment(Path("the recorded steps"), arrays, len(piece), 0, piece.clock))
            ends[piece.stream, piece.start + len(piece)] = chain
        return SegmentReplay(chains, _columns)

    def _piece(self, stream: Hashable) -> _Piece:
        times, rows = zip(*self._open[stream], strict=True)
        clock = times[0], (times[-1] - times[0]) / len(times)
        arrays = {name: _Held(np.stack([row[name] for row in rows])) for name in rows[0]}
        return _Piece(stream, self._closed.get(stream, 0), clock, arrays)

    def _keep(self, piece: _Piece) -> None:
        self._recent.append(piece)
        if len(self._recent) > self._half:  # reservoir sampling
            self._retired += 1
            self._older.append(self._recent.pop(0))
            if len(self._older) > self._half:
                del self._older[min(self._random.randrange(self._retired), self._half)]


def _columns(arrays: Arrays) -> Columns:
    if len(arrays["observation"].shape) == 2:
        return Columns(vectors=("observation",), action_follows=False)
    extras = ("extras",) if "extras" in arrays else ()
    return Columns(images=("observation",), vectors=extras, action_follows=False)
