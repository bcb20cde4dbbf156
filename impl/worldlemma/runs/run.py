"""A folder as a `protocols.Run`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from worldlemma._core.errors import InputError
from worldlemma.protocols import Checkpoint, Run
from worldlemma.runs.detect import detect, is_native, run_folder
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.kept import all_checkpoints
from worldlemma.runs.logs import unless_unreadable
from worldlemma.runs.trainer import Saved, stamp

if TYPE_CHECKING:
    from worldlemma.dreamer import WorldModel


def open_run(path: str | Path, *, assume: Mapping[str, Any] | None = None) -> Run:
    """List a training run: its checkpoints, with any that `watch` kept, its returns and replay.

    No weights are read until a checkpoint's `load`, and nothing in the folder is changed.

    Args:
        path: The log folder of the official DreamerV3, dreamerv3-torch, SheepRL or worldlemma.
        assume: Settings that the trainer does not save, such as {"activation": "ELU"} for
            dreamerv3-torch. `Run.notes` says what was assumed in their absence.

    Raises:
        InputError: If the folder is not a run, or has no checkpoint that can be listed.
    """
    folder = run_folder(path)
    if is_native(folder):
        if assume:
            raise InputError(f"{folder} records all its settings, so none can be assumed.")
        native: Run = import_module("worldlemma.runs.trainers.native").open_native(folder)
        return native
    with reading(folder):
        trainer = detect(folder, assume or {})
        saved = all_checkpoints(trainer)
        if not saved:
            reason = trainer.unreadable[-1][1] if trainer.unreadable else "Wait for the first save."
            raise InputError(f"{folder} has no checkpoint that can be read. {reason}")
        build = trainer.loader(saved)
        replay = trainer.replay(saved)
    returns = unless_unreadable(trainer.returns, trainer.notes)
    if len(saved) == 1:
        trainer.notes.append(
            "The run has one checkpoint, since its trainer discards older ones. To keep them "
            "all, run `worldlemma watch` on the folder during training."
        )
    return Run(
        path=folder,
        trainer=trainer.name,
        checkpoints=tuple(Checkpoint(s.step, s.path, partial(_load, s, build)) for s in saved),
        replay=replay,
        returns=returns,
        task=trainer.task,
        notes=tuple(dict.fromkeys(trainer.notes)),
        unreadable=tuple(trainer.unreadable),
    )


def _load(saved: Saved, build: Callable[[CheckpointFile], WorldModel]) -> WorldModel:
    with reading(saved.path):
        model = build(CheckpointFile(saved.path))
    if stamp(saved.path) != saved.stamp:
        raise InputError(
            f"{saved.path} was overwritten after it was listed at step {saved.step}. Open the "
            "run again, and use `worldlemma watch` to keep the checkpoints of a live run."
        )
    return model
