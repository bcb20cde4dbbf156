"""Measuring healthy checkpoints, and damaged copies of some of them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from experiments.faults.planting import FAULTS, STRENGTHS, plant
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress
from worldlemma.audit.checkpoint import Bench, Method
from worldlemma.audit.experience import world_region
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.store import MeasurementStore, code_digest, digest, file_digest
from worldlemma.protocols import Checkpoint, Run

FRAMES = 512
Row = dict[str, Any]


def measure_run(
    run: Run, damaged: int, cache: Path, device: torch.device, progress: Progress
) -> list[Row]:
    """A row for every checkpoint as it is, and for every fault in `damaged` of them.

    The damaged checkpoints are spread evenly, and end with the last.
    """
    if run.replay is None:
        raise InputError(f"{run.path} has no replay. The study needs runs that kept theirs.")
    frames = FrameSet.sample(run.replay, FRAMES, 0, scattered=True)
    bench = Bench(frames, Method(region=world_region(run, frames)), device)
    store, cases, rows = MeasurementStore(cache), list(_cases(run, damaged)), []
    planting = file_digest(Path(__file__).with_name("planting.py"))
    for done, (checkpoint, fault, strength) in enumerate(cases):
        progress(run.path.name, done, len(cases))
        damage = fault and (fault, strength, planting)
        key = digest(file_digest(checkpoint.path), frames.sha256, code_digest(), damage)
        if (row := store.get(key)) is None:
            model = checkpoint.load()
            row = bench.measure(plant(model, fault, strength) if fault else model)
            store.put(key, checkpoint.step, row)
        rows.append({"step": checkpoint.step, "fault": fault, "strength": strength, **row})
    return rows


def _cases(run: Run, damaged: int) -> Iterator[tuple[Checkpoint, str, str]]:
    count = len(run.checkpoints)
    yield from ((checkpoint, "", "") for checkpoint in run.checkpoints)
    for index in sorted({(count * (k + 1) - 1) // damaged for k in range(damaged)}):
        for strength in reversed(STRENGTHS):
            yield from ((run.checkpoints[index], fault, strength) for fault in FAULTS)
