"""Each checkpoint's measurements: from an earlier audit where they still hold, or else afresh."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from worldlemma import __version__
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.cache import MeasurementCache, code_digest, digest, file_digest
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.catalogue import measure_agent
from worldlemma.audit.measures.examination import Examination, Method
from worldlemma.audit.measures.inputs import Inputs, as_tensor
from worldlemma.audit.measures.modules import unwrapped
from worldlemma.audit.results import Measured, Source
from worldlemma.protocols import Run

# Where each stage ends in a checkpoint's time, roughly, for the estimate of the time remaining.
_STAGES = {
    "fast": {"latents": 0.2, "dependence": 0.3, "probes": 0.5, "Jacobian": 0.6, "symmetry": 0.7},
    "paper": {"latents": 0.0, "dependence": 0.0, "probes": 0.9, "Jacobian": 0.9, "symmetry": 0.95},
}


@dataclass(frozen=True)
class Conditions:
    """The experience, method and device that every checkpoint of a run is measured with."""

    frames: FrameSet
    method: Method
    device: torch.device

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(as_tensor(self.frames.observations))

    def examine(self, agent: object, progress: Progress = silent) -> Examination:
        """Put an agent under these conditions."""
        experience = self._inputs, self.frames.extras, self.frames.clips, self.frames.sample
        return Examination(unwrapped(agent), *experience, self.method, self.device, progress)


def measure_checkpoints(
    run: Run, name: str, conditions: Conditions, cache: MeasurementCache, progress: Progress
) -> tuple[list[Measured], list[tuple[Path, str]]]:
    """Those that could be measured, and the others with their reasons.

    A model is loaded only if the cache lacks its measurements. Each new one is recorded there under
    `name`, so that it outlives an interruption and the deletion of its file.

    Raises:
        InputError: If none could.
    """
    common = _digest_conditions(run, conditions) if cache.keeps else ""
    found, unreadable, count = [], list(run.unreadable), len(run.checkpoints)
    for place, checkpoint in enumerate(run.checkpoints):
        label, path = f"step {checkpoint.step:,}", os.path.relpath(checkpoint.path, run.path)
        try:
            sha256 = file_digest(checkpoint.path)
            key = digest(sha256, checkpoint.step, common)
            measured = stored = cache.get(key)
            if measured is None:
                report = _staged(progress, label, place, count, _STAGES[conditions.method.protocol])
                examination = conditions.examine(checkpoint.load(), report)
                precision, frames = examination.traits.stored_dtype, conditions.frames.sha256
                source = Source(path, sha256, precision and str(precision), frames)
                readings = measure_agent(examination)
                measured = Measured(checkpoint.step, checkpoint.updates, readings, source)
                del examination  # or two models would be in memory at once
        except InputError as error:
            unreadable.append((checkpoint.path, str(error)))
            continue
        if stored is None:  # a failure to write is no fault of the checkpoint
            cache.put(key, measured)
            cache.record(name, key, run.origin)
        source = replace(measured.source, path=path)
        found.append(replace(measured, updates=checkpoint.updates, source=source))
        progress(label, place + 1, count)
    if not found:
        raise InputError(_nothing_measured(run, unreadable))
    return found, unreadable


def _staged(
    progress: Progress, label: str, place: int, count: int, ends: dict[str, float]
) -> Progress:
    """Report one checkpoint's stages as part of its run."""
    ends = ends | {"parts": 1.0}
    starts = dict(zip(ends, [0.0, *ends.values()], strict=False))

    def report(stage: str, done: float, total: float) -> None:
        share = starts[stage] + (ends[stage] - starts[stage]) * done / total
        progress(f"{label}: {stage}", place + share, count)

    return report


def _digest_conditions(run: Run, conditions: Conditions) -> str:
    """Of all that a checkpoint's measurements depend on, besides its file and step."""
    models = run.trainer, _architecture(run) if run.fingerprint is None else run.fingerprint
    method = astuple(conditions.method), conditions.device.type, code_digest(), __version__
    return digest(models, method, conditions.frames.sha256)


def _architecture(run: Run) -> str:
    """That of the newest model that loads, which shows any change of the run's settings.

    The run's notes are all that describes a model without one.
    """
    for checkpoint in reversed(run.checkpoints):
        with suppress(InputError):
            architecture = getattr(checkpoint.load(), "architecture", None)
            return repr(run.notes if architecture is None else architecture)
    return ""


def _nothing_measured(run: Run, unreadable: list[tuple[Path, str]]) -> str:
    if not unreadable:
        return f"{run.path} has no checkpoint yet. Wait for the trainer to save one."
    path, reason = unreadable[-1]
    where = "" if path.name in reason else f"{path}: "
    return f"No checkpoint of {run.path} can be audited. {where}{reason}"
