"""Choosing the frames that a run is audited on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from worldlemma._core.errors import InputError
from worldlemma._core.storage import explain_write_errors
from worldlemma.audit.cache import CACHE_FOLDER, file_digest
from worldlemma.audit.frames import AUDIT_KEY, CLIP_LENGTH, FORMAT_KEY, FrameSet, Milestone
from worldlemma.audit.options import Options
from worldlemma.audit.recognition import RunKey
from worldlemma.protocols import NotingReplay, Replay, Run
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
    """The set that the same audit saved before, brought up to date, or else a new one.

    Values are comparable only on the same frames, so a set is kept once it is full. One that was
    drawn from too small a replay is drawn again when the replay has grown, and so is one of an
    earlier training. The sample for the agent's parts is drawn again for each new checkpoint.

    A new set waits beside the cache until `publish_frames` puts it at `saved`.
    """
    if saved is None:
        return _draw(run, options)
    if saved.exists() and not _is_ours(saved) and _audit_of(saved) not in key.names:
        raise InputError(f"{saved} is not an audit's frame set. Move it, or change --out.")
    earlier, notes = (None, ()) if options.overwrite else _earlier_frames(saved, key)
    frames = _draw(run, options) if earlier is None else _refreshed(earlier, run, options)
    is_given = options.frames_file is not None and options.frames_file.resolve() == saved.resolve()
    if not is_given and (frames is not earlier or _audit_of(saved) != key.inputs):
        frames.save(_pending(saved, key), key.inputs)
    return replace(frames, notes=frames.notes + notes)


def publish_frames(saved: Path, key: RunKey) -> None:
    """Put a new set in place, once the report that was measured on it is."""
    with explain_write_errors(saved), suppress(FileNotFoundError):
        _pending(saved, key).replace(saved)


def _pending(saved: Path, key: RunKey) -> Path:
    return saved.parent / CACHE_FOLDER / f"frames-{key.inputs}.npz"


def _earlier_frames(saved: Path, key: RunKey) -> tuple[FrameSet | None, tuple[str, ...]]:
    """Those of an audit that was interrupted, or else of the last. With a note, if damaged."""
    for path in (_pending(saved, key), saved):
        if _audit_of(path) in key.names:
            try:
                return read_saved_frames(path), ()
            except InputError as error:
                return None, (f"The saved frames are damaged, so new ones were drawn. {error}",)
    return None, ()


def _refreshed(earlier: FrameSet, run: Run, options: Options) -> FrameSet:
    if options.frames is not None:  # the file has not changed, but format 1 took less from it
        return earlier if earlier.drawn_for is not None else _draw(run, options)
    then, now = earlier.drawn_for, _milestone(run)
    if run.replay is None or now is None:
        return earlier
    if then is not None and _is_another_training(then, now):
        return _draw(run, options)
    count = len(earlier.observations)
    full = options.frame_count - (0 if earlier.frames is not None else CLIP_LENGTH - 1)
    may_grow = count < full and options.env is None
    if may_grow and len((fresh := _draw(run, options)).observations) > count:
        return fresh
    if then == now:
        return earlier
    return _with_notes(
        earlier.with_sample(run.replay, options.frame_count, options.seed, now), run.replay
    )


def _milestone(run: Run) -> Milestone | None:
    for checkpoint in reversed(run.checkpoints):
        with suppress(InputError):
            return Milestone(checkpoint.step, file_digest(checkpoint.path), run.origin)
    return None


def _is_another_training(then: Milestone, now: Milestone) -> bool:
    """By their origins, or else by new weights that are no further on."""
    if then.origin is not None and now.origin is not None:
        return then.origin != now.origin
    return now.step <= then.step and now.sha256 != then.sha256


def _with_notes(frames: FrameSet, replay: Replay) -> FrameSet:
    """With what the replay skipped or assumed while it was sampled."""
    notes = replay.notes if isinstance(replay, NotingReplay) else ()
    return replace(frames, notes=tuple(dict.fromkeys([*frames.notes, *notes])))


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
            clips_only = replace(whole, frames=None, extras=None)
            return whole if scattered or whole.clips is None else clips_only
        replay = load_frames(path, key=key, channels=channels)
    if replay is None:
        raise InputError(
            f"{run.path} has no replay. Play it in an environment with --env, or give frames in "
            "an .npy or .npz file with --frames."
        )
    frames = FrameSet.draw(replay, options.frame_count, options.seed, scattered=scattered)
    return _with_notes(
        frames.with_sample(replay, options.frame_count, options.seed, _milestone(run)), replay
    )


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
