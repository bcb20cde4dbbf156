"""The audit of one run, from its frames to its verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from worldlemma import __version__
from worldlemma._core.devices import resolve_device
from worldlemma._core.progress import Progress
from worldlemma.audit.calibration import calibrate_checkpoints
from worldlemma.audit.experience import choose_frames, world_region
from worldlemma.audit.findings.diagnosis import diagnose
from worldlemma.audit.findings.rule import Snapshot
from worldlemma.audit.findings.training import Training
from worldlemma.audit.findings.verdict import verdict
from worldlemma.audit.folder import RunSlot
from worldlemma.audit.measures.examination import Method
from worldlemma.audit.measures.paper import PAPER_METRICS
from worldlemma.audit.measuring import Conditions, measure_checkpoints
from worldlemma.audit.options import Options
from worldlemma.audit.results import Audit, CheckpointResult, Measured, Unreadable
from worldlemma.audit.returns import default_reach, learning_curve, return_near
from worldlemma.protocols import Run


def assemble(run: Run, name: str, options: Options, slot: RunSlot, progress: Progress) -> Audit:
    """Measure what the folder lacks, and judge all that it then has."""
    device = resolve_device(options.device)
    frames = choose_frames(run, options, slot.frames_file, slot.key)
    method = Method(options.protocol, options.latent, options.seed, world_region(run, frames))
    conditions = Conditions(frames, method, device)
    found, unreadable = measure_checkpoints(run, slot.key.inputs, conditions, slot.cache, progress)
    history = slot.history.with_newer(found, run.origin)

    if run.returns is not None and not len(run.returns.steps):
        run = replace(run, returns=None)
    steps, reach = [measured.step for measured in history.checkpoints], options.return_window
    if reach is None:
        reach = default_reach(steps, run.returns) if run.returns else 0
    results = [
        CheckpointResult(m, *return_near(m.step, run.returns, reach)) for m in history.checkpoints
    ]
    comparable = [result.measured.source.basis == frames.sha256 for result in results]
    columns = {
        metric: [
            r.column(metric) if same else math.nan
            for r, same in zip(results, comparable, strict=True)
        ]
        for metric in PAPER_METRICS
    }
    earned = [result.column("return") for result in results]
    snapshots = snapshots_of(run, history.checkpoints, own_replay=options.frames is None)
    diagnosis = diagnose(snapshots, nulls=options.latent == "embedding")
    left_out = [Unreadable(str(p), why, _is_newer(p, run, steps[-1])) for p, why in unreadable]
    return Audit(
        name=name,
        verdict=verdict(diagnosis, snapshots[-1].training, stale=any(x.newest for x in left_out)),
        diagnosis=diagnosis,
        checkpoints=results,
        superseded=history.superseded,
        calibrations=calibrate_checkpoints(
            steps, earned, columns, window=options.window, seed=options.seed
        ),
        learning_curve=learning_curve(run.returns) if run.returns else None,
        notes=[
            *run.notes,
            *run.late_notes,
            *frames.notes,
            *(note for measured in found for note in measured.readings.notes),
            *history.notes(frames.sha256),
        ],
        unreadable=left_out,
        provenance={
            "returns": run.returns and {"source": run.returns.source, "window": reach},
            **_provenance(run, options, conditions, slot),
            "origin": history.origin,
        },
    )


def _is_newer(path: Path, run: Run, step: int) -> bool:
    """Whether a checkpoint comes after `step`. If it is too damaged to list, its time tells."""
    steps = {checkpoint.path: checkpoint.step for checkpoint in run.checkpoints}
    if path in steps:
        return steps[path] > step
    with suppress(OSError):
        return path.stat().st_mtime >= run.checkpoints[-1].path.stat().st_mtime
    return False


def snapshots_of(run: Run, checkpoints: Sequence[Measured], *, own_replay: bool) -> list[Snapshot]:
    """The checkpoints as the rules see them. A lone one at step 0 may just lack a number."""
    return [
        Snapshot(
            measured.readings,
            Training(
                step=measured.step,
                updates=0 if measured.step == 0 and checkpoints[1:] else measured.updates,
                settings=run.settings,
                losses=run.losses,
                returns=run.returns,
                played_newest=own_replay and measured.step == run.checkpoints[-1].step,
            ),
            measured.source.basis,
        )
        for measured in checkpoints
    ]


def _provenance(
    run: Run, options: Options, conditions: Conditions, slot: RunSlot
) -> dict[str, object]:
    """What was measured, on which frames and how."""
    return {
        "version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": str(run.path),
        "trainer": run.trainer,
        "task": run.task,
        **asdict(conditions.method),
        "device": str(conditions.device),
        "libraries": {library: version(library) for library in ("torch", "numpy", "scipy")},
        "frames": {
            "count": len(conditions.frames.observations),
            "sha256": conditions.frames.sha256,
            "source": "the run's replay" if options.frames is None else str(options.frames),
            "key": options.frames_key,
            "channels": options.frames_channels,
            "file": slot.frames_file and slot.frames_file.name,
        },
        "inputs": slot.key.inputs,
        "options": slot.key.options,
    }
