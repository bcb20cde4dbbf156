"""Telling which trainer wrote a folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import STORE, Trainer, files
from worldlemma.runs.trainers import dreamer_torch, official
from worldlemma.runs.trainers.sheeprl import SheepRL

_WEIGHTS = (
    *(*official.CHECKPOINTS, "*/agent.pkl"),
    *("checkpoint/*.ckpt", "*/checkpoint/*.ckpt", "checkpoints/step_*.safetensors"),
)


class NotARunError(InputError):
    """The folder has none of the files by which a trainer is known, or none yet."""


def run_folder(path: str | Path) -> Path:
    """`path`, which must be a folder that can be listed."""
    folder = Path(path).expanduser()
    with reading(folder):
        if not folder.exists():
            raise InputError(f"{folder} does not exist. Pass the folder that the trainer logs to.")
        if not folder.is_dir():
            raise InputError(f"{folder} is a file. Pass the folder that the trainer logs to.")
        next(folder.iterdir(), None)
    return folder


def is_native(folder: Path) -> bool:
    """Whether one of worldlemma's own trainers wrote the folder."""
    return (folder / "run.json").is_file()


def detect(folder: Path, assume: Mapping[str, Any]) -> Trainer:
    """The reader for `folder`."""
    if (folder / "latest.pt").is_file() or (folder / "train_eps").is_dir():
        return dreamer_torch.DreamerTorch(folder, assume)
    if (folder / "config.yaml").is_file():
        config = Settings.read(folder / "config.yaml")
        if "algo.name" in config:
            return SheepRL(folder, config, assume)
        if any(setting in config for setting in official.LAYOUTS):
            return official.Official(folder, config, assume)
    if versions := _versions(folder):
        trainer = detect(versions[-1], assume)
        if len(versions) > 1:
            trainer.notes.append(f"Of the {len(versions)} versions, {versions[-1].name} is read.")
        return trainer
    copies = files(folder, "step_*.pt", "snapshots/*.pt") or files(folder / STORE, "*.pt")
    if copies or (files(folder, "metrics.jsonl") and files(folder, *dreamer_torch.CHECKPOINTS)):
        return dreamer_torch.DreamerTorch(folder, assume)
    raise _not_a_run(folder)


def _versions(folder: Path) -> list[Path]:
    """SheepRL's version_N folders in order: those with checkpoints, if any has."""
    found = [path.parent for path in files(folder, "version_*/config.yaml")]
    found = [version for version in found if re.fullmatch(r"version_[0-9]+", version.name)]
    found.sort(key=lambda version: int(version.name.removeprefix("version_")))
    return [version for version in found if files(version, "*/*.ckpt")] or found


def _not_a_run(folder: Path) -> InputError:
    marks = ("config.yaml", "latest.pt", "run.json", "version_*/config.yaml")
    if inside := sorted(
        {p.relative_to(folder).parts[0] for p in files(folder, *(f"*/{m}" for m in marks))}
    ):
        listed = ", ".join(inside[:5]) + (", ..." if len(inside) > 5 else "")
        return InputError(f"{folder} is not a run, but holds some ({listed}). Pass those folders.")
    if weights := files(folder, *_WEIGHTS):
        if (folder / "config.yaml").is_file():
            return InputError(
                f"{folder / 'config.yaml'} has none of the settings of a supported trainer. "
                "Restore the trainer's own, or load the model yourself with --model."
            )
        needed = "run.json" if weights[0].suffix == ".safetensors" else "config.yaml"
        return InputError(
            f"{folder} has weights ({weights[0].relative_to(folder)}) but not the trainer's "
            f"{needed}, without which the model cannot be rebuilt. Restore that file, or pass "
            "the folder that holds it."
        )
    return NotARunError(
        f"{folder} is not a training run. Pass the log folder of DreamerV3 (config.yaml and "
        "ckpt/ or checkpoint.ckpt), dreamerv3-torch (latest.pt), SheepRL (version_0/) or "
        "worldlemma (run.json)."
    )
