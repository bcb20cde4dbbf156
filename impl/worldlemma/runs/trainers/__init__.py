"""The trainers whose run folders can be opened, and telling which of them wrote a folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.trainer import Trainer, files
from worldlemma.runs.trainers.dreamer_torch import DreamerTorch
from worldlemma.runs.trainers.official import Official
from worldlemma.runs.trainers.own import OwnTrainer
from worldlemma.runs.trainers.r2dreamer import R2Dreamer
from worldlemma.runs.trainers.sheeprl import SheepRL
from worldlemma.runs.trainers.tdmpc2 import TDMPC2

TRAINERS: tuple[type[Trainer], ...] = (
    DreamerTorch,
    OwnTrainer,
    SheepRL,
    Official,
    R2Dreamer,
    TDMPC2,
)
"""The first that recognises a folder reads it."""

_OTHERS = "For any other trainer, load the model yourself with --model."


class NotARunError(InputError):
    """The folder has none of the files by which a trainer is known, or none yet."""


def run_folder(path: str | Path) -> Path:
    """`path`, which must be a folder that can be listed."""
    folder = Path(path).expanduser()
    with reading(folder):
        if not folder.is_dir():
            fault = "is a file" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {fault}. Pass the folder that the trainer logs to.")
        next(folder.iterdir(), None)
    return folder


def detect(folder: Path, assume: Mapping[str, Any]) -> Trainer:
    """The reader for `folder`."""
    for kind in TRAINERS:
        try:
            trainer = kind.recognise(folder, assume)
        except InputError as error:  # many programs write a config.yaml or a run.json
            if assume or "--model" in str(error):
                raise
            raise InputError(f"{error} {_OTHERS}") from error
        if trainer is not None:
            return trainer
    raise _not_a_run(folder)


def _runs_inside(folder: Path) -> list[str]:
    places = [(depth, kind.mark) for kind in TRAINERS for depth in range(1, kind.depth + 1)]
    return sorted(
        {
            "/".join(path.relative_to(folder).parts[:depth])
            for depth, mark in (*places, (1, "version_*/config.yaml"))
            for path in files(folder, "*/" * depth + mark)
        }
    )


def _not_a_run(folder: Path) -> InputError:
    if inside := _runs_inside(folder):
        listed = ", ".join(inside[:5]) + (", ..." if len(inside) > 5 else "")
        return InputError(f"{folder} is not a run, but holds some ({listed}). Pass those folders.")
    for kind in reversed(TRAINERS):
        if not (weights := files(folder, *kind.checkpoints)):
            continue
        if kind.mark in kind.checkpoints:  # it is known by its weights alone
            return InputError(
                f"{folder} has weights ({weights[0].relative_to(folder)}), but not those of a "
                "supported trainer. Load the model yourself with --model."
            )
        if (folder / kind.mark).is_file():
            return InputError(
                f"{folder / kind.mark} has none of the settings of a supported trainer. "
                "Restore the trainer's own, or load the model yourself with --model."
            )
        return InputError(
            f"{folder} has weights ({weights[0].relative_to(folder)}) but not the trainer's "
            f"{kind.mark}, without which the model cannot be rebuilt. Restore that file, or pass "
            f"the folder that holds it. {_OTHERS}"
        )
    known = ", ".join(f"{kind.title} ({kind.mark})" for kind in TRAINERS)
    return NotARunError(
        f"{folder} is not a training run. Pass the log folder of one of: {known}. {_OTHERS}"
    )
