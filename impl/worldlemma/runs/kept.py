"""Copies of checkpoints that their trainer will delete or overwrite.

    worldlemma-kept/step_N_F.EXT     the trainer's file, byte for byte
    worldlemma-kept/step_N_F.json    {"format": 1, "step", "suffix", "size", "fingerprint", ...}

F is the start of the fingerprint. The record is written last, so a copy without one is not listed.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from worldlemma._core.errors import InputError
from worldlemma._core.storage import atomic_path, read_json, write_json
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.trainer import STORE, Saved, Trainer, files, stamp

T = TypeVar("T")

FORMAT = 1

_SUFFIXES = (".pkl", ".ckpt", ".pt")
_END_BYTES = 2**20
_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Copy:
    """A kept checkpoint."""

    saved: Saved
    fingerprint: str
    modified: int
    """When the trainer wrote it, in nanoseconds."""

    def duplicates(self, original: Saved, fingerprint: str) -> bool:
        """Whether this is a copy of `original`, whose fingerprint is given."""
        same_step = original.estimated or original.step == self.saved.step
        return same_step and fingerprint == self.fingerprint


class _NotReadyError(InputError):
    """The trainer's file is incomplete or has changed."""


def fingerprint(path: Path) -> str:
    """SHA-256 of the size and the first and last MiB, where counters and checksums lie."""
    with reading(path), path.open("rb") as file:
        size, head = path.stat().st_size, file.read(_END_BYTES)
        file.seek(max(size - _END_BYTES, 0))
        return hashlib.sha256(b"%d " % size + head + file.read(_END_BYTES)).hexdigest()


def list_copies(trainer: Trainer) -> list[Copy]:
    """The kept copies, oldest first. Damaged ones are added to `trainer.unreadable`."""
    copies = []
    for path in files(trainer.folder / STORE, "step_*.json"):
        try:
            copies.append(_read_record(path))
        except InputError as error:
            trainer.unreadable.append((path, str(error)))
    return sorted(copies, key=lambda copy: copy.modified)


def _read_record(path: Path) -> Copy:
    record = read_json(path, newest_format=FORMAT)
    counts = [record.get(key) for key in ("step", "size", "modified_ns")]
    whole = all(type(count) is int and abs(count) < 2**63 for count in counts)
    if not whole or record["step"] < 0 or record.get("suffix") not in _SUFFIXES:
        raise InputError(f"{path} is damaged. Restore it from a copy, or remove it.")
    weights = path.with_suffix(record["suffix"])
    saved = Saved(record["step"], weights, stamp(weights))
    if saved.stamp[1] != record["size"]:
        raise InputError(f"{weights} has changed size since it was kept. Restore or remove it.")
    return Copy(saved, str(record.get("fingerprint")), record["modified_ns"])


def all_checkpoints(trainer: Trainer) -> list[Saved]:
    """The trainer's checkpoints and the kept copies, one for each step, in order.

    A copy stands in for its original, which the trainer may delete at any moment. Where a resumed
    run reached a step again, the later checkpoint is the one that training went on from.
    """
    copies = list_copies(trainer)
    found = [copy.saved for copy in copies]
    # Of two files that claim a step, one that states it beats an estimate.
    for original in sorted(trainer.saved(), key=lambda saved: (not saved.estimated, saved.stamp)):
        try:
            mark = fingerprint(original.path) if copies else ""
        except InputError as error:
            trainer.unreadable.append((original.path, str(error)))
            continue
        if not any(copy.duplicates(original, mark) for copy in copies):
            found.append(original)
    by_step = {saved.step: saved for saved in found}
    if repeated := len(found) - len(by_step):
        trainer.notes.append(f"Left out {repeated} checkpoint(s) whose step was saved again.")
    return [by_step[step] for step in sorted(by_step)]


def keep_new(trainer: Trainer) -> Iterator[Saved]:
    """Copy each complete checkpoint that is not kept yet, and yield the copies.

    One that is incomplete, or changes meanwhile, is added to `trainer.unreadable` instead.

    Raises:
        InputError: If the copy cannot be written.
    """
    _remove_abandoned(trainer.folder / STORE)
    copies = list_copies(trainer)
    for original in sorted(trainer.saved(), key=lambda saved: saved.step):
        try:
            mark = _unless_changed(original, fingerprint)
            if not any(copy.duplicates(original, mark) for copy in copies):
                copies.append(_copy(trainer, original, mark))
                yield copies[-1].saved
        except _NotReadyError as error:
            trainer.unreadable.append((original.path, str(error)))


def _remove_abandoned(store: Path) -> None:
    """Delete what a killed watcher left half copied. A recent file may be another watcher's."""
    for partial in store.glob(".*.partial.*"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _copy(trainer: Trainer, original: Saved, mark: str) -> Copy:
    target = trainer.folder / STORE / f"step_{original.step:09d}_{mark[:8]}{original.path.suffix}"
    _unless_changed(original, lambda path: CheckpointFile(path).verify())
    source = _unless_changed(original, lambda path: path.open("rb"))
    with source, atomic_path(target) as partial:
        with partial.open("wb") as copy:
            shutil.copyfileobj(source, copy, 2**22)
        # The trainer may delete the file meanwhile, which is harmless, but not rewrite it.
        status = os.fstat(source.fileno())
        if (status.st_mtime_ns, status.st_size) != original.stamp:
            raise _NotReadyError(f"{original.path} changed while it was being copied.")
    modified, size = original.stamp
    record = {
        "format": FORMAT,
        "step": original.step,
        "trainer": trainer.name,
        "source": original.path.relative_to(trainer.folder).as_posix(),
        "suffix": target.suffix,
        "size": size,
        "modified_ns": modified,
        "fingerprint": mark,
    }
    write_json(target.with_suffix(".json"), record)
    return Copy(Saved(original.step, target, stamp(target)), mark, modified)


def _unless_changed(original: Saved, read: Callable[[Path], T]) -> T:
    """`read` of the file, provided that it is still the one whose step was listed."""
    try:
        with reading(original.path):
            if stamp(original.path) == original.stamp:
                return read(original.path)
    except InputError as error:
        raise _NotReadyError(str(error)) from error
    raise _NotReadyError(f"{original.path} is still being written.")
