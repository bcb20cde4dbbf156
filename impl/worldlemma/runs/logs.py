"""Returns from the trainers' logs: JSON lines and TensorBoard events."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from worldlemma._core.json_lines import is_number, read_rows
from worldlemma.protocols import Returns
from worldlemma.runs.formats.limits import reading

ACTIONS = "the agent's actions"
"""What most trainers' steps count."""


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
