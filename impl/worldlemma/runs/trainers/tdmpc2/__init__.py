"""Run folders of TD-MPC2 (nicklashansen/tdmpc2), which hold neither settings nor experience."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Returns, Role, Setting
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.logs import Log, Row
from worldlemma.runs.trainer import STORE, Saved, Trainer, files, holds
from worldlemma.runs.trainers.tdmpc2.settings import Recipe, find_config
from worldlemma.tables import read_table

_LOG, _RETURN = "eval.csv", "episode_reward"
_PUBLISHED = re.compile(r"([a-z]+(?:-[a-z]+)+)-\d")
"""The authors name their checkpoints by task and seed."""
_SETTINGS: dict[Role, tuple[str, float]] = {
    "learning_rate": ("lr", 3e-4),
    "actor_learning_rate": ("lr", 3e-4),
    "critic_learning_rate": ("lr", 3e-4),
    "gradient_clip": ("grad_clip_norm", 20),
    "latent_groups": ("latent_dim", 512),
    "dynamics_weight": ("consistency_coef", 20),
    "reward_weight": ("reward_coef", 0.1),
    "continuation_weight": ("termination_coef", 1),
    "entropy": ("entropy_coef", 1e-4),
    "discount": ("discount_denom", 5),
}


class TDMPC2(Trainer):
    """logs/TASK/SEED/EXPERIMENT, or any folder with one of its checkpoints."""

    name, title = "tdmpc2", "TD-MPC2"
    mark = "models/final.pt"
    checkpoints = (mark, "models/*.pt", "*.pt")
    rolling = r"(models/)?(final|latest)\.pt"
    depth = 4
    saves_once = True
    assumable = ("simnorm_dim", "vmin", "vmax", "episode_length", "discount", "action_repeat")

    @classmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        verdict = holds(files(folder, *cls.checkpoints) + files(folder / STORE, "*.pt"), _weights)
        if verdict is None:  # it saves only when it ends
            verdict = (folder / "models").is_dir() and (folder / _LOG).is_file()
        return cls(folder, assume) if verdict else None

    def __init__(self, folder: Path, assume: Mapping[str, Any]) -> None:
        super().__init__(folder, assume)
        home = folder.resolve()
        self._home = home.parent if home.name == "models" else home
        self._paths = files(folder, *self.checkpoints)
        self.config = find_config(self._home, self._paths, self.notes)
        self.task = self.config.get("task", str, "") or self._named_task()

    def _named_task(self) -> str | None:
        if self._home.parent.name.isdecimal():
            return self._home.parent.parent.name
        published = _PUBLISHED.fullmatch(self._paths[0].stem) if len(self._paths) == 1 else None
        return published[1] if published else None

    def _step(self, path: Path) -> tuple[int, bool]:
        stored = _weights(CheckpointFile(path))
        if not stored:
            raise InputError(f"{path} holds no TD-MPC2 model. Move it elsewhere.")
        if "_task_emb.weight" in stored:
            raise InputError(
                f"{path} holds a multi-task TD-MPC2 model, and only single-task ones are read. "
                "Fix its task in a loader of your own, and audit that with --model."
            )
        numbered = re.search(r"\d[\d_]{0,17}$", path.stem)
        if numbered and not _PUBLISHED.fullmatch(path.stem):
            return int(numbered[0].replace("_", "")), False
        if self.resumes_from(path.name) and (step := self._last_step(path)) is not None:
            return step, True
        if len(self._paths) > 1:
            raise InputError(
                f"{path} shows no step. Name it STEP.pt, or give it a folder of its own."
            )
        self.notes.append(f"{path.name} does not show its step, and is listed at step 0.")
        return 0, True

    def _last_step(self, path: Path) -> int | None:
        """The planned one, if the evaluations reached it. Otherwise that of the last of them."""
        planned = evaluated = None
        with suppress(InputError):
            evaluated = max((int(row["step"]) for row in self._rows()), default=None)
        with suppress(InputError):
            planned = int(self.config.get("steps", float)) if path.stem == "final" else None
            every = self.config.get("eval_freq", float, 50_000)
            if planned and (evaluated is None or evaluated <= planned < evaluated + 2 * every):
                return planned
        if evaluated is not None:
            self.notes.append(
                f"{path.name} holds no step, so it is given that of the last evaluation."
            )
        return evaluated

    def updates(self, checkpoint: Saved) -> int | None:
        """One a step, once the first steps' are made up for. Until then every bias is zero."""
        bias = _weights(CheckpointFile(checkpoint.path)).get("_dynamics.0.bias")
        return 0 if bias and not bias.read().any() else checkpoint.step or None

    def _rows(self) -> Iterator[Row]:
        if (self._home / _LOG).is_file():
            table = read_table(self._home / _LOG)
            steps, values = table.steps(table.find("step")), table.numbers(table.find(_RETURN))
            for step, value in zip(steps.tolist(), values.tolist(), strict=True):
                yield {"step": step, _RETURN: value}

    def log(self, reached: int) -> Log:
        return Log(_LOG, self._rows(), self.notes, returns=(_RETURN,), losses="", reached=reached)

    def returns(self, log: Log) -> Returns | None:
        return log.returns(_RETURN, entry="the mean over one evaluation's episodes")

    def settings(self, checkpoints: Sequence[Saved]) -> dict[Role, Setting]:
        return {role: self.config.described(*entry) for role, entry in _SETTINGS.items()}

    @cached_property
    def _recipe(self) -> Recipe:
        return Recipe.of(self.task, self.config, self.assumed)

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        self.notes += self._recipe.notes
        self.plans = self._recipe.plans

        def load(path: Path) -> Encoder:
            from worldlemma.runs.trainers.tdmpc2.weights import translate

            return translate(path, _weights(CheckpointFile(path)), self._recipe)

        return load


def _weights(file: CheckpointFile) -> dict[str, StoredArray]:
    """From a whole checkpoint, or from the model's state alone. Empty for another trainer's."""
    stored = file.module_state(file.section("model") or file.contents)
    return stored if "_dynamics.0.ln.weight" in stored else {}
