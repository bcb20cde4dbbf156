"""What each trainer's reader provides."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Replay, Returns, Role, Setting
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.logs import Log
from worldlemma.runs.settings import Settings

T = TypeVar("T")

STORE = "worldlemma-kept"
"""The folder, inside a run's, in which `watch` keeps its copies."""
SEES_REWARD = (
    "The encoder is given the reward, so the reward error is not comparable with that of other "
    "trainers."
)


@dataclass(frozen=True)
class Saved:
    """A checkpoint on disk."""

    step: int
    path: Path
    stamp: tuple[int, int]
    """The file's `stamp` from before its step was read."""
    estimated: bool = False
    """Whether the step was worked out from a log, so that a later listing may differ."""
    updates: int | None = None
    """Where a record tells. Otherwise `Trainer.updates` does."""
    verify: Callable[[], None] | None = field(default=None, compare=False)
    """Raises `InputError` if the file is no longer what was kept."""


def stamp(path: Path) -> tuple[int, int]:
    """The time of the last change and the size, which differ once a file is overwritten."""
    with reading(path):
        status = path.stat()
    return status.st_mtime_ns, status.st_size


def files(folder: Path, *patterns: str) -> list[Path]:
    """The regular files that match, sorted, other than hidden ones and kept copies."""

    def is_the_trainers(path: Path) -> bool:
        return not any(n.startswith(".") or n == STORE for n in path.relative_to(folder).parts)

    try:
        found = {path for pattern in patterns for path in folder.glob(pattern)}
    except FileNotFoundError:  # a live trainer removed a save while it was being listed
        found = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in found if is_the_trainers(path) and path.is_file())


def from_newest(checkpoints: Sequence[Saved], read: Callable[[CheckpointFile], T]) -> T:
    """`read` of the newest checkpoint for which that works."""
    errors = []
    for checkpoint in reversed(checkpoints):
        try:
            with reading(checkpoint.path):
                return read(CheckpointFile(checkpoint.path))
        except InputError as error:
            errors.append(error)
    raise errors[0]


def holds(paths: Iterable[Path], weights: Callable[[CheckpointFile], object]) -> bool | None:
    """Whether any of the files has a trainer's `weights`. None if none of them can be read.

    Several trainers name their files alike, so this decides between them.
    """
    verdict = None
    for path in paths:
        with suppress(InputError):
            if verdict := bool(weights(CheckpointFile(path))):
                break
    return verdict


def optimiser_steps(file: CheckpointFile, optimiser: object) -> int | None:
    """How many steps a torch optimiser with this saved state has taken."""
    state = optimiser.get("state") if isinstance(optimiser, dict) else None
    if not isinstance(state, dict):
        return None
    first = next(iter(state.values()), {"step": 0})  # it has no state before its first step
    return file.count(first.get("step")) if isinstance(first, dict) else None


class Trainer(ABC):
    """One trainer's run folder.

    Attributes:
        config: The settings that the trainer saved. Empty if it saves none.
        notes: What has been assumed or left out so far.
        unreadable: The checkpoints that `saved` could not list, each with the reason.
        late_notes: What loading a checkpoint has shown.
    """

    title: ClassVar[str]
    """What users call the trainer."""
    mark: ClassVar[str]
    """The file that its folders are best known by."""
    checkpoints: ClassVar[tuple[str, ...]]
    """Patterns for the files that hold weights, complete or not."""
    rolling: ClassVar[str | None] = None
    """A regular expression for those of its own saves that it resumes from, whose steps therefore
    only rise within one training."""
    depth: ClassVar[int] = 1
    """How far below the folder that a user knows it by it makes a run's own."""
    keeps_all: ClassVar[bool] = False
    """Whether it never discards a checkpoint, so that `watch` has nothing to do."""
    saves_once: ClassVar[bool] = False
    """Whether, unless it is modified, it saves only when training ends."""
    plans = False
    """Whether it acts by planning, and not by its policy."""
    counts_frames: ClassVar[bool] = False
    """Whether its steps count the environment's frames, and not the agent's actions."""
    assumable: ClassVar[tuple[str, ...]] = ()
    """The settings that the trainer does not save, which a user may therefore supply."""
    name: str
    task: str | None = None
    log_scale = 1
    """The factor by which its logs' steps exceed its checkpoints'."""

    @classmethod
    @abstractmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        """The reader of `folder`, if this trainer wrote it."""

    def __init__(self, folder: Path, assume: Mapping[str, Any]) -> None:
        if unknown := [name for name in assume if name not in self.assumable]:
            known = ", ".join(self.assumable) or "none, because it saves them all"
            raise InputError(
                f"Cannot assume {unknown[0]!r} for {folder}. "
                f"The settings that can be supplied for its trainer are: {known}."
            )
        self.folder = folder
        self.config = Settings({}, str(folder))
        self._supplied = assume
        self.assumed = Settings(assume, "assume")
        self.notes = [f"As supplied, {name} is {value}." for name, value in assume.items()]
        self.unreadable: list[tuple[Path, str]] = []
        self.late_notes: list[str] = []

    def saved(self) -> list[Saved]:
        """The complete checkpoints that the trainer has in the folder now."""
        found = []
        for path in files(self.folder, *self.checkpoints):
            try:
                before = stamp(path)
                step, estimated = self._step(path)
                found.append(Saved(step, path, before, estimated))
            except InputError as error:
                self.unreadable.append((path, str(error)))
        return found

    def source(self, checkpoint: Saved) -> str:
        """Where one of those lies within the folder."""
        return checkpoint.path.relative_to(self.folder).as_posix()

    def resumes_from(self, source: str) -> bool:
        """Whether the file is one of the trainer's `rolling` saves, rather than a user's copy."""
        return bool(self.rolling and re.fullmatch(self.rolling, source))

    def read_log(self, checkpoints: Sequence[Saved]) -> Log | None:
        """Its `log`, or None and a note. A run is still worth auditing without one."""
        own = [saved for saved in checkpoints if self.resumes_from(self.source(saved))]
        try:
            return self.log(max((saved.step for saved in own), default=0))
        except InputError as error:
            self.notes.append(f"The logged returns and losses are not used. {error}")
            return None

    @abstractmethod
    def _step(self, path: Path) -> tuple[int, bool]:
        """A checkpoint's step and whether that is an estimate. Raises if it is incomplete."""

    @abstractmethod
    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        """The function that builds the model of any of `checkpoints`."""

    def replay(self, checkpoints: Sequence[Saved]) -> Replay | None:
        """The stored experience. The checkpoints tell which of its columns the model reads."""
        return None

    def log(self, reached: int) -> Log | None:
        """Its log, given the step of the newest checkpoint."""
        return None

    def returns(self, log: Log) -> Returns | None:
        """The returns in that log."""
        return None

    def settings(self, checkpoints: Sequence[Saved]) -> dict[Role, Setting]:
        """The settings that a remedy may name."""
        return {}

    def updates(self, checkpoint: Saved) -> int | None:
        """How many gradient steps the model has had."""
        return None

    def revised_step(self, checkpoint: Saved, source: str) -> int:
        """The step of a kept copy of `source`, which the log may tell better by now."""
        return checkpoint.step

    def predecessors(self) -> list[tuple[Trainer, int]]:
        """The folders that this run was resumed from, oldest first, each with its last step."""
        return []
