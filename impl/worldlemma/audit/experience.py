"""Choosing the frames that a run is audited on."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from worldlemma._core.errors import InputError
from worldlemma.audit.frames import AUDIT_KEY, FORMAT_KEY, FrameSet
from worldlemma.audit.options import Options
from worldlemma.audit.recognition import RunKey
from worldlemma.protocols import Run
from worldlemma.runs import load_frames
from worldlemma.runs.formats.arrays import list_arrays

_CRAFTER_WORLD = (49, 63)  # of a 64 × 64 frame; below it is the inventory bar


def frame_files(out: Path, keys: Sequence[RunKey], *, overwrite: bool) -> list[Path]:
    """Where each run's frame set is saved. A run keeps its file when others are added."""
    present = [] if overwrite else sorted(out.glob("frames*.npz"))
    audits = {file: _audit_of(file) for file in present}
    files = {i: file for file in present for i in keys if audits[file] in i.names}
    for place, key in enumerate(keys, start=1):
        numbered = (out / f"frames-{number}.npz" for number in itertools.count(place))
        names = [out / "frames.npz"] if len(keys) == 1 else numbered
        if key not in files:
            files[key] = next(name for name in names if name not in files.values())
    return [files[key] for key in keys]


def choose_frames(run: Run, options: Options, saved: Path | None, key: RunKey) -> FrameSet:
    """The set that the same audit saved before, or else a new one, which is then saved.

    A run's replay keeps growing, and figures are comparable only on the same frames.
    """
    if saved is None:
        return _draw(run, options)
    audit, earlier = _audit_of(saved), None
    if not options.overwrite and audit in key.names:
        try:
            earlier = read_saved_frames(saved)
        except InputError as error:
            logging.getLogger("worldlemma").warning(
                "The saved frames are damaged, so new ones are drawn and figures may differ. %s",
                error,
            )
    if earlier is not None:
        if audit != key.inputs:  # the run has moved
            earlier.save(saved, key.inputs)
        return earlier
    frames = _draw(run, options)
    if saved.exists() and not _is_ours(saved):
        raise InputError(f"{saved} is not an audit's frame set. Move it, or change --out.")
    if options.frames_file is None or options.frames_file.resolve() != saved.resolve():
        frames.save(saved, key.inputs)
    return frames


def world_region(run: Run, frames: FrameSet) -> tuple[int, int] | None:
    """The part of a frame that shows the world, where it is known not to be all of it."""
    images = frames.observations
    if images.shape[1:] != (64, 64, 3):
        return None
    if run.task is not None:
        is_crafter = "crafter" in run.task.lower()
    else:  # Crafter's tiles fill 63 × 63 pixels, and leave one black row and column
        is_crafter = bool(images[:, :49, 62].any()) and not (
            images[:, 63].any() or images[:, :, 63].any()
        )
    return _CRAFTER_WORLD if is_crafter else None


def _draw(run: Run, options: Options) -> FrameSet:
    scattered = options.latent == "embedding"
    replay = run.replay
    if (path := options.frames_file) is not None:
        key, channels = options.frames_key, options.frames_channels
        if key is None and channels is None and _is_ours(path):
            whole = read_saved_frames(path)
            return whole if scattered or whole.clips is None else FrameSet(None, whole.clips)
        replay = load_frames(path, key=key, channels=channels)
    if replay is None:
        raise InputError(
            f"{run.path} has no replay. Give frames in an .npy or .npz file with --frames."
        )
    return FrameSet.sample(replay, options.frame_count, options.seed, scattered=scattered)


def read_saved_frames(path: Path) -> FrameSet:
    """The frame set that an audit saved at `path`."""
    return FrameSet.from_arrays({name: a.read() for name, a in list_arrays(path).items()}, path)


def _audit_of(path: Path) -> str | None:
    """The key of the audit that saved this file, if one did."""
    with suppress(InputError, KeyError):
        return list_arrays(path)[AUDIT_KEY].read().tobytes().hex()
    return None


def _is_ours(path: Path) -> bool:
    with suppress(InputError):
        return FORMAT_KEY in list_arrays(path)
    return False
