"""From run folders to audit.json."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.assembly import assemble
from worldlemma.audit.folder import OutputFolder
from worldlemma.audit.measures.encoder import ProtocolName
from worldlemma.audit.measures.examination import Latent
from worldlemma.audit.options import Options, StrPath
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
    """Measure every part of each checkpoint, name the faults and calibrate the paper's bound.

    Args:
        run: From `open_run`, or a run folder.
        out: Where to write report.html, metrics.csv, audit.json and the frame set. Auditing
            into it again measures only what is new or changed, and keeps what the trainer has
            since deleted. None writes nothing.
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
    names, sizes = _names(runs), [len(run.checkpoints) for run in runs]
    with OutputFolder.claimed(out, runs, options) as folder:
        documents = []
        for place, (run, name) in enumerate(zip(runs, names, strict=True)):
            report = _within(progress, name, sum(sizes[:place]), sum(sizes))
            documents.append(assemble(run, name, options, folder.slots[place], report).to_json())
        folder.publish(documents)
    return documents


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
