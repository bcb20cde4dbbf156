"""From run folders to audit.json."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Unpack

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.assembly import assemble, with_experience
from worldlemma.audit.comparison import require_reached
from worldlemma.audit.folder import OutputFolder
from worldlemma.audit.options import Keywords, Options, StrPath
from worldlemma.audit.report.notebook import Result
from worldlemma.audit.report.outputs import together
from worldlemma.audit.sharing import Meaning, companies
from worldlemma.protocols import Run
from worldlemma.runs import open_run


def audit_run(
    run: Run | StrPath,
    out: StrPath | None = None,
    *,
    progress: Progress = silent,
    **options: Unpack[Keywords],
) -> Result:
    """Measure every part of each checkpoint, name the faults and calibrate the paper's bound.

    Args:
        run: From `open_run`, or a run folder.
        out: Where to write report.html, metrics.csv, audit.json and the frame set. Auditing
            into it again measures only what is new or changed, and keeps what the trainer has
            since deleted. None writes nothing.
        progress: Called with a label, the work done and the work in all.
        frames: An .npy or .npz file to use in place of the run's replay.
        frames_key: The array of frames in that file, if it has several.
        frames_channels: Whether their colour axis is "first" or "last", if the shape leaves doubt.
        env: An environment in which each checkpoint plays its own experience: a Gymnasium id,
            "FILE.py:FUNCTION", or a function that makes one.
        env_options: Keywords for making it.
        episodes: The fewest that each checkpoint plays there. 10 by default.
        action_repeat: Its steps for each action, in place of the trainer's number.
        frame_count: How many frames to sample. The paper uses 5,000, the default.
        protocol: "fast", or "paper" to probe every frame.
        latent: The encoder's "embedding", or the "posterior" probabilities.
        window: The first and last step to calibrate on. Later checkpoints are held out.
        return_window: A checkpoint's return is the mean of those logged within this many steps.
        seed: Seeds the frame set, the probes and the bootstrap.
        device: By default, CUDA when present.
        overwrite: Replace a result in `out` that came from other inputs, and sample new frames.

    Returns:
        The content of audit.json (docs/reference/formats.md), with infinities as floats. A
        notebook shows it as the report.

    Raises:
        InputError: If no checkpoint can be measured, or there are no frames.
    """
    return Result(audit_runs([_opened(run)], _folder(out), Options(**options), progress)[0])


def compare_runs(
    runs: Iterable[Run | StrPath],
    out: StrPath | None = None,
    *,
    share: bool | None = None,
    at: int | None = None,
    progress: Progress = silent,
    **options: Unpack[Keywords],
) -> Result:
    """Audit several runs as `audit_run` does, and say what separates the better from the worse.

    Args:
        share: Whether they are compared on the same experience. By default, runs of one task are.
        at: The step to compare them at. By default, the latest that they reach.

    Returns:
        The content of audit.json: `comparisons`, one for each task, and `runs`.
    """
    given = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    if len(given) < 2:
        raise InputError(f"A comparison needs a list of two runs or more, and got {len(given)}.")
    chosen = Options(share=share, at=at, **options)
    return Result(
        together(audit_runs(list(map(_opened, given)), _folder(out), chosen, progress), at)
    )


def audit_runs(
    runs: Sequence[Run], out: Path | None, options: Options, progress: Progress = silent
) -> list[dict[str, Any]]:
    """Audit several runs into one report."""
    runs = [_in_order(run) for run in runs]
    sizes = [len(run.checkpoints) for run in runs]
    meanings = [Meaning.of(run) if runs[1:] else Meaning() for run in runs]
    scales = [meaning.frames_per_step for meaning in meanings]
    scales = scales if len(set(scales) - {None}) > 1 else [1] * len(runs)
    ends = [c.step * (n or 1) for run, n in zip(runs, scales, strict=True) for c in run.checkpoints]
    require_reached(options.at, ends or [0])
    with OutputFolder.claimed(out, runs, options) as folder:
        members, documents = [], []
        for run, name, slot, meaning in zip(
            runs, _names(runs), folder.slots, meanings, strict=True
        ):
            progress(f"{name}, sampling", 0, sum(sizes))
            member = with_experience(run, name, options, slot)
            members.append(dataclasses.replace(member, meaning=meaning))
        for place, company in enumerate(companies(members, options.share, out)):
            report = _within(progress, members[place].name, sum(sizes[:place]), sum(sizes))
            audit = assemble(members[place], company, options, folder.slots[place], report)
            documents.append(audit.to_json())
        folder.publish(documents, options)
    return documents


def _opened(run: Run | StrPath) -> Run:
    return run if isinstance(run, Run) else open_run(Path(run))


def _folder(out: StrPath | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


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
