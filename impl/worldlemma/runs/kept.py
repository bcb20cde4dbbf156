"""Listing the copies that `watch` kept of checkpoints that their trainer deletes or overwrites.

    step_N_F.EXT      the trainer's file, byte for byte
    step_N_F.json     its `Record`, written last, so that a copy without one is not listed
    elsewhere.json    other folders that hold copies of this run's checkpoints

They lie in worldlemma-kept/, inside the run's folder. F is the start of the fingerprint.
"""

from __future__ import annotations

import filecmp
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from worldlemma._core.errors import InputError
from worldlemma._core.storage import read_json
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.logs import Log
from worldlemma.runs.trainer import STORE, Saved, Trainer, files, stamp

FORMAT = 2
ELSEWHERE = "elsewhere.json"

_END_BYTES = 2**20
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class Record(BaseModel):
    """What is known of a kept checkpoint. Format 1 has none of the last three fields."""

    model_config = ConfigDict(strict=True, frozen=True)

    format: int = FORMAT
    step: _Count
    trainer: str = ""
    source: str = ""
    """The trainer's file, within the run's folder."""
    suffix: Annotated[str, Field(pattern=r"^\.\w+$")]
    size: _Count
    modified_ns: int
    """When the trainer wrote it."""
    fingerprint: str
    sha256: str | None = None
    """Of the whole file."""
    updates: _Count | None = None
    origin: str | None = None
    """`Log.origin` when it was kept."""


class _Elsewhere(BaseModel):
    folders: list[Path]


@dataclass(frozen=True, eq=False)
class Copy:
    """A kept checkpoint."""

    saved: Saved
    record: Record

    def duplicates(self, original: Saved, fingerprint: str) -> bool:
        """Whether this was copied from `original`, whose fingerprint is given."""
        same_step = original.estimated or original.step == self.saved.step
        return same_step and fingerprint == self.record.fingerprint

    def verify_against(self, original: Saved) -> None:
        """Raise if it is damaged. Without a whole checksum, only the original can show that."""
        assert self.saved.verify is not None
        self.saved.verify()
        with reading(self.saved.path):
            if not (self.record.sha256 or filecmp.cmp(original.path, self.saved.path, False)):
                raise _changed(self.saved.path)


def fingerprint(path: Path) -> str:
    """SHA-256 of the size and the first and last MiB: enough to tell one save from another."""
    with reading(path), path.open("rb") as file:
        size, head = path.stat().st_size, file.read(_END_BYTES)
        file.seek(max(size - _END_BYTES, 0))
        return hashlib.sha256(b"%d " % size + head + file.read(_END_BYTES)).hexdigest()


def checksum(path: Path) -> str:
    """SHA-256 of the whole file."""
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def other_stores(folder: Path) -> list[Path]:
    """The folders outside the run in `folder` that `watch --to` was given."""
    path = folder / STORE / ELSEWHERE
    try:
        found = read_json(path, newest_format=FORMAT) if path.is_file() else {"folders": []}
        return _Elsewhere.model_validate(found).folders
    except ValidationError:
        raise InputError(
            f"{path} is damaged. Remove it, and name the folder with --kept."
        ) from None


def list_copies(stores: Iterable[Path], unreadable: list[tuple[Path, str]]) -> list[Copy]:
    """The copies in these folders, oldest first. Damaged ones are added to `unreadable`."""
    copies = []
    for path in (path for store in stores for path in files(store, "step_*.json")):
        try:
            copies.append(_read_record(path))
        except InputError as error:
            unreadable.append((path, str(error)))
    return sorted(copies, key=lambda copy: (copy.record.modified_ns, copy.saved.step))


def _read_record(path: Path) -> Copy:
    try:
        record = Record.model_validate(read_json(path, newest_format=FORMAT))
    except ValidationError:
        raise InputError(f"{path} is damaged. Restore it from a copy, or remove it.") from None
    weights = path.with_suffix(record.suffix)
    verify = cache(partial(_verify, weights, record))
    saved = Saved(record.step, weights, stamp(weights), updates=record.updates, verify=verify)
    if saved.stamp[1] != record.size:
        raise InputError(f"{weights} has changed size since it was kept. Restore or remove it.")
    return Copy(saved, record)


def _verify(path: Path, record: Record) -> None:
    if (checksum if record.sha256 else fingerprint)(path) != (record.sha256 or record.fingerprint):
        raise _changed(path)


def _changed(path: Path) -> InputError:
    return InputError(f"{path} has been damaged since it was kept. Restore or remove it.")


