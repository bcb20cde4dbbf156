"""The experience that every checkpoint of a run is measured on, and its file."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma._core.storage import atomic_path
from worldlemma.protocols import Clips, Replay

FORMAT = 1
FORMAT_KEY = "worldlemma_frames_format"
AUDIT_KEY = "worldlemma_audit"
CLIP_LENGTH = 32
PREDICTION_CLIPS = 16


@dataclass(frozen=True)
class FrameSet:
    """Scattered frames for the encoder's figures, and clips for the dynamics'.

    Attributes:
        frames: (B, H, W, C) or (B, D), in time order. None when the clips' own frames are the
            ones measured, as the posterior latent needs.
        clips: None if the experience has no actions.
    """

    frames: NDArray[Any] | None
    clips: Clips | None

    @classmethod
    def sample(cls, replay: Replay, count: int, seed: int, *, scattered: bool) -> FrameSet:
        """Draw about `count` frames."""
        if not scattered:
            length = min(count, CLIP_LENGTH)
            clips = replay.sample(count // length, length, seed)
            return cls(None, clips if _has_actions(clips) else replay.sample(count, 1, seed))
        singles = replay.sample(count, 1, seed)
        if not _has_actions(singles):
            return cls(singles.observations[:, 0], None)
        return cls(singles.observations[:, 0], replay.sample(PREDICTION_CLIPS, CLIP_LENGTH, seed))

    @property
    def observations(self) -> NDArray[Any]:
        """The frames that are measured."""
        if self.frames is not None:
            return self.frames
        assert self.clips is not None
        return self.clips.observations.reshape(-1, *self.clips.observations.shape[2:])

    @cached_property
    def sha256(self) -> str:
        """A digest of the content."""
        digest = hashlib.sha256()
        for name, array in self._arrays().items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data if array.size else b"")
        return digest.hexdigest()

    def save(self, path: Path, audit: str = "") -> None:
        """Write an .npz file that `--frames` reads back exactly.

        Args:
            audit: The digest, in hexadecimal, of the inputs of the audit that the set belongs to.
        """
        arrays: dict[str, Any] = {FORMAT_KEY: FORMAT, **self._arrays()}
        if audit:
            arrays[AUDIT_KEY] = np.frombuffer(bytes.fromhex(audit), np.uint8)
        with atomic_path(path) as partial:
            np.savez_compressed(partial, **arrays)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], path: Path) -> FrameSet:
        """The frame set that `save` wrote to `path`."""
        if FORMAT_KEY not in arrays:
            raise InputError(f"{path} has no format version, so worldlemma did not write it.")
        if arrays[FORMAT_KEY].tolist() != FORMAT:
            raise InputError(f"{path} has format {arrays[FORMAT_KEY]}. Upgrade worldlemma.")
        parts = {key[5:]: array for key, array in arrays.items() if key.startswith("clip_")}
        try:
            clips = Clips(**parts) if parts or "frames" not in arrays else None
        except TypeError as error:
            raise InputError(f"{path} lacks some of its arrays. Remove the file.") from error
        if clips is not None and not _fit_together(clips):
            raise InputError(f"The arrays of {path} do not fit together. Remove the file.")
        return cls(arrays.get("frames"), clips)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        fields = dataclasses.fields(self.clips) if self.clips else ()
        arrays = {f"clip_{field.name}": getattr(self.clips, field.name) for field in fields}
        return {
            k: array for k, array in ({"frames": self.frames} | arrays).items() if array is not None
        }


def _fit_together(clips: Clips) -> bool:
    steps = clips.is_first.shape
    per_step = [clips.observations, clips.actions, clips.extras]
    return (
        clips.is_first.dtype == bool
        and clips.is_first.size > 0
        and clips.rewards.shape == steps
        and all(
            array is None or (array.ndim > 2 and array.shape[:2] == steps) for array in per_step
        )
    )


def _has_actions(clips: Clips) -> bool:
    return bool(clips.actions.shape[-1])
