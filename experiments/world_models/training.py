"""The study's first stage: training, with a record of the gate under which each run was made."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from worldlemma._core.progress import Progress
from worldlemma._core.storage import read_json, write_json
from worldlemma.dreamer.config import DreamerConfig
from worldlemma.dreamer.training import train

_RECORD = "gate.json"


def train_run(
    config: DreamerConfig,
    folder: Path,
    gate: dict[str, Any],
    device: str | None,
    progress: Progress,
) -> None:
    """Start or continue a run. A finished one is only checked against `config`."""
    earlier = gate_records(folder)
    unrecorded = gate not in earlier

    def record_then_report(label: str, done: float, total: float) -> None:
        nonlocal unrecorded
        if unrecorded:  # only now is it certain that this source trains the run
            write_json(folder / _RECORD, {"format": 1, "stretches": [*earlier, gate]})
            unrecorded = False
        progress(f"training {folder.name}", done, total)

    train(replace(config, device=device), folder, record_then_report)


def gate_records(folder: Path) -> list[dict[str, Any]]:
    """The gate's record for each source that trained the run. Empty if it was trained by hand."""
    path = folder / _RECORD
    return list(read_json(path, newest_format=1)["stretches"]) if path.exists() else []
