"""Run folders of dreamerv3-torch (NM512), which saves neither its settings nor its step."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from worldlemma._core.errors import InputError
from worldlemma._core.json_lines import is_number, read_rows
from worldlemma.protocols import Encoder, Replay, Returns
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.logs import read_jsonl_returns
from worldlemma.runs.replay import (
    Arrays,
    Columns,
    Segment,
    SegmentReplay,
    chunk,
    first_arrays,
    note_torn,
)
from worldlemma.runs.trainer import STORE, Saved, Trainer, files, from_newest

_DEFAULTS = {"activation": "SiLU", "unimix": 0.01, "cnn_sigmoid": False}
_BOOKKEEPING = re.compile(r"is_first|is_last|is_terminal|reward|discount|action|logprob|log_.*")


class DreamerTorch(Trainer):
    """Sizes follow from the weights' shapes, and steps from the optimiser's count of updates."""

    name = title = "dreamerv3-torch"
    mark = "latest.pt"
    checkpoints = (mark, "*.pt", "*/*.pt")
    assumable = (
        *("activation", "encoder_activation", "decoder_activation"),
        *("unimix", "classes", "cnn_sigmoid", "symlog_inputs", "vector_keys"),
    )

    @classmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        marked = files(folder, cls.mark, "step_*.pt", "snapshots/*.pt")
        marked = marked or files(folder / STORE, "*.pt")
        logged = files(folder, "metrics.jsonl") and files(folder, *cls.checkpoints)
        return cls(folder, assume) if marked or logged or (folder / "train_eps").is_dir() else None

    def _step(self, path: Path) -> tuple[int, bool]:
        file = CheckpointFile(path)
        _parameters(file)
        if named := re.search(r"step[_=-]?(\d{1,18})$", path.stem):
            return int(named[1]), False
        updates = file.count(_optimiser_state(file)[0].get("step"))
        if updates is not None and (step := self._schedule.step_after(updates)) is not None:
            self.notes.append(
                "dreamerv3-torch saves no step: it is estimated from the optimiser's count of "
                "updates and metrics.jsonl. A copy named step_N.pt is taken to be at step N."
            )
            return step, True
        if numbered := re.search(r"(\d{1,18})$", path.stem):
            return int(numbered[1]), False
        if self._schedule.last_step is None:
            self.notes.append("With no metrics.jsonl, a checkpoint's step is its count of updates.")
            return updates or 0, True
        self.notes.append(f"{path.name} holds no step, so it is given the last one logged.")
        return self._schedule.last_step, True

    @cached_property
    def _schedule(self) -> _Schedule:
        return _Schedule(self.folder / "metrics.jsonl")

    def returns(self) -> Returns | None:
        log = self.folder / "metrics.jsonl"
        read = partial(read_jsonl_returns, log, unit="frames, with action repeat", notes=self.notes)
        evaluation = "the mean over one evaluation's episodes"
        return read("train_return") or read("eval_return", entry=evaluation)

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        classes = self._classes(checkpoints)
        if assumed := [f"{k}={v}" for k, v in _DEFAULTS.items() if k not in self.assumed]:
            self.notes.append(
                f"dreamerv3-torch saves no settings, so its defaults are assumed: "
                f"{', '.join(assumed)}. Supply any that the run changed."
            )

        def load(path: Path) -> Encoder:
            from worldlemma.runs.trainers.dreamer_torch.weights import translate

            file, example = CheckpointFile(path), first_arrays(self._episodes)
            stored = _parameters(file)
            columns = self._columns(stored, example).sized(example)
            return translate(file, stored, self.assumed, classes, columns)

        return load

    def _classes(self, checkpoints: Sequence[Saved]) -> int:
        """The classes in each latent group. The weights show only groups times classes."""
        if "classes" in self.assumed:
            return self.assumed.count("classes", most=2**20)
        with suppress(InputError):
            return from_newest(checkpoints, _classes_from_momentum)
        with suppress(InputError):
            size = from_newest(checkpoints, _latent_size)
            squarest = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
            classes = size // 32 if size % 32 == 0 and size >= 256 else squarest
            self.notes.append(
                f"The latent's {size} entries are assumed to be {size // classes} groups of "
                f"{classes} classes. Supply classes if dyn_discrete was different."
            )
            return classes
        return 32  # no checkpoint can be read, and each load will say why

    def replay(self, checkpoints: Sequence[Saved]) -> Replay | None:
        if not self._episodes:
            return None
        self.notes += note_torn(episode.path for (episode,) in self._episodes)
        stored = cache(lambda: from_newest(checkpoints, _parameters))
        return SegmentReplay(self._episodes, lambda arrays: self._columns(stored(), arrays))

    @cached_property
    def _episodes(self) -> list[list[Segment]]:
        paths = files(self.folder, "train_eps/*.npz") or files(self.folder, "eval_eps/*.npz")
        lengths = (re.fullmatch(r"\d{8}T\d+-\w+-(\d+)", path.stem) for path in paths)
        return [[chunk(p, int(n[1]) if n else None)] for p, n in zip(paths, lengths, strict=True)]

    def _columns(self, stored: Arrays, arrays: Arrays) -> Columns:
        images = ("image",) if "encoder._cnn.layers.0.weight" in stored else ()
        layer = stored.get("encoder._mlp.layers.Encoder_linear0.weight")
        sizes = {
            key: math.prod(array.shape[1:])
            for key, array in sorted(arrays.items())
            if len(array.shape) <= 3 and not _BOOKKEEPING.fullmatch(key)
        }
        heads = (re.fullmatch(r"heads.decoder._mlp.mean_layer.(.+).bias", n) for n in stored)
        decoded = tuple(head[1] for head in heads if head and head[1] in sizes)
        fitting = (
            keys
            for keys in (decoded, tuple(sizes))
            if layer and layer.shape[1:] == (sum(sizes[key] for key in keys),)
        )
        vectors = self.assumed.names("vector_keys") or next(fitting, ())
        return Columns(images, vectors, action_follows=False)


class _Schedule:
    """When the updates and the saves happened, according to metrics.jsonl.

    The trainer saves just before each evaluation. Its logged `update_count` starts again after
    a resume, while the optimiser's count continues from the last save.
    """

    def __init__(self, log: Path) -> None:
        self.steps: list[float] = []
        self.updates: list[float] = []
        self.saves: list[float] = []
        self.last_step: int | None = None
        resumed_at = previous = 0.0
        for row in read_rows(log) if log.is_file() else ():
            step, count = row["step"], row.get("update_count")
            self.last_step = int(step)
            if "eval_return" in row or len(row) == 1:
                self.saves.append(step)
            if isinstance(count, int | float) and is_number(count):
                if count < previous:
                    resumed_at = self._rewind()
                self.steps.append(step)
                self.updates.append(resumed_at + count)
                previous = count

    def _rewind(self) -> float:
        """Drop the updates since the last save, which a resume loses, and give that save's."""
        saved = max((step for step in self.saves if step <= self.steps[-1]), default=0)
        updates = float(np.interp(saved, self.steps, self.updates))
        while self.steps and self.steps[-1] > saved:
            del self.steps[-1], self.updates[-1]
        return updates

    def step_after(self, updates: int) -> int | None:
        """The step by which `updates` had been made, moved to a save if one is near."""
        if len(self.steps) < 2 or self.updates[-1] <= self.updates[-2]:
            return None
        pace = (self.steps[-1] - self.steps[-2]) / (self.updates[-1] - self.updates[-2])
        step = float(np.interp(updates, self.updates, self.steps))
        step += pace * max(updates - self.updates[-1], 0)
        saves = sorted(set(self.saves))
        if len(saves) >= 2:
            interval = statistics.mode(np.diff(saves).tolist())
            nearest = min([*saves, saves[-1] + interval], key=lambda save: abs(save - step))
            step = nearest if abs(nearest - step) < interval / 4 else step
        return round(step) if 0 <= step < 2**62 else None


