"""The study's result files: checkpoints.csv has every measurement, and study.json the rest."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from experiments.world_models.prediction import Array
from worldlemma._core.errors import InputError
from worldlemma._core.storage import read_json, write_file, write_json
from worldlemma.audit.calibration import Calibration, CalibrationError, calibrate
from worldlemma.audit.measures.paper import CORRECTED_CHANNELS, PAPER_METRICS, PRINTED_CHANNELS
from worldlemma.tables import read_table, write_table

FORMAT = 1
TRACKS = {"as printed": PRINTED_CHANNELS, "corrected": CORRECTED_CHANNELS}

_SUMMARY, _TABLE = "study.json", "checkpoints.csv"
_COLUMNS = ("step", "return", "episodes", *PAPER_METRICS)


@dataclass(frozen=True)
class RunResult:
    """One run's trained checkpoints that have a return, in step order."""

    columns: dict[str, Array]
    """NaN where a value was not measured."""
    window: tuple[int, int]
    training: dict[str, Any]

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    @cached_property
    def calibrations(self) -> dict[str, Calibration]:
        """By track, leaving out one that cannot be calibrated, as when returns are flat."""
        found = {}
        for track, names in TRACKS.items():
            channels = {name: self[name] for name in names}
            try:
                found[track] = calibrate(self["step"], self["return"], channels, window=self.window)
            except CalibrationError:
                continue
        return found


@dataclass(frozen=True)
class ArmResult:
    """The runs of one configuration."""

    name: str
    config: dict[str, Any]
    control_of: str | None
    floor: dict[str, Any]
    """What a random policy earns."""
    lee_picture: dict[str, Any] | None
    runs: list[RunResult]

    @property
    def title(self) -> str:
        return self.name.capitalize()

    def calibrations(self, track: str) -> list[Calibration]:
        return [run.calibrations[track] for run in self.runs if track in run.calibrations]


@dataclass(frozen=True)
class Results:
    """A whole study."""

    summary: dict[str, Any]
    arms: list[ArmResult]
    digest: str
    """Of both files."""

    @property
    def main_arms(self) -> list[ArmResult]:
        """Those trained without a penalty."""
        return [arm for arm in self.arms if arm.control_of is None]

    @property
    def control_arms(self) -> list[ArmResult]:
        """The arm that has TC controls, cut to the seeds that they share, and then those."""
        controls = [arm for arm in self.arms if arm.control_of]
        base = next(arm for arm in self.arms if arm.name == controls[0].control_of)
        shared = base.runs[: len(controls[0].runs)]
        return [ArmResult(base.name, base.config, None, base.floor, None, shared), *controls]


def write_results(out: Path, summary: dict[str, Any], rows: dict[str, list[Any]]) -> None:
    """Write the summary, and each run's audited checkpoints to six significant figures."""

    def cell(name: str, value: Any) -> Any:
        exact = value is None or name in ("step", "episodes")
        return value if exact else float(f"{float(value):.6g}")

    table = [
        [run, *(cell(name, row.get(name)) for name in _COLUMNS)]
        for run, checkpoints in rows.items()
        for row in checkpoints
    ]
    write_table(out / _TABLE, ["run", *_COLUMNS], table)
    write_json(out / _SUMMARY, {"format": FORMAT, **summary})


def read_results(folder: Path) -> Results:
    """Read what `write_results` wrote."""
    if not ((folder / _SUMMARY).is_file() and (folder / _TABLE).is_file()):
        raise InputError(f"{folder} lacks {_SUMMARY} or {_TABLE}. Make them with `run`.")
    summary = read_json(folder / _SUMMARY, newest_format=FORMAT)
    texts = [(folder / name).read_text("utf-8-sig", "replace") for name in (_SUMMARY, _TABLE)]
    table = read_table(folder / _TABLE)
    names = np.array(table.labels(table.find("run")))
    # A measure that is newer than the study has no column.
    values = {key: np.full(len(names), np.nan) for key in _COLUMNS}
    present = [key for key in _COLUMNS if key in table.names or key in ("step", "return")]
    values |= {key: table.numbers(table.find(key)) for key in present}
    usable = (values["step"] > 0) & ~np.isnan(values["return"])

    def columns(run: str) -> dict[str, Array]:
        return {key: column[usable & (names == run)] for key, column in values.items()}

    arms = [
        ArmResult(
            name=arm["name"],
            config=arm["config"],
            control_of=arm["control_of"],
            floor=summary["floors"][arm["config"]["env"]],
            lee_picture=arm["lee_picture"],
            runs=[RunResult(columns(k), tuple(arm["window"]), v) for k, v in arm["runs"].items()],
        )
        for arm in summary["arms"]
    ]
    return Results(summary, arms, hashlib.sha256("".join(texts).encode()).hexdigest()[:12])


def copy_results(source: Path, target: Path) -> None:
    """Copy the result files, once they have been found readable."""
    read_results(source)
    for name in (_SUMMARY, _TABLE):
        write_file(target / name, (source / name).read_bytes())
