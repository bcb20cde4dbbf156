"""From run folders to audit.json."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.checkpoint import Bench, Latent, Method
from worldlemma.audit.document import assemble, provenance
from worldlemma.audit.experience import choose_frames, frame_files, world_region
from worldlemma.audit.identity import identify
from worldlemma.audit.measures.encoder import ProtocolName
from worldlemma.audit.meter import Meter, UnmeasurableError
from worldlemma.audit.options import Options, StrPath
from worldlemma.audit.report import guard_results, write_outputs
from worldlemma.audit.store import MeasurementStore
from worldlemma.protocols import Run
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
    device = resolve_device(options.device)
    runs = [_in_order(run) for run in runs]
    identities = identify(runs, options, out)
    files: Sequence[Path | None] = [None] * len(runs)
    if out is not None:
        known = [name for identity in identities for name in identity.names]
        guard_results(out, known, overwrite=options.overwrite)
        files = frame_files(out, identities, overwrite=options.overwrite)

    store = MeasurementStore(None if out is None else out / "measurements")
    total, finished, documents = sum(len(run.checkpoints) for run in runs), 0, []
    for run, name, identity, saved in zip(runs, _names(runs), identities, files, strict=True):
        frames = choose_frames(run, options, saved, identity)
        method = Method(options.protocol, options.latent, options.seed, world_region(run, frames))
        bench = Bench(frames, method, device)
        meter = Meter(run, bench, store)

        rows, unreadable = [], list(run.unreadable)
        for checkpoint in run.checkpoints:
            label = f"{name}, step {checkpoint.step:,}"
            report = _within(progress, label, finished, total, options.protocol)
            try:
                rows.append(meter.row(checkpoint, report))
                progress(label, finished + 1, total)
            except UnmeasurableError as error:
                unreadable.append((checkpoint.path, str(error)))
            finished += 1
        if not rows:
            raise InputError(_nothing_measured(run, unreadable))

        gone = store.note_gone(identity.names, [row["step"] for row in rows])
        origin = provenance(run, bench, options, identity, saved)
        documents.append(assemble(run, name, rows, unreadable, gone, origin, options))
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
