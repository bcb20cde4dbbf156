"""Returns from the trainers' logs: JSON lines and TensorBoard events."""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from worldlemma.protocols import Returns
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import reading, require_within

ACTIONS = "the agent's actions"
"""What most trainers' steps count."""

_ROW_START = re.compile(rb'(?=\{"step")')


def read_rows(path: Path, notes: list[str] | None = None) -> Iterator[dict[str, Any]]:
    """The rows of a JSON-lines log. Those that are torn or have no step are skipped, and noted."""
    torn = 0
    with reading(path), path.open("rb") as file:
        while line := file.readline(limits.LOG_LINE_BYTES + 1):
            require_within(path, "bytes in a line", len(line), limits.LOG_LINE_BYTES)
            rows = [_parse(line)]
            if rows[0] is None:  # a resumed run appends its first row to the line that was cut off
                rows = [_parse(part) for part in _ROW_START.split(line) if part.strip()]
            torn += rows.count(None)
            yield from filter(None, rows)
    if torn and notes is not None:
        notes.append(f"Skipped {torn} torn or unreadable line(s) of {path.name}.")


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    step = row.get("step") if isinstance(row, dict) else None
    return dict(row) if is_number(step) and 0 <= row["step"] < 2**62 else None


def is_number(value: Any) -> bool:
    """Whether a logged value is a finite number."""
    return (
        math.isfinite(value) if type(value) is float else type(value) is int and abs(value) < 1e300
    )


def read_jsonl_returns(
    path: Path,
    key: str,
    *,
    entry: str = "one training episode",
    unit: str = ACTIONS,
    repeat: int = 1,
    notes: list[str] | None = None,
) -> Returns | None:
    """The values logged under `key`, or None if there are none.

    Args:
        path: A log whose rows are {"step": N, key: value, ...}. It need not exist.
        key: The name of the return.
        entry: What one value is, for `Returns.source`.
        unit: What the checkpoints' steps count, for the same.
        repeat: The factor by which the log's steps exceed the checkpoints'.
        notes: Receives a sentence for each kind of row that was left out.
    """
    if not path.is_file():
        return None
    rows = ((int(row["step"]) // repeat, row.get(key)) for row in read_rows(path, notes))
    scale = f", at its logged step over the action repeat of {repeat}" if repeat > 1 else ""
    source = f"{path.name}, {key}: each entry is {entry}{scale}; steps count {unit}"
    return _last_history(rows, source, notes)


def read_event_returns(
    paths: Sequence[Path], tag: str, *, entry: str, notes: list[str] | None = None
) -> Returns | None:
    """The scalars under `tag` in TensorBoard event files, given oldest first."""
    rows = (row for path in paths for row in _scalars(path, tag, notes))
    source = f"TensorBoard events, {tag}: each entry is {entry}; steps count {ACTIONS}"
    return _last_history(rows, source, notes)


def _scalars(path: Path, tag: str, notes: list[str] | None) -> Iterator[tuple[int, float]]:
    """Walk the records by their lengths, and verify and parse only those that mention `tag`.

    TensorBoard's own loader checksums every record in Python, which takes minutes with videos.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    with reading(path), path.open("rb") as file:
        size, intact = path.stat().st_size, True
        while header := file.read(12):
            length = int.from_bytes(header[:8], "little")
            if file.tell() + length + 4 > size:
                intact = False
                break
            if length > 2**16:  # an image or a video
                file.seek(length + 4, 1)
                continue
            record, checksum = file.read(length), file.read(4)
            if tag.encode() not in record:
                continue
            if checksum != struct.pack("<I", masked_crc32c(record)):
                intact = False
                continue
            event = Event.FromString(record)
            for value in event.summary.value:
                if value.tag == tag and value.HasField("simple_value") and event.step >= 0:
                    yield event.step, value.simple_value
    if not intact and notes is not None:
        notes.append(f"Skipped the torn or damaged records of {path.name}.")


def _last_history(
    rows: Iterable[tuple[int, Any]], source: str, notes: list[str] | None
) -> Returns | None:
    """Keep the history that training went on from: a step that goes back undoes later entries."""
    kept: list[tuple[int, float]] = []
    undone = unusable = 0
    for step, value in rows:
        while kept and kept[-1][0] > step:
            kept.pop()
            undone += 1
        if is_number(value):
            kept.append((step, value))
        elif value is not None:
            unusable += 1
    if undone and notes is not None:
        notes.append(
            f"The logged steps go back, as after a resume: left out {undone} return(s) "
            "from the stretch of training that was abandoned."
        )
    if unusable and notes is not None:
        notes.append(f"Left out {unusable} logged return(s) that are not finite numbers.")
    if not kept:
        return None
    steps, values = zip(*kept, strict=True)
    return Returns(np.array(steps, np.int64), np.array(values, np.float64), source)
