"""The kinds of job: how each is set, what it does, and what it hands back."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from worldlemma import agents, envs
from worldlemma._core.progress import Progress
from worldlemma._core.settings import apply_overrides, settings
from worldlemma.audit.calibration import parse_window
from worldlemma.audit.runs import audit_run
from worldlemma.sweep.denoising import DenoiseSettings, measure_denoising


@settings
class FloorSettings:
    """The blind policies of one task. Every sweep that trains on it gets this job."""

    task: str
    episodes: int = 50


@settings
class AuditSettings:
    """An `[[audit]]` job: a run folder, and the options of `audit_run`."""

    run: str = ""
    frames: str | None = None
    frame_count: int = 5000
    protocol: Literal["fast", "paper"] = "fast"
    latent: Literal["embedding", "posterior"] = "embedding"
    window: str | None = None
    return_window: int | None = None
    seed: int = 0
    stamp: str = ""
    """Set by the sweep. It changes with the run's files, so a run that grew is audited again."""


@dataclass(frozen=True)
class Kind:
    """One kind of job."""

    settings: type[Any]
    configure: Callable[[Mapping[str, str]], Any]
    """Checked settings, from the text of those that were given."""
    perform: Callable[[Any, Path, str | None, Progress], dict[str, Any]]
    """Does the work in a folder, on a device. Returns a small summary, as JSON data."""
    named_by: tuple[str, ...]
    """The settings that a job's name always shows. The first is required."""
    may_change: tuple[str, ...] = ()
    """Settings that can differ when the same job is run again."""


def _overrides(given: Mapping[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in given.items() if key != "preset"]


def _configure_training(given: Mapping[str, str]) -> agents.TrainConfig:
    return agents.configure(given["task"], given.get("preset"), overrides=_overrides(given))


def _train(
    config: agents.TrainConfig, folder: Path, device: str | None, progress: Progress
) -> dict[str, Any]:
    result = agents.train(config, folder, progress, device=device)
    return {
        "steps": result.steps,
        "returns": result.returns,
        "collapse": result.evaluations[-1].collapse,
        "cpu_seconds": round(result.cpu_seconds, 1),
    }


def _measure_floors(settings: FloorSettings, *_: object) -> dict[str, Any]:
    return {
        "random": envs.random_floor(settings.task, episodes=settings.episodes),
        "constant": envs.constant_floor(settings.task, episodes=settings.episodes),
    }


def _configure_audit(given: Mapping[str, str]) -> AuditSettings:
    settings = apply_overrides(AuditSettings(), _overrides(given))
    if settings.window is not None:
        parse_window(settings.window)
    paths = [Path(path) for path in (settings.run, settings.frames) if path is not None]
    return dataclasses.replace(settings, stamp=_stamp(paths))


def _stamp(paths: list[Path]) -> str:
    """A digest of the names, sizes and times of these files and of those in these folders."""
    inside = [
        Path(top, name) for path in paths for top, _, names in os.walk(path) for name in names
    ]
    digest = hashlib.sha256()
    for path in sorted([*paths, *inside]):
        try:
            status = path.stat()
        except OSError:  # a live trainer has just replaced it
            continue
        digest.update(repr((str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def _audit(
    settings: AuditSettings, folder: Path, device: str | None, progress: Progress
) -> dict[str, Any]:
    document = audit_run(
        settings.run,
        folder,
        frames=settings.frames,
        frame_count=settings.frame_count,
        protocol=settings.protocol,
        latent=settings.latent,
        window=None if settings.window is None else parse_window(settings.window),
        return_window=settings.return_window,
        seed=settings.seed,
        device=device,
        progress=progress,
    )
    return {
        "checkpoints": len(document["checkpoints"]),
        "findings": sorted({finding["kind"] for finding in document["findings"]}),
        "verdict": document["verdict"],
    }


KINDS = {
    "train": Kind(
        agents.TrainConfig,
        _configure_training,
        _train,
        named_by=("task", "method", "noise", "seed"),
        may_change=("steps", "threads"),
    ),
    "denoise": Kind(
        DenoiseSettings,
        lambda given: apply_overrides(DenoiseSettings(), _overrides(given)),
        lambda settings, _, device, progress: measure_denoising(settings, device, progress),
        named_by=("task", "variant", "noise", "seed"),
    ),
    "audit": Kind(AuditSettings, _configure_audit, _audit, ("run",), may_change=("stamp",)),
    "floors": Kind(
        FloorSettings, lambda given: FloorSettings(task=given["task"]), _measure_floors, ("task",)
    ),
}
