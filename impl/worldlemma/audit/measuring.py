"""Each checkpoint's measurements: from an earlier audit where they still hold, or else afresh."""

from __future__ import annotations

import os
from collections.abc import Callable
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
from worldlemma.audit.measures.catalogue import measure_agent, measure_shareable
from worldlemma.audit.measures.examination import Examination, Method
from worldlemma.audit.measures.inputs import Inputs, as_tensor
from worldlemma.audit.measures.modules import unwrapped
from worldlemma.audit.measures.sample import ReplaySample
from worldlemma.audit.measures.signature import take_signature
from worldlemma.audit.playing.playground import Playground
from worldlemma.audit.results import Measured, Source
from worldlemma.protocols import Checkpoint, Run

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
    shared: ReplaySample | None = None
    """The sample on which the run is compared with others."""
    playground: Playground | None = None
    """Where each checkpoint plays the sample that it is judged on."""

    @cached_property
    def _inputs(self) -> Inputs:
        return Inputs(as_tensor(self.frames.observations))

    def examine(self, agent: object, progress: Progress = silent) -> Examination:
        """Put an agent under these conditions."""
        experience = self._inputs, self.frames.extras, self.frames.clips, self.frames.sample
        return Examination(unwrapped(agent), *experience, self.method, self.device, progress)

    @cached_property
    def shared_digest(self) -> str | None:
        """Of `shared`."""
        return FrameSet(None, self.shared.clips).sha256 if self.shared else None

    def measure(
        self, checkpoint: Checkpoint, source: Source, progress: Progress, *, sign: bool
    ) -> Measured:
        """Load the checkpoint, and take every measure. With `sign`, its `Signature` too."""
        examination = self.examine(checkpoint.load(), progress)
        if self.playground is not None:
            play = self.playground.play(checkpoint, examination.agent)
            count = len(self.frames.observations)
            sample = self.frames.with_sample(play.replay, count, self.method.seed).sample
            examination = replace(examination, replay_sample=sample, played=play.played)
        precision = examination.traits.stored_dtype
        source = replace(source, stored_dtype=precision and str(precision))
        readings, shared = measure_agent(examination), {}
        if self.shared is not None:
            shared = measure_shareable(
                replace(examination, replay_sample=self.shared, progress=silent)
            )
        signature = take_signature(examination) if sign else None
        return Measured(checkpoint.step, checkpoint.updates, readings, source, signature, shared)


def measure_checkpoints(
    run: Run, name: str, conditions: Conditions, cache: MeasurementCache, progress: Progress
) -> tuple[list[Measured], list[tuple[Path, str]]]:
    """Those that could be measured, and the others with their reasons.

    One model is loaded to test the cache, and any other only if the cache lacks it. Each new one is
    recorded there under `name`, so that it outlives an interruption and the deletion of its
    file.

    Raises:
        InputError: If none could.
    """
    key_of = _keys(run, conditions)
    trusted = _still_holds(run, conditions, cache, key_of)
    found, unreadable, count = [], list(run.unreadable), len(run.checkpoints)
    for place, checkpoint in enumerate(run.checkpoints):
        label, path = f"step {checkpoint.step:,}", os.path.relpath(checkpoint.path, run.path)
        try:
            sha256 = file_digest(checkpoint.path)
            key = key_of(checkpoint, sha256)
            measured = stored = cache.get(key) if trusted else None
            if measured is None:
                report = _staged(progress, label, place, count, _STAGES[conditions.method.protocol])
                source = Source(path, sha256, None, conditions.frames.sha256, run.fingerprint)
                source = replace(source, shared=conditions.shared_digest)
                measured = conditions.measure(checkpoint, source, report, sign=cache.keeps)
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


def _keys(run: Run, conditions: Conditions) -> Callable[[Checkpoint, str], str]:
    """The cache's key for a checkpoint and its file's digest."""
    method = astuple(conditions.method), conditions.device.type, code_digest(), __version__
    experience = conditions.frames.sha256, conditions.shared_digest
    common = digest(run.trainer, run.fingerprint, method, experience)
    return lambda checkpoint, sha256: digest(sha256, checkpoint.step, common)


def _still_holds(
    run: Run,
    conditions: Conditions,
    cache: MeasurementCache,
    key_of: Callable[[Checkpoint, str], str],
) -> bool:
    """Whether the newest checkpoint in the cache still loads as the agent that was measured."""
    for checkpoint in reversed(run.checkpoints) if cache.keeps else ():
        with suppress(InputError):
            stored = cache.get(key_of(checkpoint, file_digest(checkpoint.path)))
            if stored and stored.signature and stored.signature.outputs:
                return stored.signature.matches(
                    take_signature(conditions.examine(checkpoint.load()))
                )
    return True


def _nothing_measured(run: Run, unreadable: list[tuple[Path, str]]) -> str:
    if not unreadable:
        return f"{run.path} has no checkpoint yet. Wait for the trainer to save one."
    path, reason = unreadable[-1]
    where = "" if path.name in reason else f"{path}: "
    return f"No checkpoint of {run.path} can be audited. {where}{reason}"