def _parameters(file: CheckpointFile) -> dict[str, StoredArray]:
    """The world model's weights, from a whole checkpoint or from the agent's state alone."""
    section = file.section("agent_state_dict") or file.contents
    stored = file.module_state(section)
    weights = {n.removeprefix("_wm."): a for n, a in stored.items() if n.startswith("_wm.")}
    if not weights:
        raise InputError(f"{file.path} holds no dreamerv3-torch world model. Move it elsewhere.")
    return weights


def _optimiser_state(file: CheckpointFile) -> list[dict[str, object]]:
    """Adam's state for each weight of the world model; one empty entry if it is not saved."""
    optimisers = file.section("optims_state_dict")
    for name in optimisers if isinstance(optimisers, dict) else ():
        state = file.section("optims_state_dict", name, "state")
        if isinstance(name, str) and "_model_opt" in name and isinstance(state, dict):
            return [entry for entry in state.values() if isinstance(entry, dict)] or [{}]
    return [{}]


def _latent_size(file: CheckpointFile) -> int:
    (size,) = _parameters(file)["dynamics._obs_stat_layer.bias"].shape
    return max(size, 1)


def _classes_from_momentum(file: CheckpointFile) -> int:
    """Read the grouping off Adam's momentum.

    A softmax ignores a shift of its logits, so their bias's gradient sums to zero over each
    group, and so does the running mean of that gradient. No smaller group has that property.
    """
    size = _latent_size(file)
    stored = (file.array(entry.get("exp_avg")) for entry in _optimiser_state(file))
    momenta = [array.read() for array in stored if array and array.shape == (size,)]
    for classes in (n for n in range(2, min(size, 4096) + 1) if size % n == 0):
        for momentum in momenta:
            sums = np.abs(momentum.reshape(-1, classes).sum(1)).sum()
            # Unrelated entries leave about 1 / sqrt(classes); float16 rounding leaves 1e-3.
            if classes < size and sums < 0.01 * np.abs(momentum).sum():
                return classes
    raise ValueError("its optimiser does not show the latent's groups")
