"""What a sweep's folder knows of each job.

    train/NAME/, audit/NAME/    what `worldlemma train` or `worldlemma audit` would write
    jobs/KIND/NAME.json         the job's settings, state, gate records and summary
    jobs/KIND/NAME.log          its output, from every attempt

The sweep writes a record before it starts the job. After that only the job writes it.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from worldlemma._core.errors import InputError
from worldlemma._core.settings import flatten_config
from worldlemma._core.storage import read_json, write_json
from worldlemma.agents.continuing import is_format_1
from worldlemma.sweep.grid import Job
from worldlemma.sweep.kinds import KINDS

FORMAT = 1
State = Literal["new", "started", "failed", "finished"]


@dataclass
class Record:
    """A job's orders, and how far it has got."""

    kind: str
    settings: dict[str, Any]
    device: str | None = None
    skip_properties: bool = False
    state: State = "new"
    progress: float = 0.0
    error: str | None = None
    gates: list[dict[str, Any]] = field(default_factory=list)
    """Each different gate record that an attempt started under."""
    result: dict[str, Any] | None = None


def record_path(out: Path, name: str) -> Path:
    """Where the job of this name is recorded."""
    return out / "jobs" / f"{name}.json"


def log_path(out: Path, name: str) -> Path:
    """Where its output goes."""
    return out / "jobs" / f"{name}.log"


def write_record(out: Path, name: str, record: Record) -> None:
    """Replace the job's record."""
    write_json(record_path(out, name), {"format": FORMAT, **dataclasses.asdict(record)})


def read_record(out: Path, name: str) -> Record:
    """The job's record, which must exist."""
    path = record_path(out, name)
    stored = read_json(path, newest_format=FORMAT)
    del stored["format"]
    try:
        return Record(**stored)
    except TypeError as error:
        raise InputError(f"{path} is damaged. Remove it, and the job will be redone.") from error


def current_record(out: Path, job: Job) -> Record:
    """The job's record, no longer finished if it must now do more, such as train for longer.

    Raises:
        InputError: If work was done under this name with settings that cannot change.
    """
    wanted = Record(job.kind, dict(job.settings))
    if not record_path(out, job.name).exists():
        return wanted
    record = read_record(out, job.name)
    if job.kind == "train" and record.gates and is_format_1(record.settings):
        # A job's name holds every other setting that was given, so what differs is the presets'.
        given = {key: job.settings[key] for key in KINDS[job.kind].may_change}
        wanted.settings = record.settings | given
    before, now = flatten_config(record.settings), flatten_config(wanted.settings)
    # A setting that only one side has was added or dropped by a later release.
    changed = {key for key in before.keys() & now.keys() if before[key] != now[key]} - {"threads"}
    if record.gates and (fixed := sorted(changed - set(KINDS[job.kind].may_change))):
        differences = ", ".join(f"{key}={before[key]} (not {now[key]})" for key in fixed)
        raise InputError(
            f"{out} holds {job.name} with {differences}. "
            "Use those settings, or choose another folder."
        )
    record.settings = wanted.settings
    if changed and record.state == "finished":
        record.state, record.result = "started", None
    return record
