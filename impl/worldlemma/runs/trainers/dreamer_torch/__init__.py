"""Run folders of dreamerv3-torch (NM512), which saves neither its settings nor its step."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from worldlemma._core.errors import InputError
from worldlemma._core.json_lines import is_number
from worldlemma.protocols import Encoder, Interface, Replay, Returns, Role, Setting
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.logs import Log, Row, jsonl_rows
from worldlemma.runs.replay import Arrays, Columns, Segment, chunk, first_arrays
from worldlemma.runs.sampling import SegmentReplay
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import (
    SEES_REWARD,
    STORE,
    Saved,
    Trainer,
    files,
    from_newest,
    holds,
    stamp,
)
from worldlemma.runs.trainers.dreamer_torch import contents
from worldlemma.runs.trainers.dreamer_torch.schedule import Schedule

if TYPE_CHECKING:
    from worldlemma.dreamer import WorldModel

_FEWEST_FRAMES = 32
"""In a replay that is to show the settings."""
_LOG = "metrics.jsonl"
_FOREIGN = (".hydra", "eval.csv")
_LOSSES = r"(?!log_)\w+_(loss|grad_norm)"
_SETTINGS: dict[Role, tuple[str, float]] = {
    "learning_rate": ("model_lr", 1e-4),
    "actor_learning_rate": ("actor.lr", 3e-5),
    "critic_learning_rate": ("critic.lr", 3e-5),
    "gradient_clip": ("grad_clip", 1000),
    "precision": ("precision", 32),
    "weight_decay": ("weight_decay", 0),
    "train_ratio": ("train_ratio", 512),
    "latent_groups": ("dyn_stoch", 32),
    "latent_classes": ("dyn_discrete", 32),
    "free_bits": ("kl_free", 1),
    "dynamics_weight": ("dyn_scale", 0.5),
    "representation_weight": ("rep_scale", 0.1),
    "reward_weight": ("reward_head.loss_scale", 1),
    "continuation_weight": ("cont_head.loss_scale", 1),
    "entropy": ("actor.entropy", 3e-4),
    "horizon": ("imag_horizon", 15),
    "discount": ("discount", 0.997),
}
_LOGGED_SETTINGS = ("kl_free", "dyn_scale", "rep_scale")
_OBSERVED_REWARD = "obs_reward"
_BOOKKEEPING = re.compile(r"is_first|is_last|is_terminal|reward|discount|action|logprob|log_.*")


class DreamerTorch(Trainer):
    """Sizes follow from the weights' shapes, and steps from the optimiser's count of updates."""

    name = title = "dreamerv3-torch"
    mark = "latest.pt"
    checkpoints = (mark, "*.pt", "*/*.pt")
    rolling = r"latest\.pt"
    counts_frames = True
    assumable = (
        *("activation", "encoder_activation", "decoder_activation"),
        *("unimix", "classes", "cnn_sigmoid", "symlog_inputs", "vector_keys"),
        *("dyn_mean_act", "dyn_std_act", "dyn_min_std", "discount", "action_repeat"),
        *("actor_dist", "actor_unimix", "actor_min_std", "actor_max_std"),
    )

    _known_classes: int | None = None

    @classmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        marked = files(folder, cls.mark, "step_*.pt", "snapshots/*.pt")
        candidates = files(folder, *cls.checkpoints) if files(folder, _LOG) else marked
        if (folder / "train_eps").is_dir():
            return cls(folder, assume)
        kept = files(folder / STORE, "*.pt")
        verdict = holds(candidates + kept, contents.world_model)
        if verdict is None:  # its weights are damaged, unless they are another trainer's
            verdict = bool(marked or kept) and not any((folder / n).exists() for n in _FOREIGN)
        return cls(folder, assume) if verdict else None

    def _step(self, path: Path) -> tuple[int, bool]:
        file = CheckpointFile(path)
        contents.parameters(file)
        if named := re.search(r"step[_=-]?(\d{1,18})$", path.stem):
            return int(named[1]), False
        updates = contents.updates(file)
        if updates is not None and (step := self._schedule.step_after(updates)) is not None:
            self.notes.append(
                "dreamerv3-torch saves no step: it is estimated from the optimiser's count of "
                "updates and metrics.jsonl. A copy named step_N.pt is taken to be at step N."
            )
            return step, True
        if numbered := re.search(r"(\d{1,18})$", path.stem):
            return int(numbered[1]), False
        if self._schedule.last_save is None:
            self.notes.append("With no metrics.jsonl, a checkpoint's step is its count of updates.")
            return updates or 0, True
        self.notes.append(
            f"{path.name} holds no step, so it is given that of the last save logged."
        )
        return self._schedule.last_save, True

    def revised_step(self, checkpoint: Saved, source: str) -> int:
        with suppress(InputError):
            if source == self.mark and self._schedule.interval:
                updates = checkpoint.updates or self.updates(checkpoint)
                step = None if updates is None else self._schedule.save_after(updates)
                if step is not None and abs(step - checkpoint.step) > self._schedule.interval / 4:
                    return step
        return checkpoint.step

    def updates(self, checkpoint: Saved) -> int | None:
        return contents.updates(CheckpointFile(checkpoint.path))

    @cached_property
    def _schedule(self) -> Schedule:
        latest, log = self.folder / self.mark, self.folder / _LOG
        newest, logged_since = None, False
        with suppress(InputError):
            newest = contents.updates(CheckpointFile(latest))
            logged_since = stamp(log)[0] > stamp(latest)[0] + 2 * 10**9
        return Schedule(jsonl_rows(log), newest, logged_since=logged_since)

    def log(self, reached: int) -> Log:
        rows = filter(_follows_an_update, jsonl_rows(self.folder / _LOG, self.notes))
        returns = ("train_return", "eval_return")
        return Log(_LOG, rows, self.notes, returns=returns, losses=_LOSSES, reached=reached)

    def returns(self, log: Log) -> Returns | None:
        read = partial(log.returns, unit="frames, with action repeat")
        evaluation = "the mean over one evaluation's episodes"
        return read("train_return") or read("eval_return", entry=evaluation)

    def settings(self, checkpoints: Sequence[Saved]) -> dict[Role, Setting]:
        """The values are those that the optimisers, the weights or the log happen to show."""
        values: dict[str, float] = {}
        with suppress(InputError):
            for row in filter(_follows_an_update, jsonl_rows(self.folder / _LOG)):
                values |= {k: round(row[k], 9) for k in _LOGGED_SETTINGS if is_number(row.get(k))}
        with suppress(InputError):
            values |= from_newest(checkpoints, contents.learning_rates)
        with suppress(InputError):
            size, classes = (
                from_newest(checkpoints, contents.latent_size),
                self._classes(checkpoints),
            )
            values |= {"dyn_stoch": size // (classes or 2), "dyn_discrete": classes}
        return {
            role: Setting(n, values.get(n), default) for role, (n, default) in _SETTINGS.items()
        }

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        classes = self._classes(checkpoints)
        self._note_assumptions(checkpoints)

        def build(file: CheckpointFile, settled: Mapping[str, Any]) -> WorldModel:
            from worldlemma.runs.trainers.dreamer_torch.weights import translate

            stored, example = contents.parameters(file), first_arrays(self._episodes)
            columns = self._columns(stored, example).sized(example)
            assumed = Settings({**settled, **self._supplied}, "assume")
            agent = translate(file, stored, assumed, classes, columns)
            agent.interface = self._interface(agent.interface, columns)
            return agent

        settled = cache(lambda: self._settle(checkpoints, lambda file: build(file, {})))
        return lambda path: build(CheckpointFile(path), settled())

    def _interface(self, model: Interface, columns: Columns) -> Interface:
        notes = ["dreamerv3-torch draws actions while it trains, and evaluates the likeliest."]
        repeat = self.assumed.count("action_repeat", self._logged_repeat, most=10**6)
        if not repeat:
            notes.append("The action repeat is taken to be 1. Supply action_repeat if it was not.")
        return replace(
            model,
            reward_key=_OBSERVED_REWARD if _OBSERVED_REWARD in columns.vectors else None,
            action_repeat=repeat or 1,
            notes=tuple(notes),
        )

    @cached_property
    def _logged_repeat(self) -> int:
        """Its steps count frames, and its replay's size actions. 0 if the log does not show it."""
        with suppress(InputError):
            for row in jsonl_rows(self.folder / _LOG):
                if row["step"] and is_number(size := row.get("dataset_size", 0)) and size > 0:
                    frames: float = row["step"] / size
                    return round(frames) if abs(frames - round(frames)) < 0.1 else 0
        return 0

    def _settle(
        self, checkpoints: Sequence[Saved], build: Callable[[CheckpointFile], WorldModel]
    ) -> dict[str, Any]:
        """The settings that the fit of a sound checkpoint to the replay shows, the newest first."""
        from worldlemma.runs.trainers.dreamer_torch.settling import settle

        replay = self._replay(checkpoints)
        tried = checkpoints[:: max(len(checkpoints) // 2, 1)][:2]  # the newest may have diverged
        try:
            if replay is None or replay.sample(_FEWEST_FRAMES, 1, 0).rewards.size < _FEWEST_FRAMES:
                raise InputError("It has too few frames.")
            found, notes = from_newest(
                list(dict.fromkeys([*tried, checkpoints[-1]])),
                lambda file: settle(build(file), replay, self._supplied),
            )
        except InputError as error:
            found, notes = {}, [f"The defaults could not be checked on the replay. {error}"]
        self.late_notes += notes
        return found

    def _note_assumptions(self, checkpoints: Sequence[Saved]) -> None:
        self.notes.append(
            "dreamerv3-torch saves no settings. Those not supplied are taken to be its defaults, "
            "such as activation=SiLU and unimix=0.01, unless its replay shows otherwise."
        )
        with suppress(InputError):
            stored = from_newest(checkpoints, contents.parameters)
            if _OBSERVED_REWARD in self._columns(stored, first_arrays(self._episodes)).vectors:
                self.notes.append(SEES_REWARD)

    def _classes(self, checkpoints: Sequence[Saved]) -> int:
        """The classes in each latent group. The weights show only groups times classes."""
        if self._known_classes is None:
            self._known_classes = self._find_classes(checkpoints)
        return self._known_classes

    def _find_classes(self, checkpoints: Sequence[Saved]) -> int:
        if "classes" in self.assumed:
            return self.assumed.count("classes", most=2**20)
        with suppress(InputError):
            if from_newest(checkpoints, contents.is_gaussian):
                return 0
        with suppress(InputError):
            return from_newest(checkpoints, contents.classes_from_momentum)
        with suppress(InputError):
            size = from_newest(checkpoints, contents.latent_size)
            squarest = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
            classes = size // 32 if size % 32 == 0 and size >= 256 else squarest
            self.notes.append(
                f"The latent's {size} entries are assumed to be {size // classes} groups of "
                f"{classes} classes. Supply classes if dyn_discrete was different."
            )
            return classes
        return 32  # no checkpoint can be read, and each load will say why

    def replay(self, checkpoints: Sequence[Saved]) -> Replay | None:
        if replay := self._replay(checkpoints):
            self.notes += replay.leave_out_torn()
            if self._episodes[0][0].path.parent.name == "eval_eps":
                self.notes.append("With no train_eps, the replay is that of the evaluations.")
        return replay

    def _replay(self, checkpoints: Sequence[Saved]) -> SegmentReplay | None:
        if not self._episodes:
            return None
        stored = cache(lambda: from_newest(checkpoints, contents.parameters))
        return SegmentReplay(
            self._episodes, lambda arrays: self._columns(stored(), arrays), episodic=True
        )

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
        # The Minecraft preset adds the reward as a last observation, which it does not decode.
        with_reward = (*decoded, _OBSERVED_REWARD) if _OBSERVED_REWARD in sizes else decoded
        fitting = (
            keys
            for keys in (decoded, with_reward, tuple(sizes))
            if layer and layer.shape[1:] == (sum(sizes[key] for key in keys),)
        )
        vectors = self.assumed.names("vector_keys") or next(fitting, ())
        return Columns(images, vectors, action_follows=False)


def _follows_an_update(row: Row) -> bool:
    """Where no update fell between two logs, the trainer writes NaN for every mean."""
    return is_number(row.get("update_count", 0))
