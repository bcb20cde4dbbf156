"""Run folders of r2dreamer (NM512), which saves neither its step nor its experience."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Interface, Returns, Role, Setting
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.logs import Log, Row, event_text, jsonl_rows
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import STORE, Saved, Trainer, files, holds, optimiser_steps

_CONFIG, _LOG = ".hydra/config.yaml", "metrics.jsonl"
_RETURN, _EVALUATED = "episode/score", "episode/eval_score"
_LOSSES = r"train/(loss/.+|opt/(loss|grad_norm))"
_FINISHED = 0.998  # of the planned steps. Mixed precision skips about one update in 2,000.
_SETTINGS: dict[Role, tuple[str, float]] = {
    "learning_rate": ("model.lr", 4e-5),
    "actor_learning_rate": ("model.lr", 4e-5),
    "critic_learning_rate": ("model.lr", 4e-5),
    "gradient_clip": ("model.agc", 0.3),
    "train_ratio": ("env.train_ratio", 512),
    "latent_groups": ("model.rssm.stoch", 32),
    "latent_classes": ("model.discrete", 16),
    "free_bits": ("model.kl_free", 1),
    "dynamics_weight": ("model.loss_scales.dyn", 1),
    "representation_weight": ("model.loss_scales.rep", 0.1),
    "reward_weight": ("model.loss_scales.rew", 1),
    "continuation_weight": ("model.loss_scales.con", 1),
    "entropy": ("model.act_entropy", 3e-4),
    "horizon": ("model.imag_horizon", 15),
    "discount": ("model.horizon", 333),  # the discount is 1 - 1 / horizon
}
_STANDS_FOR_DECODING = {
    "dreamer": ("model.loss_scales.recon", 1),
    "r2dreamer": ("model.loss_scales.barlow", 0.05),
    "infonce": ("model.loss_scales.infonce", 1),
    "dreamerpro": ("model.loss_scales.swav", 1),
}
"""For each `rep_loss`, the weight of the loss that ties the state to the observation."""


class R2Dreamer(Trainer):
    """Sizes follow from the weights' shapes, and steps from the optimiser's count of updates."""

    name = title = "r2dreamer"
    mark = "latest.pt"
    checkpoints = (mark, "*.pt", "*/*.pt")
    rolling = r"latest\.pt"
    counts_frames = True
    depth = 2
    saves_once = True
    assumable = ("activation", "classes", "image_size", "action_sizes", "action_repeat")

    @classmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        paths = files(folder, *cls.checkpoints) + files(folder / STORE, "*.pt")
        verdict = holds(paths, _weights)
        if verdict is None and (folder / _CONFIG).is_file():  # it saves only when it ends
            verdict = "model.rep_loss" in Settings.read(folder / _CONFIG)
        return cls(folder, assume) if verdict else None

    def __init__(self, folder: Path, assume: Mapping[str, Any]) -> None:
        super().__init__(folder, assume)
        self.config = self._read_config()
        self.task = self.config.get("env.task", str, "") or None

    def _read_config(self) -> Settings:
        """Hydra writes elsewhere in a sweep, or if `logdir` has a ~. TensorBoard has a copy."""
        if (self.folder / _CONFIG).is_file():
            return Settings.read(self.folder / _CONFIG)
        for path in reversed(files(self.folder, "events.out.tfevents.*")):
            if text := event_text(path, "config/yaml"):
                return Settings.parse(text.removeprefix(b"```yaml").removesuffix(b"```"), path)
        self.notes.append(
            f"The run has neither {_CONFIG} nor its TensorBoard events, so r2dreamer's defaults "
            "are assumed, such as activation=SiLU, 32 latent groups and a horizon of 333."
        )
        return Settings({}, _CONFIG)

    def _step(self, path: Path) -> tuple[int, bool]:
        file = CheckpointFile(path)
        if not _weights(file):
            raise InputError(f"{path} holds no r2dreamer agent. Move it elsewhere.")
        if named := re.search(r"(\d{1,18})$", path.stem):
            return int(named[1]), False
        updates = _updates(file)
        if updates is not None and "trainer.steps" in self.config:
            return self._step_after(updates), True
        logged = [int(row["step"]) for row in jsonl_rows(self.folder / _LOG)]
        given = "the last one logged" if logged else "its count of updates"
        self.notes.append(f"{path.name} holds no step, so it is given {given}.")
        return logged[-1] if logged else updates or 0, True

    def _step_after(self, updates: int) -> int:
        """Updates begin once each environment has filled a clip, and then keep a fixed pace."""
        plan = self.config.under("trainer")
        planned, repeat, length, size, ratio = (
            plan.get(name, float)
            for name in ("steps", "action_repeat", "batch_length", "batch_size", "train_ratio")
        )
        start = (length + 2) * self.config.get("env.env_num", int) * repeat
        pace = size * length * repeat / ratio
        step = start + max(updates - plan.get("pretrain", int, 0), 0) * pace
        if step + pace >= _FINISHED * planned:
            return int(planned)
        self.notes.append(
            "r2dreamer saves no step: it is worked out from the optimiser's count of updates. "
            "A copy whose name ends in a number is taken to be at that step."
        )
        return int(step) if updates else 0

    def updates(self, checkpoint: Saved) -> int | None:
        return _updates(CheckpointFile(checkpoint.path))

    def log(self, reached: int) -> Log:
        rows = jsonl_rows(self.folder / _LOG, self.notes)
        rows = _in_order(rows, self.config.get("env.env_num", int, 16))
        returns = (_RETURN, _EVALUATED)
        return Log(_LOG, rows, self.notes, returns=returns, losses=_LOSSES, reached=reached)

    def returns(self, log: Log) -> Returns | None:
        unit, evaluation = "frames, with action repeat", "the mean over one evaluation's episodes"
        return log.returns(_RETURN, unit=unit) or log.returns(
            _EVALUATED, entry=evaluation, unit=unit
        )

    def settings(self, checkpoints: Sequence[Saved]) -> dict[Role, Setting]:
        table = _SETTINGS.copy()
        if weight := _STANDS_FOR_DECODING.get(self.config.get("model.rep_loss", str, "")):
            table["decoder_weight"] = weight
        return {role: self.config.described(*entry) for role, entry in table.items()}

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        def load(path: Path) -> Encoder:
            from worldlemma.runs.trainers.r2dreamer.weights import translate

            agent = translate(path, _weights(CheckpointFile(path)), self.config, self.assumed)
            agent.interface = self._interface(agent.interface)
            return agent

        return load

    def _interface(self, model: Interface) -> Interface:
        env = self.config.under("env")
        notes = ["r2dreamer draws actions while it trains, and evaluates the likeliest."]
        if "action_repeat" not in env and "action_repeat" not in self.assumed:
            notes.append("The action repeat is taken to be 1. Supply action_repeat if it was not.")
        if env.get("clip_reward", bool, False):
            notes.append("The trainer gave the model only the sign of each reward (clip_reward).")
        return replace(
            model,
            vector_pattern=env.get("encoder.mlp_keys", str, ".*"),
            action_repeat=self._repeat,
            time_limit=int(env.get("time_limit", float, 0)) // self._repeat or None,
            notes=tuple(notes),
        )

    @cached_property
    def _repeat(self) -> int:
        """Crafter and Memory Maze take no notice of the setting, but for counting steps."""
        ignored = (self.task or "").startswith(("crafter_", "memorymaze_"))
        configured = 1 if ignored else self.config.count("env.action_repeat", 1, most=10**6)
        return max(self.assumed.count("action_repeat", configured, most=10**6), 1)


def _weights(file: CheckpointFile) -> dict[str, StoredArray]:
    """From a whole checkpoint, or from the agent's state alone. Empty for another trainer's."""
    stored = file.module_state(file.section("agent_state_dict") or file.contents)
    return stored if any(name.startswith("rssm._deter_net.") for name in stored) else {}


def _updates(file: CheckpointFile) -> int | None:
    return optimiser_steps(file, file.section("optims_state_dict", "_optimizer"))


def _in_order(rows: Iterable[Row], envs: int) -> Iterator[Row]:
    """An episode is logged at its step plus its environment's number, which is no resume."""
    highest = 0
    for row in rows:
        highest = highest if 0 < highest - row["step"] < envs else row["step"]
        yield {**row, "step": highest}
