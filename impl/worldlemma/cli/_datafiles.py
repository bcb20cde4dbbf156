"""The files that `worldlemma denoise` reads, and writes back in the same form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from worldlemma._core.errors import InputError

Array = NDArray[Any]

ARRAY_SUFFIXES = (".npy", ".npz")


@dataclass(frozen=True)
class Selection:
    """The command's options that say what in a file is what. Names are separated by commas."""

    columns: str | None
    actions: str | None
    episode_column: str | None
    time_column: str | None
    sequence: bool


@dataclass(frozen=True)
class DataFile:
    """N rows of D channels, in the file's order."""

    values: Array
    """(N, D), float64, NaN where a reading is missing."""
    actions: Array
    """(N, A); A may be 0."""
    times: Array | None
    """(N,), if the file says when each row was taken."""
    names: list[str]
    episodes: list[Array]
    """The rows of each sequence, in order of time. Empty if the rows are independent."""
    copied: list[str]
    """The file's other columns."""
    notes: list[str]
    suffix: str
    write: Callable[[Path, Array], None]
    """Writes the file again, with other values (N, D)."""

    @property
    def sequential(self) -> bool:
        return bool(self.episodes)

    def check_destination(self, path: Path, option: str) -> None:
        """Refuse a name that promises another format than `write` gives."""
        suffix = path.suffix.lower()
        special = (*ARRAY_SUFFIXES, ".xlsx", ".json", ".jsonl")
        if suffix != self.suffix and (suffix in special or self.suffix in special):
            raise InputError(f"The result is a {self.suffix} file. Give {option} that ending.")
