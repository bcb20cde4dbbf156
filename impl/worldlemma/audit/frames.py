"""The experience that a run is measured on, and its file."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma._core.storage import atomic_path, require_format
from worldlemma.audit.measures.sample import CLIPS, ReplaySample
from worldlemma.protocols import Clips, Replay

FORMAT = 2
FORMAT_KEY = "worldlemma_frames_format"
AUDIT_KEY = "worldlemma_audit"
_RECORD_KEY = "worldlemma_record"
CLIP_LENGTH = 32
PREDICTION_CLIPS = 16

Arrays = dict[str, NDArray[Any]]


class Milestone(NamedTuple):
    """A run's newest checkpoint, and the training that it belongs to."""

    step: int
    sha256: str
    origin: str | None


@dataclass(frozen=True)
class FrameSet:
    """Frames and clips that every checkpoint shares, and a sample that follows the replay.

    Attributes:
        frames: (B, H, W, C) or (B, D), in time order, for the encoder's measures. None when the
            clips' own frames are the ones measured, as the posterior latent needs.
        clips: For the paper's prediction errors. None if the experience has no actions.
        extras: (B, V): the vectors beside `frames`.
        sample: For the other parts. None if the experience has no actions.
        drawn_for: How far the run had come when the sample was drawn.
        notes: What was skipped or assumed in drawing them.
    """

    frames: NDArray[Any] | None
    clips: Clips | None
    extras: NDArray[np.float32] | None = None
    sample: ReplaySample | None = None
    drawn_for: Milestone | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def draw(cls, replay: Replay, count: int, seed: int, *, scattered: bool) -> FrameSet:
        """About `count` frames, without the sample."""
        if not scattered:
            length = min(count, CLIP_LENGTH)
            clips = replay.sample(count // length, length, seed)
            return cls(None, clips if _has_actions(clips) else replay.sample(count, 1, seed))
        singles = replay.sample(count, 1, seed)
        extras = None if singles.extras is None else singles.extras[:, 0]
        if not _has_actions(singles):
            return cls(singles.observations[:, 0], None, extras)
        clips = replay.sample(PREDICTION_CLIPS, CLIP_LENGTH, seed)
        return cls(singles.observations[:, 0], clips, extras)

    def with_sample(
        self, replay: Replay, count: int, seed: int, drawn_for: Milestone | None = None
    ) -> FrameSet:
        """The same frames and clips, with a sample of the replay as it is now.

        It is smaller where the `count` of frames that were asked for is small.
        """
        if self.clips is None or not _has_actions(self.clips):
            return dataclasses.replace(self, drawn_for=drawn_for)
        clips = min(CLIPS, max(CLIPS // 4, count // 4))
        return dataclasses.replace(
            self, sample=ReplaySample.draw(replay, seed, clips), drawn_for=drawn_for
        )

    @property
    def observations(self) -> NDArray[Any]:
        """The frames that the encoder is measured on."""
        if self.frames is not None:
            return self.frames
        assert self.clips is not None
        return self.clips.observations.reshape(-1, *self.clips.observations.shape[2:])

    @cached_property
    def sha256(self) -> str:
        """A digest of what every checkpoint shares."""
        digest = hashlib.sha256()
        for name, array in self._shared_arrays().items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data if array.size else b"")
        return digest.hexdigest()

    def save(self, path: Path, audit: str = "") -> None:
        """Write an .npz file that `--frames` reads back exactly.

        Args:
            audit: The digest, in hexadecimal, of the inputs of the audit that the set belongs to.
        """
        arrays: dict[str, Any] = {FORMAT_KEY: FORMAT, **self._shared_arrays()}
        for field in dataclasses.fields(self.sample) if self.sample else ():
            arrays |= _arrays_of(getattr(self.sample, field.name), f"sample_{field.name}_")
        record = json.dumps({"drawn_for": self.drawn_for, "notes": self.notes})
        arrays[_RECORD_KEY] = np.frombuffer(record.encode(), np.uint8)
        if audit:
            arrays[AUDIT_KEY] = np.frombuffer(bytes.fromhex(audit), np.uint8)
        with atomic_path(path) as partial:
            np.savez_compressed(partial, **arrays)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], path: Path) -> FrameSet:
        """The frame set that `save` wrote to `path`. In format 1 the clips serve as the sample."""
        require_format(arrays[FORMAT_KEY].tolist() if FORMAT_KEY in arrays else None, FORMAT, path)
        clips = _clips_in(arrays, "clip_", path)
        if clips is None and "frames" not in arrays:
            raise InputError(f"{path} lacks some of its arrays. Remove the file.")
        draws = [
            _clips_in(arrays, f"sample_{f.name}_", path) for f in dataclasses.fields(ReplaySample)
        ]
        spread = draws[0] or (clips if clips and _has_actions(clips) else None)
        sample = ReplaySample(spread, *draws[1:]) if spread else None
        record = json.loads(arrays[_RECORD_KEY].tobytes()) if _RECORD_KEY in arrays else {}
        drawn_for = Milestone(*record["drawn_for"]) if record.get("drawn_for") else None
        notes = tuple(record.get("notes", ()))
        return cls(arrays.get("frames"), clips, arrays.get("extras"), sample, drawn_for, notes)

    def _shared_arrays(self) -> Arrays:
        own = {"frames": self.frames, "extras": self.extras}
        return {k: x for k, x in own.items() if x is not None} | _arrays_of(self.clips, "clip_")


def _arrays_of(clips: Clips | None, prefix: str) -> Arrays:
    return {prefix + k: x for k, x in (vars(clips) if clips else {}).items() if x is not None}


def _clips_in(arrays: Mapping[str, NDArray[Any]], prefix: str, path: Path) -> Clips | None:
    parts = {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
    try:
        clips = Clips(**parts) if parts else None
    except TypeError as error:
        raise InputError(f"{path} lacks some of its arrays. Remove the file.") from error
    if clips is not None and not _fit_together(clips):
        raise InputError(f"The arrays of {path} do not fit together. Remove the file.")
    return clips


def _fit_together(clips: Clips) -> bool:
    steps = clips.is_first.shape
    flags = [x for x in (clips.is_first, clips.is_last, clips.is_terminal) if x is not None]
    per_step = [x for x in (clips.observations, clips.actions, clips.extras) if x is not None]
    return (
        clips.is_first.size > 0
        and clips.rewards.shape == steps
        and all(flag.dtype == bool and flag.shape == steps for flag in flags)
        and all(array.ndim > 2 and array.shape[:2] == steps for array in per_step)
    )


def _has_actions(clips: Clips) -> bool:
    return bool(clips.actions.shape[-1])
