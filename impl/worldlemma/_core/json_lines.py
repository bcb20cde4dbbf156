"""Logs with one JSON object to a line, each of the form {"step": N, name: value, ...}."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError

LONGEST_LINE = 2**24

_ROW_START = re.compile(rb'(?=\{"step")')


def read_rows(path: Path, notes: list[str] | None = None) -> Iterator[dict[str, Any]]:
    """The rows of a log. Those that are torn or have no step are skipped, and noted."""
    torn = 0
    try:
        with path.open("rb") as file:
            while line := file.readline(LONGEST_LINE + 1):
                if len(line) > LONGEST_LINE:
                    raise InputError(f"{path} has over {LONGEST_LINE:,} bytes in a line.")
                rows = [_parse(line)]
                if rows[0] is None:  # a resumed run appends its first row to a line that was cut
                    rows = [_parse(part) for part in _ROW_START.split(line) if part.strip()]
                torn += rows.count(None)
                yield from filter(None, rows)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error
    if torn and notes is not None:
        notes.append(f"Skipped {torn} torn or unreadable line(s) of {path.name}.")


def is_number(value: Any) -> bool:
    """Whether a logged value is a finite number."""
    return (
        math.isfinite(value) if type(value) is float else type(value) is int and abs(value) < 1e300
    )


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    step = row.get("step") if isinstance(row, dict) else None
    return dict(row) if is_number(step) and 0 <= row["step"] < 2**62 else None
