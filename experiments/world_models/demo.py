"""Cutting a training run down to the small run folders that ship in the package."""

from __future__ import annotations

import io
import json
import shutil
from pathlib import Path

import numpy as np

from worldlemma import open_run
from worldlemma._core import run_folder as layout
from worldlemma._core.errors import InputError
from worldlemma._core.storage import write_file, write_json
from worldlemma._core.tensors import read_checkpoint, write_checkpoint
from worldlemma.protocols import Replay
from worldlemma.runs.trainers.own.weights import WORLD_MODEL

_CHECKPOINTS = 12
_CLIPS, _CLIP_LENGTH = 32, 32
_FRAME_BYTES = 1_080_000  # what the checkpoints leave of 6 MB
_DRAWS = 50


def make_demo(source: Path, out: Path) -> None:
    """Keep twelve world models in float16, every episode's return, and 1,024 frames in clips.

    The checkpoints are evenly spread from the first trained one to the last. An earlier demo in
    `out` is replaced.
    """
    run = open_run(source)
    trained = [checkpoint for checkpoint in run.checkpoints if checkpoint.step > 0]
    if len(trained) < _CHECKPOINTS or run.replay is None or run.returns is None:
        raise InputError(
            f"The demo needs {_CHECKPOINTS} trained checkpoints with replay and returns, and "
            f"{source} has {len(trained)}. Train for longer."
        )
    if any(out.glob("*")) and not _is_demo(out):
        raise InputError(f"{out} holds something other than a demo. Choose another folder.")
    frames = _packed_clips(run.replay)
    description = layout.read_description(source) | {"excerpt": True}
    write_json(out / layout.DESCRIPTION, description)

    for stale in layout.list_checkpoints(out).values():
        stale.unlink()
    for index in np.linspace(0, len(trained) - 1, _CHECKPOINTS).round().astype(int):
        step, weights = trained[index].step, read_checkpoint(trained[index].path, WORLD_MODEL)
        halves = {WORLD_MODEL + name: weight.half() for name, weight in weights.items()}
        write_checkpoint(layout.checkpoint_path(out, step), halves, {"step": str(step)})

    episodes = zip(run.returns.steps.tolist(), run.returns.values.round(6).tolist(), strict=True)
    rows = (json.dumps({"step": step, layout.RETURN_KEY: value}) for step, value in episodes)
    write_file(out / layout.METRICS, "\n".join(rows) + "\n")
    write_file(layout.chunk_path(out, 0), frames)


def _packed_clips(replay: Replay) -> bytes:
    """The first draw of clips that fits, as an .npz file.

    Crafter's nights are noisy and barely compress, so the draw kept may have fewer than its share.
    """
    for seed in range(_DRAWS):
        clips, file = replay.sample(_CLIPS, _CLIP_LENGTH, seed), io.BytesIO()
        np.savez_compressed(
            file,
            observation=np.concatenate(clips.observations),
            action=np.concatenate(clips.actions),
            reward=np.concatenate(clips.rewards),
            is_first=np.concatenate(clips.is_first),
        )
        if file.tell() <= _FRAME_BYTES:
            return file.getvalue()
    raise InputError(f"No draw of this run's frames fits in {_FRAME_BYTES:,} bytes. Use another.")


def _is_demo(folder: Path) -> bool:
    return (folder / layout.DESCRIPTION).exists() and "excerpt" in layout.read_description(folder)


def copy_last_checkpoint(source: Path, out: Path) -> None:
    """Keep a run as a public trainer leaves one: its last agent, in float16, its log and replay."""
    if any(out.glob("*")) and not _is_demo(out):
        raise InputError(f"{out} holds something other than a demo. Choose another folder.")
    last = open_run(source).checkpoints[-1]
    shutil.rmtree(out, ignore_errors=True)
    write_json(out / layout.DESCRIPTION, layout.read_description(source) | {"excerpt": True})
    weights = read_checkpoint(last.path).items()
    halves = {name: weight.half() for name, weight in weights if "slow_critic" not in name}
    write_checkpoint(layout.checkpoint_path(out, last.step), halves, {"step": str(last.step)})
    for file in (source / layout.METRICS, *layout.list_chunks(source).values()):
        write_file(out / file.relative_to(source), file.read_bytes())
