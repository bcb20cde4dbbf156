"""Run folders of SheepRL's DreamerV3."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Replay, Returns
from worldlemma.runs.formats.arrays import Span, StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile, numpy_dtype
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.formats.pickles import Instance
from worldlemma.runs.logs import read_event_returns
from worldlemma.runs.replay import Columns, Segment, SegmentReplay, first_arrays
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import Saved, Trainer, files, from_newest


class SheepRL(Trainer):
    """One version_N folder, which holds the resolved config.yaml."""

    name = "sheeprl"
    title = "SheepRL"
    mark = "config.yaml"
    checkpoints = ("checkpoint/*.ckpt",)

    @classmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        if (folder / cls.mark).is_file():
            config = Settings.read(folder / cls.mark)
            return cls(folder, config, assume) if "algo.name" in config else None
        versions = _versions(folder)
        trainer = cls.recognise(versions[-1], assume) if versions else None
        if trainer and len(versions) > 1:
            trainer.notes.append(f"Of the {len(versions)} versions, {versions[-1].name} is read.")
        return trainer

    def __init__(self, folder: Path, config: Settings, assume: Mapping[str, Any]) -> None:
        super().__init__(folder, assume)
        if not re.match(r"dreamer_v3|p2e_dv3", config.get("algo.name", str)):
            raise config.refuse("algo.name", "Of SheepRL's agents, only DreamerV3 is read.")
        self.config = config
        self.task = config.get("env.id", str, "") or None
        self._columns = Columns(
            images=config.names("algo.cnn_keys.encoder"),
            vectors=config.names("algo.mlp_keys.encoder"),
            actions=("actions",),
            reward="rewards",
            channels_first=True,
        )
        self._buffer: list[list[Segment]] = []

    def _step(self, path: Path) -> tuple[int, bool]:
        if named := re.fullmatch(r"ckpt_(\d{1,18})_\d+", path.stem):
            return int(named[1]), False
        file = CheckpointFile(path)
        if (iterations := file.count(file.section("iter_num"))) is None:
            raise InputError(f"{path} shows no step. Name it ckpt_STEP_0.ckpt, as SheepRL does.")
        return iterations * self.config.count("env.num_envs", most=2**20), False

    def returns(self) -> Returns | None:
        events = files(self.folder, "events.out.tfevents.*")
        entry = "the mean over the training episodes that ended since the entry before"
        return read_event_returns(events, "Rewards/rew_avg", entry=entry, notes=self.notes)

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        if "reward" in self._columns.vectors:
            self.notes.append(
                "The encoder is given the reward, so the reward error is not comparable with "
                "that of other trainers."
            )

        def load(path: Path) -> Encoder:
            from worldlemma.runs.trainers.sheeprl.weights import translate

            columns = self._columns.sized(first_arrays(self._buffer))
            return translate(CheckpointFile(path), self.config, columns)

        return load

    def replay(self, checkpoints: Sequence[Saved]) -> Replay | None:
        unfinished = checkpoints[-1].step < self.config.get("algo.total_steps", int, 0)
        try:
            self._buffer = from_newest(checkpoints, partial(self._chains, unfinished=unfinished))
        except InputError as error:
            self.notes.append(f"The replay is not used. {error}")
            return None
        return SegmentReplay(self._buffer, lambda _: self._columns)

    def _chains(self, file: CheckpointFile, *, unfinished: bool) -> list[list[Segment]]:
        """Each environment's ring buffer, from its oldest row."""
        buffers = file.section("rb")
        if buffers is None:
            raise InputError(f"{file.path} describes no buffer, as buffer.checkpoint was off.")
        chains = []
        for rank, buffer in enumerate(buffers if isinstance(buffers, list) else [buffers]):
            for env, ring in enumerate(buffer.state["_buf"]):
                folder = self.folder / "memmap_buffer" / f"rank_{rank}" / f"env_{env}"
                arrays = self._ring_arrays(file, ring.state["_buf"], folder)
                size, position = arrays["rewards"].shape[0], file.count(ring.state["_pos"])
                if position is None or position > size:
                    raise ValueError("its buffer's position is damaged")
                path = arrays["rewards"].path
                chain = [Segment(path, arrays.copy, position)]
                if ring.state["_full"] is True:
                    start = position + (self._stale_rows(size) if unfinished else 0)
                    if start < size:
                        chain.insert(0, Segment(path, arrays.copy, size - start, start))
                chains.append(chain)
        return chains

    def _stale_rows(self, size: int) -> int:
        """How many of the oldest rows training may have overwritten since the last checkpoint."""
        every = self.config.get("checkpoint.every", int, 0)
        return min(max(every, 0) // max(self.config.get("env.num_envs", int, 1), 1), size // 2)

    def _ring_arrays(
        self, file: CheckpointFile, ring: Mapping[str, Any], folder: Path
    ) -> dict[str, StoredArray]:
        """Arrays (N, ...), from the checkpoint or from `folder`. Stored paths are not followed."""
        memmaps = {path.stem: path for path in files(folder, "*.memmap")}
        columns, arrays = self._columns, {}
        for key in (*columns.images, *columns.vectors, "actions", "rewards", "is_first"):
            if key not in ring:
                raise InputError(f"The buffer in {file.path} has no {key}.")
            value = ring[key]
            if isinstance(value, Instance) and value.name.endswith(".MemmapArray"):
                if key not in memmaps:
                    raise InputError(f"{folder} has no {key}.memmap.")
                source = Span(memmaps[key], 0, memmaps[key].stat().st_size)
                shape, dtype = tuple(value.state["_shape"]), numpy_dtype(value.state["_dtype"])
                with reading(memmaps[key]):
                    array = StoredArray(source, shape, dtype)
            elif (found := file.array(value)) is not None:
                array = found
            else:
                raise ValueError(f"its buffer's {key} is damaged")
            arrays[key] = array.reshaped(array.shape[0], *array.shape[2:])  # one environment each
        return arrays


def _versions(folder: Path) -> list[Path]:
    """The version_N folders in order: those with checkpoints, if any has."""
    found = [path.parent for path in files(folder, "version_*/config.yaml")]
    found = [version for version in found if re.fullmatch(r"version_[0-9]+", version.name)]
    found.sort(key=lambda version: int(version.name.removeprefix("version_")))
    return [version for version in found if files(version, "*/*.ckpt")] or found
