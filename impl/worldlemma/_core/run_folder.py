"""The folder that worldlemma's trainers write. docs/reference/formats.md describes it."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from worldlemma import __version__
from worldlemma._core.errors import InputError
from worldlemma._core.events import EVENTS, append_scalars
from worldlemma._core.json_lines import read_rows
from worldlemma._core.settings import config_from_json, flatten_config
from worldlemma._core.storage import (
    atomic_path,
    explain_write_errors,
    holding,
    read_json,
    strict_json,
    write_json,
)
from worldlemma._core.tensors import read_state, write_checkpoint, write_state

FORMAT = 1
RETURN_KEY = "episode/return"
"""The key under which a trainer logs the return of each training episode."""
EVALUATION_KEY = "evaluation/return"
"""The key of each evaluation's mean return, if the trainer evaluates."""

DESCRIPTION = "run.json"
METRICS = "metrics.jsonl"
CURVE = "learning_curve.png"
_STATE = "resume.safetensors"
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, BadZipFile, zlib.error)


def read_description(folder: Path) -> dict[str, Any]:
    """The contents of a run folder's run.json."""
    path = folder / DESCRIPTION
    description = read_json(path, newest_format=FORMAT)
    for key, kind in (("trainer", str), ("task", str), ("config", dict)):
        if not isinstance(description.get(key), kind):
            raise InputError(f"{path} does not record the run's {key}. Restore it from a copy.")
    return description


def checkpoint_path(folder: Path, step: int) -> Path:
    """Where the checkpoint of `step` belongs."""
    return folder / "checkpoints" / f"step_{step:09d}.safetensors"


def chunk_path(folder: Path, index: int) -> Path:
    """Where the replay chunk numbered `index` belongs."""
    return folder / "replay" / f"chunk_{index:06d}.npz"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """The checkpoint files by step, in order."""
    return _numbered(folder / "checkpoints", r"step_(\d+)\.safetensors")


def list_chunks(folder: Path) -> dict[int, Path]:
    """The replay files by number, in order."""
    return _numbered(folder / "replay", r"chunk_(\d+)\.npz")


def read_chunk(path: Path) -> dict[str, NDArray[Any]]:
    """The rows of one replay chunk."""
    try:
        with path.open("rb") as file, np.load(file) as chunk:
            return dict(chunk)
    except _DAMAGE as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it to continue.") from error


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


