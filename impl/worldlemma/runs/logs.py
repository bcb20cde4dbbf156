"""Returns and losses from the trainers' logs: JSON lines and TensorBoard events."""

from __future__ import annotations

import hashlib
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.json_lines import is_number, read_rows
from worldlemma.protocols import Returns, Series
from worldlemma.runs.formats.limits import reading
from worldlemma.tables.history import follow

Row = Mapping[str, Any]

ACTIONS = "the agent's actions"
"""What most trainers' steps count."""
TRAINING_EPISODE = "one training episode"

_NOT_FINITE = {None: math.nan, "inf": math.inf, "-inf": -math.inf}  # as strict JSON spells them


class Log:
    """The rows of one log that describe the training that went on, read in one pass.

    Args:
        name: What a reader knows the log by.
        rows: Each is {"step": N, key: value, ...}, in the order of writing.
        notes: Receives a sentence for each kind of row that is left out.
        returns: The keys that may hold returns.
        losses: A pattern for the keys of losses and gradient norms.
        scale: The factor by which the log's steps exceed the checkpoints'.
        reached: The step of the newest checkpoint.
        telling: The loss whose first row tells this training from others, if not the first of all.

    Attributes:
        start: The first step of this training, or None if nothing is logged.
        resumed: Whether its steps went back to an earlier one.
    """

    def __init__(
        self,
        name: str,
        rows: Iterable[Row],
        notes: list[str],
        *,
        returns: tuple[str, ...],
        losses: str,
        scale: int = 1,
        reached: int = 0,
        telling: str | None = None,
    ) -> None:
        self._name, self._notes, self._scale, self.reached = name, notes, scale, reached
        self._columns: dict[str, dict[int, float | None]] = defaultdict(dict)
        self._telling = telling
        self._is_loss = re.compile(losses).fullmatch
        wanted: dict[str, bool] = dict.fromkeys(returns, True)
        steps = []
        for index, row in enumerate(rows):
            steps.append(int(row["step"]) // scale)
            for key, value in row.items():
                if key not in wanted:
                    wanted[key] = bool(self._is_loss(key))
                if wanted[key]:
                    self._columns[key][index] = _number(value)
        self._steps = np.array(steps, np.int64)
        history = follow(self._steps, reached)
        if history.interleaved:
            raise InputError(
                f"Several trainings wrote to {name} at once. Give each a folder of its own."
            )
        self._stands, self.resumed = history.stands, history.resumed
        self.start = int(self._steps[self._stands].min()) if self._stands.any() else None
        if history.restart is not None:
            notes.append(f"{name} holds several trainings. Only the last one's rows are used.")
        elif left_out := int((~self._stands).sum()):
            cause = "a resume abandoned" if history.resumed else "were logged out of turn"
            notes.append(f"Left out {left_out} row(s) of {name} that {cause}.")

    def returns(
        self, key: str, *, entry: str = TRAINING_EPISODE, unit: str = ACTIONS, as_logged: str = ""
    ) -> Returns | None:
        """The values under `key`, if any. `entry` says what one is, and `unit` what a step is."""
        logged = self._series(key)
        finite = np.isfinite(logged.values)
        words = list(self._columns.get(key, {}).values()).count(None)
        if unusable := int((~finite).sum()) + words:
            self._notes.append(f"Left out {unusable} logged return(s) that are not finite numbers.")
        if not finite.any():
            return None
        if self._scale > 1:
            entry += f", at its logged step over the action repeat of {self._scale}"
        source = f"{self._name}, {as_logged or key}: each entry is {entry}; steps count {unit}"
        return Returns(logged.steps[finite], logged.values[finite], source)

    def losses(self) -> dict[str, Series]:
        """The losses and gradient norms, with any values that are not finite."""
        found = {key: self._series(key) for key in list(self._columns) if self._is_loss(key)}
        return {key: series for key, series in found.items() if len(series.steps)}

    @property
    def origin(self) -> str | None:
        """A digest of the first losses, which tells this training from any other."""
        losses = self.losses()
        starts = [s.steps[0] for key, s in losses.items() if self._telling in (None, key)]
        if not starts:
            return None
        step = min(starts)
        first = sorted(
            (k, float(v)) for k, s in losses.items() for v in s.values[s.steps == step][:1]
        )
        return hashlib.sha256(repr((int(step), first)).encode()).hexdigest()[:16]

    def _series(self, key: str) -> Series:
        column = self._columns.get(key, {})
        rows = [
            index for index, value in column.items() if self._stands[index] and value is not None
        ]
        rows.sort(key=self._steps.__getitem__)
        return Series(self._steps[rows], np.array([column[i] for i in rows], np.float64))


def _number(value: Any) -> float | None:
    if is_number(value) or type(value) is float:
        return float(value)
    return _NOT_FINITE.get(value) if isinstance(value, str | None) else None


def jsonl_rows(path: Path, notes: list[str] | None = None) -> Iterator[Row]:
    """The rows of a JSON-lines log, which need not exist."""
    return read_rows(path, notes) if path.is_file() else iter(())


def event_rows(path: Path, tags: tuple[str, ...], notes: list[str]) -> Iterator[Row]:
    """The scalars of a TensorBoard file whose tags start with one of `tags`."""
    for step, value in _summaries(path, tags, notes):
        if value.HasField("simple_value") and step >= 0:
            yield {"step": step, value.tag: value.simple_value}


def event_text(path: Path, tag: str) -> bytes:
    """The first text in a TensorBoard file whose tag starts so. Empty if there is none."""
    texts = (text for _, value in _summaries(path, (tag,), []) for text in value.tensor.string_val)
    return next(texts, b"")


def _summaries(path: Path, tags: tuple[str, ...], notes: list[str]) -> Iterator[tuple[int, Any]]:
    """The small entries whose tags start with one of `tags`, each with its step.

    Records are walked by their lengths, and only those that mention a tag are verified and
    parsed. TensorBoard's own loader checksums them all in Python, which takes minutes with videos.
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
            if not any(tag.encode() in record for tag in tags):
                continue
            if checksum != struct.pack("<I", masked_crc32c(record)):
                intact = False
                continue
            event = Event.FromString(record)
            yield from ((event.step, v) for v in event.summary.value if v.tag.startswith(tags))
    if not intact:
        notes.append(f"Skipped the torn or damaged records of {path.name}.")
