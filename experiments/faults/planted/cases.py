"""Measuring healthy checkpoints, and damaged copies of some of them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from experiments.faults.planted.planting import FAULTS, STRENGTHS, plant
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress
from worldlemma.audit.assembly import snapshots_of
from worldlemma.audit.cache import MeasurementCache, code_digest, digest, file_digest
from worldlemma.audit.experience import world_region
from worldlemma.audit.findings.rule import Snapshot
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.catalogue import measure_agent
from worldlemma.audit.measures.examination import Method
from worldlemma.audit.measuring import Conditions
from worldlemma.audit.results import Measured, Source
from worldlemma.protocols import Checkpoint, Run

FRAMES = 512


class PlantedCase(NamedTuple):
    """A checkpoint with a fault at some strength, or with "" for both."""

    fault: str
    strength: str
    snapshot: Snapshot


def measure_run(
    run: Run, damaged: int, cache: Path, device: torch.device, progress: Progress
) -> list[PlantedCase]:
    """A row for every checkpoint as it is, and for every fault in `damaged` of them.

    The damaged checkpoints are spread evenly, and end with the last.
    """
    if run.replay is None:
        raise InputError(f"{run.path} has no replay. The study needs runs that kept theirs.")
    frames = FrameSet.draw(run.replay, FRAMES, 0, scattered=True).with_sample(run.replay, FRAMES, 0)
    conditions = Conditions(frames, Method(region=world_region(run, frames)), device)
    store, cases, rows = MeasurementCache(cache), list(_cases(run, damaged)), []
    planting = file_digest(Path(__file__).with_name("planting.py"))
    for done, (checkpoint, fault, strength) in enumerate(cases):
        progress(run.path.name, done, len(cases))
        damage = fault and (fault, strength, planting)
        key = digest(file_digest(checkpoint.path), frames.sha256, code_digest(), damage)
        if (measured := store.get(key)) is None:
            model = checkpoint.load()
            examination = conditions.examine(plant(model, fault, strength) if fault else model)
            source = Source(checkpoint.path.name, key, None, frames.sha256)
            measured = Measured(
                checkpoint.step, checkpoint.updates, measure_agent(examination), source
            )
            store.put(key, measured)
        (snapshot,) = snapshots_of(run, [measured], own_replay=False)
        rows.append(PlantedCase(fault, strength, snapshot))
    return rows


def _cases(run: Run, damaged: int) -> Iterator[tuple[Checkpoint, str, str]]:
    count = len(run.checkpoints)
    yield from ((checkpoint, "", "") for checkpoint in run.checkpoints)
    for index in sorted({(count * (k + 1) - 1) // damaged for k in range(damaged)}):
        for strength in reversed(STRENGTHS):
            yield from ((run.checkpoints[index], fault, strength) for fault in FAULTS)