def all_checkpoints(
    trainer: Trainer, originals: Sequence[Saved], log: Log | None, elsewhere: Path | None
) -> list[Saved]:
    """The checkpoints of the training in the folder now, one for each step, in order.

    They are the trainer's own `originals`, the kept copies, and those of the folders that it was
    resumed from. Where a step was reached again, the later checkpoint is the one it went on from.
    """
    found, stores = [], []
    if elsewhere is not None:
        stores = [elsewhere, elsewhere / trainer.folder.name]
        if not files(elsewhere, "step_*.json", "*/step_*.json"):
            raise InputError(
                f"{elsewhere} holds no kept checkpoint. Name the folder of watch --to."
            )
    for earlier, last in trainer.predecessors():
        beside = stores and earlier.folder.parent == trainer.folder.parent
        theirs = [stores[0] / earlier.folder.name] if beside else []
        found += [s for s in _in_folder(earlier, earlier.saved(), None, theirs) if s.step <= last]
        trainer.unreadable += earlier.unreadable
    found += _in_folder(trainer, originals, log, stores)
    by_step = {saved.step: saved for saved in found}
    if repeated := len(found) - len(by_step):
        trainer.notes.append(f"Left out {repeated} checkpoint(s) whose step was saved again.")
    return [by_step[step] for step in sorted(by_step)]


def _in_folder(
    trainer: Trainer, originals: Sequence[Saved], log: Log | None, named: list[Path]
) -> list[Saved]:
    """An intact copy stands in for its original, which the trainer may delete at any moment."""
    copies = [
        replace(
            copy,
            saved=replace(copy.saved, step=trainer.revised_step(copy.saved, copy.record.source)),
        )
        for copy in list_copies(_stores(trainer, named), trainer.unreadable)
    ]
    unkept, live = [], []
    # Of two files that claim a step, one that states it beats an estimate.
    for original in sorted(originals, key=lambda saved: (not saved.estimated, saved.stamp)):
        twins = []
        try:
            mark = fingerprint(original.path) if copies else ""
        except InputError as error:
            trainer.unreadable.append((original.path, str(error)))
            continue
        for copy in [copy for copy in copies if copy.duplicates(original, mark)]:
            try:
                copy.verify_against(original)
                twins.append(copy)
            except InputError as error:
                trainer.unreadable.append((copy.saved.path, f"{error} Its original is used."))
                copies.remove(copy)
        unkept += [] if twins else [original]
        live += twins if trainer.resumes_from(trainer.source(original)) else []
    others = _of_other_trainings(trainer, copies, live, unkept, log)
    if others:
        trainer.notes.append(
            f"Left out {len(others)} kept checkpoint(s) from before the training was started "
            "again, or went back to an earlier save."
        )
    return [copy.saved for copy in copies if copy not in others] + unkept


def _stores(trainer: Trainer, named: list[Path]) -> list[Path]:
    try:
        recorded = other_stores(trainer.folder)
    except InputError as error:
        trainer.notes.append(str(error))
        recorded = []
    for store in recorded:
        if not (named or store.is_dir()):
            trainer.notes.append(
                f"Checkpoints were kept in {store}, which is not there. If it has moved, name it "
                "with --kept."
            )
    stores = [trainer.folder / STORE, *recorded, *named]
    return list({store.resolve(): store for store in stores}.values())


def _of_other_trainings(
    trainer: Trainer, copies: list[Copy], live: list[Copy], unkept: list[Saved], log: Log | None
) -> set[Copy]:
    """The copies that the present checkpoints do not descend from.

    Two things show them: a log that began otherwise when they were kept, and a later save of the
    trainer's at an earlier step. The `live` ones are copies of what it would resume from now.
    """
    origin = log.origin if log else None
    ours = {None, origin, *(copy.record.origin for copy in live)}
    ended = -math.inf  # when the trainer last wrote for an earlier training
    if log and origin and log.start is not None:  # a log that begins late has only been cut
        foreign = (c for c in copies if c.record.origin not in ours and c.saved.step > log.start)
        ended = max((copy.record.modified_ns for copy in foreign), default=ended)
    saves = [
        (c.record.modified_ns, c.record.source, c.record.origin or "", c.saved) for c in copies
    ]
    saves += [(s.stamp[0], trainer.source(s), origin or "", s) for s in unkept]
    saves = sorted((save for save in saves if trainer.resumes_from(save[1])), key=lambda s: s[:2])
    others = set()
    for (then, source, began, earlier), (_, next_source, begins, later) in pairwise(saves):
        if later.step >= earlier.step or next_source < source:
            continue
        if not (began == begins if began and begins else later.step and log and log.resumed):
            ended = max(ended, then)
        elif not later.estimated:  # an estimate may fall back by the episodes that a resume lost
            passed = (copy for copy in copies if copy.saved.step > later.step)
            others |= {copy for copy in passed if copy.record.modified_ns <= then}
    others |= {copy for copy in copies if copy.record.modified_ns <= ended}
    return others - set(live)
