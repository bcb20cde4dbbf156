"""Runs of any other model, whose checkpoints the user's own function loads."""

from __future__ import annotations

import importlib
import re
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.wording import counted, parse_number
from worldlemma.audit.cache import file_digest
from worldlemma.protocols import Checkpoint, Run

_NOT_WEIGHTS = {".csv", ".json", ".jsonl", ".log", ".md", ".png", ".py", ".txt", ".yaml", ".yml"}
# What trainers save beside a model, under the same step.
_BESIDE = re.compile(
    r"(?<![a-z])(vec_?normalize|(replay_?)?buffer|replay|optim(i[sz]ers?)?|scheduler|rng|"
    r"(obs_?)?rms|stats|statistics)(?![a-z])"
)
# 50000, 50_000, 50k, 1.5M or 1e6. A fraction counts only with a multiplier.
_NUMBER = r"\d+(?:\.\d+)?(?:[km]|e\+?0?\d)(?![a-z\d])|\d{1,3}(?:[_,]\d{3})*[_,]000(?!\d)|\d+"


def open_custom(path: Path, loader: str) -> Run:
    """A run of one checkpoint file, or of the files in a folder that have a step in their name.

    Args:
        path: The file or the folder. The step is the number after "step" in a file's name, or
            else the last.
        loader: `FILE.py:FUNCTION` or `MODULE:FUNCTION`. The function takes a checkpoint's path
            and returns a torch callable, a `protocols.Encoder` or a `protocols.SequenceModel`.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a checkpoint file or a folder of them.")
    load, source = import_function(loader, "--model", "(path) to return the model")
    try:
        files = [path] if path.is_file() else sorted(filter(_may_hold_weights, path.iterdir()))
    except OSError as error:
        raise InputError(f"Cannot list {path}: {error.strerror}. Check its permissions.") from error
    # A word that every name has is the run's own.
    words = {file: {match[0] for match in _BESIDE.finditer(file.stem.lower())} for file in files}
    beside = [file for file in files if any(words[file] > other for other in words.values())]
    steps: dict[int, Path] = {}
    for file in sorted(set(files) - set(beside)):
        step = _step(file.stem)
        if step in steps:
            raise InputError(
                f"{steps[step]} and {file} both read as step {step}. Rename one, or give a folder "
                "with one file for each step; your function may open others."
            )
        steps[step] = file
    if not steps:
        raise InputError(f"{path} has no file with a step in its name, such as model_5000.pt.")
    checkpoints = (
        Checkpoint(step, file, partial(_call, load, loader, file))
        for step, file in sorted(steps.items())
    )
    sha256 = file_digest(source)
    notes = [f"Models come from {loader} (source SHA-256 {sha256[:12]})."]
    if 0 in steps and not re.search(r"\d", steps[0].stem):
        notes.append(f"{steps[0].name} has no step in its name, and is shown as step 0.")
    if beside:
        notes.append(
            f"Left out {counted(len(beside), 'file')} beside the models, such as "
            f"{beside[0].name}. If a model needs normalised observations, the loader must do that."
        )
    fingerprint = f"{sha256}:{loader.rpartition(':')[2]}"
    return Run(path, "custom", tuple(checkpoints), notes=tuple(notes), fingerprint=fingerprint)


def _step(name: str) -> int:
    """The step in a name such as model_50k or epoch=3-step=500-v1; 0 if there is none."""
    lower = name.lower()
    numbers = re.findall(rf"steps?[-_= ]?({_NUMBER})", lower) or re.findall(_NUMBER, lower)
    return int(parse_number(numbers[-1].replace(",", "")) or 0) if numbers else 0


def _may_hold_weights(file: Path) -> bool:
    hidden = file.name.startswith((".", "events.out."))
    return not hidden and file.suffix not in _NOT_WEIGHTS and bool(re.search(r"\d", file.stem))


def import_function(loader: str, option: str, task: str) -> tuple[Callable[..., Any], Path]:
    """The function that `option` names, and the file that defines it."""
    where, _, name = loader.rpartition(":")
    if not where or not name:
        raise InputError(f"{option} is {loader!r}. Write it as FILE.py:FUNCTION.")
    is_file = where.endswith(".py")
    # As when Python runs a script, the code can import what lies beside it.
    sys.path.append(str(Path(where).resolve().parent if is_file else Path.cwd()))
    try:
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    except Exception as error:
        raise InputError(f"Cannot import {where}: {type(error).__name__}: {error}") from error
    with suppress(KeyError):
        if callable(names[name]):
            return names[name], Path(names["__file__"])
    raise InputError(f"{where} has no function {name}. Define {name}{task}.")


def _call(load: Callable[[Path], Any], loader: str, file: Path) -> Any:
    try:
        return load(file)
    except Exception as error:
        raise InputError(f"{loader} failed on {file}: {type(error).__name__}: {error}") from error
