"""A folder as a `protocols.Run`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma.protocols import Checkpoint, Encoder, Run
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.kept import all_checkpoints
from worldlemma.runs.trainer import Saved, stamp
from worldlemma.runs.trainers import detect, run_folder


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
    with reading(folder):
        trainer = detect(folder, assume or {})
        saved = all_checkpoints(trainer)
        if not saved:
            reason = trainer.unreadable[-1][1] if trainer.unreadable else "Wait for the first save."
            raise InputError(f"{folder} has no checkpoint that can be read. {reason}")
        build = trainer.loader(saved)
        replay = trainer.replay(saved)
    try:
        returns = trainer.returns()
    except InputError as error:  # a run is still worth auditing without them
        trainer.notes.append(f"The returns are not used. {error}")
        returns = None
    if len(saved) == 1 and not trainer.keeps_all:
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


def _load(saved: Saved, build: Callable[[Path], Encoder]) -> Encoder:
    with reading(saved.path):
        model = build(saved.path)
    if stamp(saved.path) != saved.stamp:
        raise InputError(
            f"{saved.path} was overwritten after it was listed at step {saved.step}. Open the "
            "run again, and use `worldlemma watch` to keep the checkpoints of a live run."
        )
    return model