class RunFolder:
    """A run being written, as a context manager that holds the folder against other trainers.

    Entering creates the folder, or reopens it and discards whatever was written after the last
    `save_state`, so that logs, replay and checkpoints all describe one history.

    Args:
        path: A new or empty folder, or this same run's.
        trainer: The name under which `open_run` finds the loader of the checkpoints.
        task: The environment's name.
        config: A dataclass. A folder made with another configuration is refused.
        may_change: Settings that may differ when the run continues, such as its length.
        details: JSON data that the loader needs besides `config`, such as the spaces' sizes.

    Attributes:
        step: The step of the last `save_state`; 0 in a new run.
        state: What that call was given, as read on entry; None in a new run.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        trainer: str,
        task: str,
        config: Any,
        may_change: Collection[str] = ("steps",),
        details: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = Path(path)
        self.step = 0
        self.state: Any = None
        self._chunks = 0
        self._kind, self._may_change = type(config), may_change
        self._description = {
            "format": FORMAT,
            "version": __version__,
            "trainer": trainer,
            "task": task,
            "config": strict_json(dataclasses.asdict(config)),
            "details": strict_json(details or {}),
        }

    def __enter__(self) -> Self:
        self._refuse_other_contents()
        with ExitStack() as stack:
            busy = f"Another process is training in {self.path}."
            stack.enter_context(holding(self.path / ".lock", busy))
            if not (self.path / DESCRIPTION).exists():
                self.save_state(0, None)
            self._return_to_saved_state()
            write_json(self.path / DESCRIPTION, self._description)
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Append one row to both logs. Log each episode's return under `RETURN_KEY`."""
        numbers = {name: float(value) for name, value in values.items()}
        with explain_write_errors(self.path / METRICS):
            with (self.path / METRICS).open("a") as rows:
                rows.write(json.dumps(strict_json({"step": step, **numbers})) + "\n")
            append_scalars(self.path / EVENTS, step, numbers)

    def save_checkpoint(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        """Keep the weights of `step`. Later checkpoints never replace them."""
        write_checkpoint(checkpoint_path(self.path, step), tensors, {"step": str(step)})

    def add_replay(self, rows: Mapping[str, NDArray[Any]]) -> None:
        """Store the next T rows of experience, one row for each observation.

        The auditor reads `observation` (T, H, W, C) uint8 or (T, D) float32; `action` (T, A),
        which led to that observation; `reward` (T,), which arrived with it; and `is_first` (T,).
        Other arrays are stored for the trainer alone.
        """
        with atomic_path(chunk_path(self.path, self._chunks)) as partial:
            np.savez_compressed(partial, allow_pickle=False, **rows)
        self._chunks += 1

    def replay(self) -> Iterator[dict[str, NDArray[Any]]]:
        """What `add_replay` was given, in order."""
        for index in range(self._chunks):
            yield read_chunk(chunk_path(self.path, index))

    def save_state(self, step: int, state: Any) -> None:
        """Mark the point from which an interrupted run continues.

        Call it after the `save_checkpoint` and `add_replay` of that step. `state` is any nesting
        of dicts, lists and tuples around tensors, arrays, numbers, strings and None: the
        `state_dict` of a module or an optimiser, or a NumPy generator's `bit_generator.state`.
        """
        logs = [self.path / name for name in (METRICS, EVENTS)]
        sizes = [log.stat().st_size if log.exists() else 0 for log in logs]
        mark = {"step": step, "chunks": self._chunks, "log_sizes": sizes, "state": state}
        write_state(self.path / _STATE, mark)
        self.step = step

    def plot(self, title: str | None = None) -> Path:
        """Draw the returns logged so far, and give the picture's path."""
        from worldlemma._core.learning_curve import plot_learning_curve

        log = self.path / METRICS
        rows = list(read_rows(log)) if log.exists() else []
        episodes, evaluations = (
            [(row["step"], row[key]) for row in rows if key in row]
            for key in (RETURN_KEY, EVALUATION_KEY)
        )
        picture = self.path / CURVE
        title = title or f"{self._description['trainer']} on {self._description['task']}"
        plot_learning_curve(picture, episodes, evaluations, title)
        return picture

    def _refuse_other_contents(self) -> None:
        if not (self.path / DESCRIPTION).exists():
            # A gated experiment writes its record before the trainer starts.
            ours = (_STATE, "gate.json")
            if any(path.name not in ours for path in self.path.glob("[!.]*")):
                raise InputError(f"{self.path} holds other files. Choose a new or empty folder.")
            return
        earlier = read_description(self.path)
        if earlier["trainer"] == self._description["trainer"]:
            # A setting that a later release added had its default.
            config = config_from_json(self._kind, earlier["config"])
            earlier["config"] = strict_json(dataclasses.asdict(config))
        stored, wanted = (
            {"trainer": description["trainer"], **flatten_config(description["config"])}
            for description in (earlier, self._description)
        )
        differences = [
            f"{key}={stored[key]} (not {wanted[key]})"
            for key in stored
            if key in wanted and stored[key] != wanted[key] and key not in self._may_change
        ]
        if differences:
            raise InputError(
                f"{self.path} holds a run with {', '.join(differences)}. "
                "Use its settings to continue it, or choose another folder."
            )
        if not (self.path / _STATE).exists():
            raise InputError(f"{self.path} has no {_STATE} to continue from. Choose a new folder.")

    def _return_to_saved_state(self) -> None:
        try:
            mark = read_state(self.path / _STATE)
        except InputError as error:
            raise InputError(
                f"{error} Without one, train in a new folder. Nothing here was changed, and the "
                "checkpoints can still be audited."
            ) from error
        if not (isinstance(mark, dict) and mark.keys() >= {"step", "state", "chunks", "log_sizes"}):
            raise InputError(f"{self.path / _STATE} is not a run's state. Restore it from a copy.")
        self.step, self.state, self._chunks = mark["step"], mark["state"], mark["chunks"]
        if self.step > (steps := self._description["config"].get("steps", self.step)):
            raise InputError(
                f"{self.path} already has {self.step} steps, which is more than steps={steps}. "
                "Ask for at least as many, or choose another folder."
            )
        later = [path for step, path in list_checkpoints(self.path).items() if step > self.step]
        if len(later) > 1:  # an interruption leaves one at most
            raise InputError(
                f"{self.path / _STATE} is from step {self.step}, and going on from there would "
                f"replace {len(later)} later checkpoints. Restore a newer copy of it, or first "
                f"move {later[0].name} and those after it out of the folder."
            )
        later += [path for index, path in list_chunks(self.path).items() if index >= self._chunks]
        with explain_write_errors(self.path):
            for path in [*later, *self.path.rglob(".*.partial.*")]:
                path.unlink()
            for name, size in zip((METRICS, EVENTS), mark["log_sizes"], strict=True):
                log = self.path / name
                if log.exists() and log.stat().st_size > size:
                    os.truncate(log, size)
            _end_last_line(self.path / METRICS)


def _end_last_line(log: Path) -> None:
    """Keep the next row off a line whose end was lost, as in a power cut."""
    if log.exists() and log.stat().st_size:
        with log.open("rb+") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")
