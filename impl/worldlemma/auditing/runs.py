"""From run folders to audit.json."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from worldlemma import __version__
from worldlemma._devices import resolve_device
from worldlemma._errors import InputError
from worldlemma._progress import Progress, silent
from worldlemma.audit.calibration import calibrate_checkpoints
from worldlemma.audit.catalogue import METRICS
from worldlemma.audit.checkpoint import Bench, Latent, Method
from worldlemma.audit.encoder import ProtocolName
from worldlemma.audit.findings import diagnose, verdict
from worldlemma.audit.returns import add_return, default_reach
from worldlemma.auditing.experience import choose_frames, frame_files, world_region
from worldlemma.auditing.options import Options, StrPath
from worldlemma.auditing.store import FORMAT, MeasurementStore, code_digest, digest, file_digest
from worldlemma.protocols import Checkpoint, Run
from worldlemma.report import guard_results, write_outputs
from worldlemma.runs import open_run

# Each stage's place in a checkpoint's time, roughly, for the estimate of the time remaining.
_STAGES = {
    "latents": (0.0, 0.3),
    "dependence": (0.3, 0.5),
    "probes": (0.5, 0.75),
    "Jacobian": (0.75, 0.85),
    "symmetry": (0.85, 1.0),
}
_PAPER_STAGES = dict.fromkeys(_STAGES, (0.0, 0.0)) | {
    "probes": (0.0, 0.94),
    "Jacobian": (0.94, 0.94),
    "symmetry": (0.94, 1.0),
}


def audit_run(
    run: Run | StrPath,
    out: StrPath | None = None,
    *,
    frames: StrPath | None = None,
    frame_count: int = 5000,
    protocol: ProtocolName = "fast",
    latent: Latent = "embedding",
    window: tuple[int, int] | None = None,
    return_window: int | None = None,
    seed: int = 0,
    device: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Measure every checkpoint of a run, name its faults and calibrate the paper's bound.

    Args:
        run: From `open_run`, or a run folder.
        out: Where to write report.html, metrics.csv, audit.json and the frame set. Auditing
            into it again measures only what is new or changed. None writes nothing.
        frames: An .npy or .npz file to use in place of the run's replay.
        frame_count: How many frames to sample. The paper uses 5,000.
        protocol: "fast", or "paper" to probe every frame.
        latent: The encoder's "embedding", or the "posterior" probabilities.
        window: The first and last step to calibrate on. Later checkpoints are held out.
        return_window: A checkpoint's return is the mean of those logged within this many steps.
        seed: Seeds the frame set, the probes and the bootstrap.
        device: By default, CUDA when present.
        overwrite: Replace a result in `out` that came from other inputs, and sample new frames.
        progress: Called with a label, the work done and the work in all.

    Returns:
        The content of audit.json (docs/formats.md), with infinities as floats.

    Raises:
        InputError: If no checkpoint can be measured, or there are no frames.
    """
    options = Options(
        frames=frames,
        frame_count=frame_count,
        protocol=protocol,
        latent=latent,
        window=window,
        return_window=return_window,
        seed=seed,
        device=device,
        overwrite=overwrite,
    )
    opened = run if isinstance(run, Run) else open_run(Path(run))
    folder = None if out is None else Path(out).expanduser()
    return audit_runs([opened], folder, options, progress)[0]


def audit_runs(
    runs: Sequence[Run], out: Path | None, options: Options, progress: Progress = silent
) -> list[dict[str, Any]]:
    """Audit several runs into one report."""
    device = resolve_device(options.device)
    given = options.frames_file and file_digest(options.frames_file)
    how = (given, options.frame_count, options.protocol, options.latent, options.seed)
    identities = [digest(run.path.resolve(), run.trainer, *how) for run in runs]
    if len(set(identities)) < len(runs):
        raise InputError("The same run is named twice. Name each once.")
    runs = [_in_order(run) for run in runs]
    files: Sequence[Path | None] = [None] * len(runs)
    if out is not None:
        guard_results(out, identities, overwrite=options.overwrite)
        files = frame_files(out, identities, overwrite=options.overwrite)

    store = MeasurementStore(None if out is None else out / "measurements")
    total, finished, documents = sum(len(run.checkpoints) for run in runs), 0, []
    for run, name, identity, saved in zip(runs, _names(runs), identities, files, strict=True):
        frames = choose_frames(run, options, saved, identity)
        method = Method(options.protocol, options.latent, options.seed, world_region(run, frames))
        bench = Bench(frames, method, device)

        rows, unreadable = [], list(run.unreadable)
        for checkpoint in run.checkpoints:
            label = f"{name}, step {checkpoint.step:,}"
            report = _within(progress, label, finished, total, options.protocol)
            try:
                rows.append(_row(run, checkpoint, bench, store, report))
                progress(label, finished + 1, total)
            except _UnmeasurableError as error:
                unreadable.append((checkpoint.path, str(error)))
            finished += 1
        if not rows:
            raise InputError(_nothing_measured(run, unreadable))

        document: dict[str, Any] = _document(run, name, rows, options) | {
            "unreadable": [{"path": str(path), "reason": reason} for path, reason in unreadable]
        }
        document["provenance"] |= _provenance(run, bench, options) | {"inputs": identity}
        document["provenance"]["frames"]["file"] = saved and saved.name
        document["notes"] += store.note_gone(identity, [row["step"] for row in rows])
        documents.append(document)
    if out is not None:
        write_outputs(documents, out)
    return documents


