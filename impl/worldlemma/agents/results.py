"""What a finished run achieved, stored as result.json in its folder."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from worldlemma._core.errors import InputError
from worldlemma._core.settings import config_from_json
from worldlemma._core.storage import read_json, write_json
from worldlemma.agents.settings import TrainConfig

_FILE, _FORMAT = "result.json", 1


@dataclass(frozen=True)
class Evaluation:
    """The policy's mean action, tried on noisy observations after `step` steps of training."""

    step: int
    returns: tuple[float, ...]
    """The clean return of each episode."""
    collapse: str | None = None
    """How the learned representation had collapsed, if it had."""

    @property
    def mean(self) -> float:
        return fmean(self.returns)


@dataclass(frozen=True)
class TrainResult:
    """A finished run."""

    config: TrainConfig
    evaluations: tuple[Evaluation, ...]
    cpu_seconds: float
    """Process time of training and evaluation, summed over any interruptions."""

    @property
    def steps(self) -> tuple[int, ...]:
        """The step of each evaluation."""
        return tuple(evaluation.step for evaluation in self.evaluations)

    @property
    def returns(self) -> tuple[float, ...]:
        """The mean clean return of each evaluation."""
        return tuple(evaluation.mean for evaluation in self.evaluations)


def write_result(folder: Path, result: TrainResult) -> None:
    """Store `result` in its run folder."""
    write_json(folder / _FILE, {"format": _FORMAT, **dataclasses.asdict(result)})


def read_result(folder: str | Path) -> TrainResult:
    """What `train` last returned for this run folder."""
    path = Path(folder) / _FILE
    if not path.exists():
        raise InputError(f"{folder} holds no finished run. Train there, or let the run finish.")
    stored = read_json(path, newest_format=_FORMAT)
    del stored["format"]
    try:
        return config_from_json(TrainResult, stored)
    except InputError as error:
        raise InputError(f"{path} is damaged. Train again to rewrite it. {error}") from error
