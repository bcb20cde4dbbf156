"""Choosing the frames that a run is audited on."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from worldlemma._errors import InputError
from worldlemma.audit.frames import FORMAT_KEY, FrameSet
from worldlemma.auditing.options import Options
from worldlemma.auditing.store import MeasurementStore
from worldlemma.protocols import Run
from worldlemma.runs import load_frames
from worldlemma.runs.arrays import list_arrays

_CRAFTER_WORLD = (49, 63)  # of a 64 × 64 frame; below it is the inventory bar


def choose_frames(
    run: Run, options: Options, saved: Path | None, store: MeasurementStore, identity: str
) -> FrameSet:
    """The set that the same audit saved before, or else a new one, which is then saved.

    A run's replay keeps growing, and figures are comparable only on the same frames.
    """
    if saved is not None and not options.overwrite:
        with suppress(InputError):
            earlier = _read_saved(saved)
            if earlier is not None and earlier.sha256 == store.frames_digest(identity):
                return earlier
    frames = _draw(run, options)
    if saved is not None:
        if saved.exists() and not _is_ours(saved):
            raise InputError(f"{saved} is not an audit's frame set. Move it, or change --out.")
        frames.save(saved)
        store.put_frames_digest(identity, frames.sha256)
    return frames


def world_region(run: Run, frames: FrameSet) -> tuple[int, int] | None:
    """The part of a frame that shows the world, where it is known not to be all of it."""
    images = frames.observations
    if images.shape[1:] != (64, 64, 3):
        return None
    if run.task is not None:
        is_crafter = "crafter" in run.task.lower()
    else:  # Crafter's tiles fill 63 × 63 pixels, and leave one black row and column
        is_crafter = images[:, :49, 62].any() and not (
            images[:, 63].any() or images[:, :, 63].any()
        )
    return _CRAFTER_WORLD if is_crafter else None


def _draw(run: Run, options: Options) -> FrameSet:
    scattered = options.latent == "embedding"
    replay = run.replay
    if options.frames is not None:
        path = Path(options.frames)
        if (whole := _read_saved(path)) is not None:
            return whole if scattered or whole.clips is None else FrameSet(None, whole.clips)
        replay = load_frames(path)
    if replay is None:
        raise InputError(
            f"{run.path} has no replay. Give frames in an .npy or .npz file with --frames."
        )
    return FrameSet.sample(replay, options.frame_count, options.seed, scattered=scattered)


def _read_saved(path: Path) -> FrameSet | None:
    """The frame set that an audit saved at `path`; None for any other array file."""
    arrays = list_arrays(path)
    if FORMAT_KEY not in arrays:
        return None
    return FrameSet.from_arrays({name: array.read() for name, array in arrays.items()}, path)


def _is_ours(path: Path) -> bool:
    with suppress(InputError):
        return FORMAT_KEY in list_arrays(path)
    return False
