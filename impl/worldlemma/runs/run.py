"""A folder as a `protocols.Run`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma.protocols import Checkpoint, Encoder, Returns, Run
from worldlemma.runs.configuration import configuration, seed
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.kept import all_checkpoints
from worldlemma.runs.logs import Log
from worldlemma.runs.trainer import Saved, Trainer, stamp
from worldlemma.runs.trainers import detect, run_folder

_DISCARDS = (
    "The run has one checkpoint, since its trainer discards older ones. To keep them all, run "
    "`worldlemma watch` on the folder during training."
)
_SAVES_ONCE = (
    "The run has one checkpoint, since its trainer saves only when it ends. For a series, have it "
    "save during training, under names that end in the step."
)


def open_run(
    path: str | Path, *, assume: Mapping[str, Any] | None = None, kept: str | Path | None = None
) -> Run:
    """List a training run: its checkpoints, with any that `watch` kept, its logs and its replay.

    No model is built until a checkpoint's `load`, and nothing in the folder is changed.

    Args:
        path: The log folder of the official DreamerV3, dreamerv3-torch, r2dreamer, SheepRL,
            TD-MPC2 or worldlemma.
        assume: Settings that the trainer does not save, such as {"activation": "ELU"} for
            dreamerv3-torch. `Run.notes` says what was assumed in their absence.
        kept: The folder given to `watch --to`, if it has moved or the run does not record it.

    Raises:
        InputError: If the folder is not a run, or has no checkpoint that can be listed.
    """
    folder = run_folder(path)
    elsewhere = None if kept is None else Path(kept).expanduser()
    with reading(folder):
        trainer = detect(folder, assume or {})
        originals = trainer.saved()
        log = trainer.read_log(originals)
        saved = all_checkpoints(trainer, originals, log, elsewhere)
        if not saved:
            wait = "Wait for the first save."
            if trainer.saves_once:
                wait = f"{trainer.title} saves its only one when training ends."
            reason = trainer.unreadable[-1][1] if trainer.unreadable else wait
            lost = [note for note in trainer.notes if "--kept" in note]
            raise InputError(f"{folder} has no checkpoint that can be read. {[*lost, reason][0]}")
        build = trainer.loader(saved)
        replay = trainer.replay(saved)
        settings = trainer.settings(saved)
    checkpoints = tuple(
        Checkpoint(s.step, s.path, partial(_load, s, build), _updates(trainer, s)) for s in saved
    )
    returns = _returns(trainer, log, saved[-1].step) if log else None
    if len(saved) == 1 and not trainer.keeps_all:
        trainer.notes.append(_SAVES_ONCE if trainer.saves_once else _DISCARDS)
    return Run(
        path=folder,
        trainer=trainer.name,
        checkpoints=checkpoints,
        replay=replay,
        returns=returns,
        task=trainer.task,
        notes=tuple(dict.fromkeys(trainer.notes)),
        unreadable=tuple(trainer.unreadable),
        losses=log.losses() if log else {},
        settings=settings,
        origin=log.origin if log else None,
        log_scale=trainer.log_scale,
        counts_frames=trainer.counts_frames,
        late_notes=trainer.late_notes,
        configuration=configuration(trainer.config),
        seed=seed(trainer.config),
        plans=trainer.plans,
    )


def _returns(trainer: Trainer, log: Log, last_step: int) -> Returns | None:
    try:
        returns = trainer.returns(log)
    except InputError as error:  # a run is still worth auditing without them
        trainer.notes.append(f"The returns are not used. {error}")
        return None
    if returns is not None and 2 * returns.steps[-1] < last_step:
        trainer.notes.append(
            f"The last return was logged at step {returns.steps[-1]:,}, long before the last "
            f"checkpoint at {last_step:,}."
        )
    return returns


def _updates(trainer: Trainer, saved: Saved) -> int | None:
    with suppress(InputError), reading(saved.path):  # loading will say what is wrong
        return trainer.updates(saved) if saved.updates is None else saved.updates
    return None


def _load(saved: Saved, build: Callable[[Path], Encoder]) -> Encoder:
    with reading(saved.path):
        if saved.verify:
            saved.verify()
        model = build(saved.path)
    if stamp(saved.path) != saved.stamp:
        raise InputError(
            f"{saved.path} was overwritten after it was listed at step {saved.step}. Open the "
            "run again, and use `worldlemma watch` to keep the checkpoints of a live run."
        )
    return model