def _in_order(run: Run) -> Run:
    """The run with its checkpoints sorted, as one built by hand may not have them."""
    checkpoints = sorted(run.checkpoints, key=lambda checkpoint: checkpoint.step)
    for first, second in itertools.pairwise(checkpoints):
        if first.step == second.step:
            raise InputError(f"{first.path} and {second.path} share step {first.step}. Drop one.")
    return dataclasses.replace(run, checkpoints=tuple(checkpoints))


class _UnmeasurableError(Exception):
    """One checkpoint cannot be measured. The others still are."""


def _row(
    run: Run, checkpoint: Checkpoint, bench: Bench, store: MeasurementStore, progress: Progress
) -> dict[str, Any]:
    """One checkpoint's figures. Its model lives only as long as this call."""
    try:
        sha256 = file_digest(checkpoint.path)
        model = checkpoint.load()
        # The same file means another model if the run's settings or its loader's code differ.
        # The notes name a custom loader. A reader's notes change with the log, and are left out.
        architecture = getattr(model, "architecture", None)
        design: tuple[object, ...] = (repr(architecture), __version__)
        if architecture is None or run.trainer == "custom":
            design += (run.notes, checkpoint.step)
        method = dataclasses.astuple(bench.method), bench.device.type, code_digest()
        key = digest(sha256, design, method, bench.frames.sha256)
        stored = store.get(key)
        row = stored or bench.measure(model, progress)
    except InputError as error:
        raise _UnmeasurableError(error) from error
    if stored is None:
        store.put(key, checkpoint.step, row)
    source = {
        "path": os.path.relpath(checkpoint.path, run.path),
        "sha256": sha256,
        "stored_dtype": getattr(model, "stored_dtype", None),
    }
    figures = {name: row[name] for name in METRICS}
    return (
        {"step": checkpoint.step, "return": None, "episodes": 0}
        | figures
        | row
        | {"source": source}
    )


def _document(run: Run, name: str, rows: list[dict[str, Any]], options: Options) -> dict[str, Any]:
    returns = run.returns if run.returns is not None and len(run.returns.steps) else None
    reach = options.return_window
    if reach is None and returns is not None:
        reach = default_reach([row["step"] for row in rows], returns)
    notes, picture = list(run.notes), None
    for row in rows:
        add_return(row, returns, reach)
        notes += row.pop("notes")
        if drawn := row.pop("lee_picture"):
            picture = {"step": row["step"], **drawn}
    findings = diagnose(rows, nulls=options.latent == "embedding")
    return {
        "format": FORMAT,
        "name": name,
        "verdict": verdict(rows, findings),
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "checkpoints": rows,
        **calibrate_checkpoints(rows, window=options.window, seed=options.seed),
        "lee_picture": picture,
        "notes": list(dict.fromkeys(notes)),
        "provenance": {"returns": returns and {"source": returns.source, "window": reach}},
    }


def _provenance(run: Run, bench: Bench, options: Options) -> dict[str, Any]:
    return {
        "version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": str(run.path),
        "trainer": run.trainer,
        "task": run.task,
        **dataclasses.asdict(bench.method),
        "device": str(bench.device),
        "libraries": {name: version(name) for name in ("torch", "numpy", "scipy")},
        "frames": {
            "count": len(bench.frames.observations),
            "sha256": bench.frames.sha256,
            "source": "the run's replay" if options.frames is None else str(options.frames),
        },
    }


def _within(
    progress: Progress, label: str, finished: int, total: int, protocol: ProtocolName
) -> Progress:
    """Report one checkpoint's stages as part of the whole audit."""
    stages = _STAGES if protocol == "fast" else _PAPER_STAGES

    def report(stage: str, done: float, stage_total: float) -> None:
        start, end = stages[stage]
        progress(f"{label}: {stage}", finished + start + (end - start) * done / stage_total, total)

    return report


def _names(runs: Sequence[Run]) -> list[str]:
    """The shortest endings of the runs' paths that tell them apart."""
    paths = [run.path.resolve().parts for run in runs]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            break
    return names


def _nothing_measured(run: Run, unreadable: list[tuple[Path, str]]) -> str:
    if not unreadable:
        return f"{run.path} has no checkpoint yet. Wait for the trainer to save one."
    path, reason = unreadable[-1]
    where = "" if path.name in reason else f"{path}: "
    return f"No checkpoint of {run.path} can be audited. {where}{reason}"
