"""From run folders to audit.json."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from worldlemma import __version__
from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.cache import MeasurementCache
from worldlemma.audit.calibration import calibrate_checkpoints
from worldlemma.audit.experience import choose_frames, frame_files, world_region
from worldlemma.audit.findings import diagnose, verdict
from worldlemma.audit.findings.rule import Snapshot
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.encoder import ProtocolName
from worldlemma.audit.measures.examination import Latent, Method
from worldlemma.audit.measuring import Conditions, measure_checkpoints
from worldlemma.audit.options import Options, StrPath
from worldlemma.audit.recognition import RunKey, recognise
from worldlemma.audit.report import guard_results, write_outputs
from worldlemma.audit.results import Audit, CheckpointResult
from worldlemma.audit.returns import default_reach, return_near
from worldlemma.protocols import Run
from worldlemma.runs import open_run


def audit_run(
    run: Run | StrPath,
    out: StrPath | None = None,
    *,
    frames: StrPath | None = None,
    frames_key: str | None = None,
    frames_channels: Literal["first", "last"] | None = None,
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
        frames_key: The array of frames in that file, if it has several.
        frames_channels: Whether their colour axis is "first" or "last", if the shape leaves doubt.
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
        The content of audit.json (docs/reference/formats.md), with infinities as floats.

    Raises:
        InputError: If no checkpoint can be measured, or there are no frames.
    """
    options = Options(
        frames=frames,
        frames_key=frames_key,
        frames_channels=frames_channels,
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
    runs = [_in_order(run) for run in runs]
    keys = recognise(runs, options, out)
    files: Sequence[Path | None] = [None] * len(runs)
    if out is not None:
        known = [name for key in keys for name in key.names]
        guard_results(out, known, overwrite=options.overwrite)
        files = frame_files(out, keys, overwrite=options.overwrite)

    cache = MeasurementCache(None if out is None else out / "measurements")
    sizes, documents = [len(run.checkpoints) for run in runs], []
    for place, (run, name) in enumerate(zip(runs, _names(runs), strict=True)):
        report = _within(progress, name, sum(sizes[:place]), sum(sizes))
        audit = _audit(run, name, options, keys[place], files[place], cache, report)
        documents.append(audit.to_json())
    if out is not None:
        write_outputs(documents, out)
    return documents


def _audit(
    run: Run,
    name: str,
    options: Options,
    key: RunKey,
    saved: Path | None,
    cache: MeasurementCache,
    progress: Progress,
) -> Audit:
    """Audit one run. `saved` is the file of its frames."""
    device = resolve_device(options.device)
    frames = choose_frames(run, options, saved, key)
    method = Method(options.protocol, options.latent, options.seed, world_region(run, frames))
    measured, unreadable = measure_checkpoints(
        run, Conditions(frames, method, device), cache, progress
    )
    steps = [checkpoint.step for checkpoint in measured]
    returns = run.returns if run.returns is not None and len(run.returns.steps) else None
    reach = options.return_window
    if reach is None:
        reach = default_reach(steps, returns) if returns else 0
    results = [CheckpointResult(m, *return_near(m.step, returns, reach)) for m in measured]
    snapshots = [Snapshot.of(m.step, m.readings) for m in measured]
    findings = diagnose(snapshots, nulls=options.latent == "embedding")
    columns = {name: [result.column(name) for result in results] for name in METRICS}
    earned = [result.column("return") for result in results]
    return Audit(
        name=name,
        verdict=verdict(snapshots, findings),
        findings=findings,
        checkpoints=results,
        calibrations=calibrate_checkpoints(
            steps, earned, columns, window=options.window, seed=options.seed
        ),
        notes=[
            *run.notes,
            *(note for m in measured for note in m.readings.notes),
            *cache.note_gone(key.names, steps),
        ],
        unreadable=[(str(path), reason) for path, reason in unreadable],
        provenance={
            "returns": returns and {"source": returns.source, "window": reach},
            "version": __version__,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "run": str(run.path),
            "trainer": run.trainer,
            "task": run.task,
            **dataclasses.asdict(method),
            "device": str(device),
            "libraries": {library: version(library) for library in ("torch", "numpy", "scipy")},
            "frames": {
                "count": len(frames.observations),
                "sha256": frames.sha256,
                "source": "the run's replay" if options.frames is None else str(options.frames),
                "key": options.frames_key,
                "channels": options.frames_channels,
                "file": saved and saved.name,
            },
            "inputs": key.inputs,
            "options": key.options,
        },
    )


def _in_order(run: Run) -> Run:
    """The run with its checkpoints sorted, as one built by hand may not have them."""
    checkpoints = sorted(run.checkpoints, key=lambda checkpoint: checkpoint.step)
    for first, second in itertools.pairwise(checkpoints):
        if first.step == second.step:
            raise InputError(f"{first.path} and {second.path} share step {first.step}. Drop one.")
    return dataclasses.replace(run, checkpoints=tuple(checkpoints))


def _within(progress: Progress, name: str, before: int, total: int) -> Progress:
    """Report one run's checkpoints as part of the whole audit."""
    return lambda label, done, _count: progress(f"{name}, {label}", before + done, total)


def _names(runs: Sequence[Run]) -> list[str]:
    """The shortest endings of the runs' paths that tell them apart."""
    paths = [run.path.resolve().parts for run in runs]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            break
    return names
