"""The audit of one run, from its frames to its verdict."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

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
from worldlemma.audit.history import History
from worldlemma.audit.measures.catalogue import SHAREABLE
from worldlemma.audit.measures.estimate import Estimate, Unmeasured, unmeasured
from worldlemma.audit.measures.examination import Method
from worldlemma.audit.measures.paper import PAPER_METRICS
from worldlemma.audit.measuring import Conditions, measure_checkpoints
from worldlemma.audit.options import Options
from worldlemma.audit.playing.playground import Playground
from worldlemma.audit.results import Audit, CheckpointResult, Measured, Unreadable
from worldlemma.audit.returns import default_reach, learning_curve, return_near
from worldlemma.audit.sharing import Company, Member
from worldlemma.protocols import Run


def with_experience(run: Run, name: str, options: Options, slot: RunSlot) -> Member:
    """The run with its own: from its replay, from the user's file, or from play."""
    playground = None
    if options.env is not None:
        playground = Playground(run, options, resolve_device(options.device))
        run = replace(run, replay=playground)
    return Member(name, run, choose_frames(run, options, slot.frames_file, slot.key), playground)


def assemble(
    member: Member,
    company: Company,
    options: Options,
    slot: RunSlot,
    progress: Progress,
) -> Audit:
    """Measure what the folder lacks, and judge all that it then has."""
    run, frames, playground, shared = member.run, member.own, member.playground, None
    if (pooled := company.pooled) is not None:
        frames, shared = replace(pooled, sample=frames.sample, notes=frames.notes), pooled.sample
    method = Method(options.protocol, options.latent, options.seed, world_region(run, frames))
    conditions = Conditions(frames, method, resolve_device(options.device), shared, playground)
    found, unreadable = measure_checkpoints(run, slot.key.inputs, conditions, slot.cache, progress)
    history = slot.history.with_newer(found, run.origin)
    left_out = [
        Unreadable(str(path), why, _is_newer(path, run, history.checkpoints[-1].step))
        for path, why in unreadable
    ]
    audit = judge(run, member.name, history, conditions, options, left_out)
    notes = [*audit.notes, *company.notes, *(playground.notes if playground else ())]
    provenance = {**audit.provenance, "frames_per_step": member.meaning.frames_per_step}
    return replace(audit, notes=notes, provenance=_filed(provenance, company, slot))


def judge(
    run: Run,
    name: str,
    history: History,
    conditions: Conditions,
    options: Options,
    left_out: Sequence[Unreadable] = (),
) -> Audit:
    """The findings, returns and calibrations of checkpoints that have been measured."""
    frames = conditions.frames
    if run.returns is not None and not len(run.returns.steps):
        run = replace(run, returns=None)
    steps, reach = [measured.step for measured in history.checkpoints], options.return_window
    if reach is None:
        reach = default_reach(steps, run.returns) if run.returns else 0
    results = [
        CheckpointResult(_comparable(m, conditions), *_return(m, run, reach, steps, options))
        for m in history.checkpoints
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
    own_replay = options.frames is None and options.env is None
    snapshots = snapshots_of(run, history.checkpoints, own_replay=own_replay)
    diagnosis = diagnose(snapshots, nulls=options.latent == "embedding")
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
            *(note for measured in history.checkpoints for note in measured.readings.notes),
            *history.notes(frames.sha256),
        ],
        unreadable=left_out,
        configuration=run.configuration
        or {s.name: s.value for s in run.settings.values() if s.value is not None},
        seed=run.seed,
        provenance={
            "returns": run.returns and {"source": run.returns.source, "window": reach},
            **_provenance(run, options, conditions),
            "origin": history.origin,
        },
    )


def _return(
    measured: Measured, run: Run, reach: int, steps: Sequence[int], options: Options
) -> tuple[Estimate | Unmeasured, int]:
    """The logged one. Where the run logs none, the one that was played."""
    if run.returns is None and options.env is not None:
        return measured.readings.figures["real_return"], 0
    return return_near(
        measured.step, run.returns, reach, steps if options.return_window is None else ()
    )


def _comparable(measured: Measured, conditions: Conditions) -> Measured:
    """One whose file is gone cannot be measured on the sample that the runs share now."""
    if measured.source.shared == conditions.shared_digest:
        return measured
    reason = "Its file was gone before the runs shared this experience."
    return replace(measured, shared=unmeasured(reason, *SHAREABLE) if conditions.shared else {})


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
                plans=run.plans,
                played_newest=own_replay and measured.step == run.checkpoints[-1].step,
            ),
            measured.source.basis,
        )
        for measured in checkpoints
    ]


def _provenance(run: Run, options: Options, conditions: Conditions) -> dict[str, object]:
    """What was measured, on which frames and how."""
    source, env = options.frames or "the run's replay", None
    if conditions.playground is not None:
        source, env = "play", {"name": conditions.playground.name, "episodes": options.episodes}
        env["options"] = {name: str(value) for name, value in options.env_options.items()}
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
            "source": str(source),
            "key": options.frames_key,
            "channels": options.frames_channels,
        },
        "environment": env,
    }


def _filed(provenance: Mapping[str, Any], company: Company, slot: RunSlot) -> dict[str, object]:
    """With the files that hold its experience, and the digests by which the folder knows it."""
    own, shared = (file and file.name for file in (slot.frames_file, company.file))
    files = {"file": own}
    if company.pooled is not None:
        files = {"source": "the runs that it is compared with", "file": shared, "own_file": own}
    return {
        **provenance,
        "frames": provenance["frames"] | files,
        "compared_with": list(company.names),
        "inputs": slot.key.inputs,
        "options": slot.key.options,
    }
