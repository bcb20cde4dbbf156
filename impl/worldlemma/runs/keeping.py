"""Copying a trainer's checkpoints before it deletes or overwrites them, as `kept` lists them."""

from __future__ import annotations

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from worldlemma._core.errors import InputError
from worldlemma._core.storage import atomic_path, explain_write_errors, read_json, write_json
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.kept import (
    ELSEWHERE,
    FORMAT,
    Copy,
    Record,
    checksum,
    fingerprint,
    list_copies,
    other_stores,
)
from worldlemma.runs.logs import Log
from worldlemma.runs.trainer import STORE, Saved, Trainer, stamp

T = TypeVar("T")

_OWNER = "watched.json"
_ABANDONED_SECONDS = 3600


class _NotReadyError(InputError):
    """The trainer's file is incomplete or has changed."""


class Keeper:
    """Keeps the checkpoints of the run in `run`: inside it, or in the folder `to`.

    Attributes:
        unwritten: Why the last look could not write some copies. The next one tries again.
        safe: How many of the trainer's checkpoints had a copy after the last look.

    Raises:
        InputError: If `to` lies inside the run, or holds the copies of another.
    """

    def __init__(self, run: Path, to: Path | None = None) -> None:
        self._run, self._to = run, to and to.expanduser().resolve()
        self._verified: set[Path] = set()
        self.unwritten: list[str] = []
        self.safe = 0
        if self._to:
            _claim(self._to, run.resolve())

    def keep_new(self, trainer: Trainer) -> Iterator[Saved]:
        """Copy each complete checkpoint that has no intact copy yet, and yield the copies.

        One that is incomplete, or changes meanwhile, is added to `trainer.unreadable` instead.
        """
        store = self._store(trainer)
        _remove_abandoned(store)
        copies, originals = list_copies([store], []), trainer.saved()
        log = cache(lambda: trainer.read_log(originals))
        self.unwritten, self.safe = [], 0
        for original in sorted(originals, key=lambda saved: saved.step):
            try:
                mark = _unless_changed(original, fingerprint)
                twins = (copy for copy in copies if copy.duplicates(original, mark))
                if not any(self._is_intact(copy, original) for copy in twins):
                    copies.append(_copy(trainer, original, mark, store, log()))
                    self._verified.add(copies[-1].saved.path)
                    yield copies[-1].saved
                self.safe += 1
            except _NotReadyError as error:
                trainer.unreadable.append((original.path, str(error)))
            except InputError as error:
                self.unwritten.append(str(error))

    def leave_pointer(self, trainer: Trainer) -> bool:
        """Tell later audits where the copies are. False if the run's folder does not allow it."""
        try:
            if self._to and self._store(trainer) not in (known := other_stores(trainer.folder)):
                folders = [*known, self._store(trainer)]
                pointer = {"format": FORMAT, "folders": folders}
                write_json(trainer.folder / STORE / ELSEWHERE, pointer)
        except InputError:
            return False
        return True

    def _store(self, trainer: Trainer) -> Path:
        if self._to is None:
            return trainer.folder / STORE
        return self._to / trainer.folder.relative_to(self._run)

    def _is_intact(self, copy: Copy, original: Saved) -> bool:
        """Each copy is read through once, while its original can still replace it."""
        if copy.saved.path not in self._verified:
            try:
                copy.verify_against(original)
            except InputError:
                return False
            self._verified.add(copy.saved.path)
        return True


def _claim(store: Path, run: Path) -> None:
    if store.is_relative_to(run):
        raise InputError(f"{store} is inside the run. Choose a folder outside, or leave --to out.")
    if (store / _OWNER).is_file():
        owner = Path(str(read_json(store / _OWNER, newest_format=FORMAT).get("run")))
        if owner == run:
            return
        if owner.exists():  # otherwise it has moved, and may be this one
            raise InputError(f"{store} holds the checkpoints of {owner}. Give each run its own.")
    write_json(store / _OWNER, {"format": FORMAT, "run": run})


def _remove_abandoned(store: Path) -> None:
    """Delete what a killed watcher left half copied. A recent file may be another watcher's."""
    with suppress(OSError):
        for partial in store.glob(".*.partial.*"):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _copy(trainer: Trainer, original: Saved, mark: str, store: Path, log: Log | None) -> Copy:
    target = store / f"step_{original.step:09d}_{mark[:8]}{original.path.suffix}"
    modified, size = original.stamp
    _require_room(target, size, trainer.folder)
    _unless_changed(original, lambda path: CheckpointFile(path).verify())
    updates = _unless_changed(original, lambda _: trainer.updates(original))
    source = _unless_changed(original, lambda path: path.open("rb"))
    with source, atomic_path(target) as partial:
        with partial.open("wb") as copy:
            shutil.copyfileobj(source, copy, 2**22)
        # The trainer may delete the file meanwhile, which is harmless, but not rewrite it.
        status = os.fstat(source.fileno())
        if (status.st_mtime_ns, status.st_size) != original.stamp:
            raise _NotReadyError(f"{original.path} changed while it was being copied.")
        whole = checksum(partial)
    record = Record(
        step=original.step,
        trainer=trainer.name,
        source=trainer.source(original),
        suffix=target.suffix,
        size=size,
        modified_ns=modified,
        fingerprint=mark,
        sha256=whole,
        updates=updates,
        origin=log.origin if log else None,
    )
    write_json(target.with_suffix(".json"), record.model_dump())
    return Copy(Saved(original.step, target, stamp(target)), record)


def _require_room(target: Path, size: int, run: Path) -> None:
    """Never take the space that the trainer needs for its next save."""
    with explain_write_errors(target):
        place = next(folder for folder in target.absolute().parents if folder.exists())
        shares_disk = place.stat().st_dev == run.stat().st_dev
        usage = shutil.disk_usage(place)
        if usage.total and usage.free < size * (2 if shares_disk else 1):
            raise OSError(errno.ENOSPC, "the disk is too full for it and the trainer's next save")


def _unless_changed(original: Saved, read: Callable[[Path], T]) -> T:
    """`read` of the file, provided that it is still the one whose step was listed."""
    try:
        with reading(original.path):
            if stamp(original.path) == original.stamp:
                return read(original.path)
    except InputError as error:
        raise _NotReadyError(str(error)) from error
    raise _NotReadyError(f"{original.path} is still being written.")
