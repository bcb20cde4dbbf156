"""Run folders of SheepRL's DreamerV3."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Replay, Returns, Role, Setting
from worldlemma.runs.formats.arrays import Span, StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile, numpy_dtype
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.formats.pickles import Instance
from worldlemma.runs.logs import Log, Row, event_rows
from worldlemma.runs.replay import Columns, Segment, first_arrays
from worldlemma.runs.sampling import SegmentReplay
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import SEES_REWARD, Saved, Trainer, files, from_newest, optimiser_steps
from worldlemma.runs.trainers.sheeprl.lineage import find_folder

_RETURN = "Rewards/rew_avg"
_SETTINGS: dict[Role, tuple[str, float | str]] = {
    "learning_rate": ("algo.world_model.optimizer.lr", 1e-4),
    "actor_learning_rate": ("algo.actor.optimizer.lr", 8e-5),
    "critic_learning_rate": ("algo.critic.optimizer.lr", 8e-5),
    "gradient_clip": ("algo.world_model.clip_gradients", 1000),
    "precision": ("fabric.precision", "32-true"),
    "weight_decay": ("algo.world_model.optimizer.weight_decay", 0),
    "train_ratio": ("algo.replay_ratio", 1),
    "latent_groups": ("algo.world_model.stochastic_size", 32),
    "latent_classes": ("algo.world_model.discrete_size", 32),
    "free_bits": ("algo.world_model.kl_free_nats", 1),
    "dynamics_weight": ("algo.world_model.kl_dynamic", 0.5),
    "representation_weight": ("algo.world_model.kl_representation", 0.1),
    "continuation_weight": ("algo.world_model.continue_scale_factor", 1),
    "entropy": ("algo.actor.ent_coef", 3e-4),
    "horizon": ("algo.horizon", 15),
    "discount": ("algo.gamma", 1 - 1 / 333),
}


class SheepRL(Trainer):
    """One version_N folder, which holds the resolved config.yaml, and those it resumed from."""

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
            read = {versions[-1].name, *(each.folder.name for each, _ in trainer.predecessors())}
            if others := [version.name for version in versions if version.name not in read]:
                trainer.notes.append(f"{versions[-1].name} is read, and not: {', '.join(others)}.")
        return trainer

    def __init__(self, folder: Path, config: Settings, assume: Mapping[str, Any]) -> None:
        super().__init__(folder, assume)
        if not re.match(r"dreamer_v3|p2e_dv3", config.get("algo.name", str)):
            raise config.refuse(
                "algo.name",
                "Of SheepRL's agents, only DreamerV3 is read. Load any other with --model.",
            )
        self.config = config
        self.task = config.get("env.id", str, "") or None
        self._columns = Columns(
            images=config.names("algo.cnn_keys.encoder"),
            vectors=config.names("algo.mlp_keys.encoder"),
            actions=("actions",),
            reward="rewards",
            is_terminal="terminated",
            is_last=("terminated", "truncated"),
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

    def predecessors(self) -> list[tuple[Trainer, int]]:
        return self._lineage

    @cached_property
    def _lineage(self) -> list[tuple[Trainer, int]]:
        found: list[tuple[Trainer, int]] = []
        seen, run = {self.folder.resolve()}, self
        while (link := run._resumed_from(self.notes)) and link[0].folder.resolve() not in seen:
            run, step = link
            seen.add(run.folder.resolve())
            found.insert(0, (run, min([step, *(later for _, later in found)])))
            self.notes.append(f"The run continues {run.folder} from step {step:,}.")
        return found

    def _resumed_from(self, notes: list[str]) -> tuple[SheepRL, int] | None:
        """The run whose checkpoint, or failing a record of that whose buffer, this one took up."""
        stored = PureWindowsPath(self.config.get("checkpoint.resume_from", str, ""))
        if not stored.parts and files(self.folder, "memmap_buffer/*/*/*"):
            return None
        with suppress(InputError):
            if stored.parts:
                home = self._find(stored.parts[:-2])
            else:
                own = sorted(self._saved_quietly(), key=lambda saved: saved.step)
                home = self._find(from_newest(own, _buffer_home)) if own else None
            run = home and SheepRL.recognise(home, {})
            if run and (run.task, run._columns) == (self.task, self._columns):
                if stored.parts:
                    return run, run._step(run.folder / "checkpoint" / stored.name)[0]
                return run, own[0].step - 1
        if stored.parts:
            notes.append(
                f"The run was resumed from {stored.as_posix()}, whose folder is not beside this "
                "one. Its checkpoints and returns are left out."
            )
        return None

    def _saved_quietly(self) -> list[Saved]:
        return SheepRL(self.folder, self.config, {}).saved()

    def _find(self, stored: Sequence[str]) -> Path | None:
        return find_folder(self.folder, self.config.get("run_name", str, ""), stored)

    def log(self, reached: int) -> Log:
        def rows() -> Iterator[Row]:
            for run, last in (*self._lineage, (self, 2**63)):
                for path in files(run.folder, "events.out.tfevents.*"):
                    logged = event_rows(path, (_RETURN, "Loss/", "Grads/"), self.notes)
                    yield from (row for row in logged if row["step"] <= last)

        losses = "(Loss|Grads)/.+"
        return Log("TensorBoard events", rows(), self.notes, returns=(_RETURN,), losses=losses)

    def returns(self, log: Log) -> Returns | None:
        entry = "the mean over the training episodes that ended since the entry before"
        return log.returns(_RETURN, entry=entry)

    def settings(self, checkpoints: Sequence[Saved]) -> dict[Role, Setting]:
        return {role: self.config.described(*entry) for role, entry in _SETTINGS.items()}

    def updates(self, checkpoint: Saved) -> int | None:
        file = CheckpointFile(checkpoint.path)
        return optimiser_steps(file, file.section("world_optimizer"))

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        if "reward" in self._columns.vectors:
            self.notes.append(SEES_REWARD)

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
        chains, home = [], self.folder
        if not files(home, "memmap_buffer/*/*/*"):  # a resumed run goes on with its first one's
            home = self._find(_buffer_home(file)) or home
        for rank, buffer in enumerate(buffers if isinstance(buffers, list) else [buffers]):
            for env, ring in enumerate(buffer.state["_buf"]):
                folder = home / "memmap_buffer" / f"rank_{rank}" / f"env_{env}"
                arrays = self._ring_arrays(file, ring.state["_buf"], folder)
                size, position = arrays["rewards"].shape[0], file.count(ring.state["_pos"])
                if position is None or position > size:
                    raise ValueError("its buffer's position is damaged")
                rows = [(0, position)]
                if ring.state["_full"] is True:
                    mapped = arrays["rewards"].path != file.path
                    stale = self._stale_rows(size) if unfinished and mapped else 0
                    rows.insert(0, (min(position + stale, size), size))
                    rows[1] = max(position + stale - size, 0), position
                    if stale:
                        self.notes.append(
                            f"Left out the oldest {stale:,} rows of each environment's replay, "
                            "which training may have overwritten since its last checkpoint."
                        )
                chain, age = [], sum(end - start for start, end in rows)
                for start, end in (pair for pair in rows if pair[1] > pair[0]):
                    path = arrays["rewards"].path
                    chain.append(Segment(path, arrays.copy, end - start, start, (-age, 1)))
                    age -= end - start
                chains.append(chain)
        return chains

    def _stale_rows(self, size: int) -> int:
        """How many of the oldest rows training may have overwritten since the last checkpoint."""
        every = self.config.get("checkpoint.every", int, 0)
        return min(max(every, 0) // max(self.config.get("env.num_envs", int, 1), 1), size // 2)

    def _ring_arrays(
        self, file: CheckpointFile, ring: Mapping[str, Any], folder: Path
    ) -> dict[str, StoredArray]:
        """Arrays (N, ...), from the checkpoint or from `folder`."""
        memmaps = {path.stem: path for path in files(folder, "*.memmap")}
        columns, arrays = self._columns, {}
        flags = [key for key in columns.is_last if key in ring]
        for key in (*columns.images, *columns.vectors, "actions", "rewards", "is_first", *flags):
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


def _buffer_home(file: CheckpointFile) -> tuple[str, ...]:
    """The parts of the path that the folder of the buffer's files had, if it has files."""
    buffers = file.section("rb")
    buffer = buffers[0] if isinstance(buffers, list) else buffers
    array = buffer.state["_buf"][0].state["_buf"]["rewards"]
    if not array.name.endswith(".MemmapArray"):
        return ()
    name = array.state["_filename"]
    parts = PureWindowsPath(*name.arguments if isinstance(name, Instance) else [name]).parts
    return parts[:-4]  # less memmap_buffer/rank_R/env_E/rewards.memmap


def _versions(folder: Path) -> list[Path]:
    """The version_N folders in order: those with checkpoints, if any has."""
    found = [path.parent for path in files(folder, "version_*/config.yaml")]
    found = [version for version in found if re.fullmatch(r"version_[0-9]+", version.name)]
    found.sort(key=lambda version: int(version.name.removeprefix("version_")))
    return [version for version in found if files(version, "*/*.ckpt")] or found
