"""Run folders of the official DreamerV3 (danijar/dreamerv3), in its three layouts."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any, Self

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Replay, Returns, Role, Setting
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.logs import TRAINING_EPISODE, Log, Row, jsonl_rows
from worldlemma.runs.replay import Arrays, Columns, Segment, first_arrays
from worldlemma.runs.sampling import SegmentReplay
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import Saved, Trainer, files, from_newest
from worldlemma.runs.trainers.official.chunks import chain_chunks, seconds
from worldlemma.runs.trainers.official.settings import described
from worldlemma.runs.trainers.official.spaces import Spaces

_LAYOUTS = {"agent.dyn": "dreamerv3", "dyn.rssm": "dreamerv3-2024", "rssm": "dreamerv3-2023"}
"""A setting that only each layout has, and the layout's name."""
_RETURN = "episode/score"
_EVALUATED = "evaluation/score"
# The losses on positive or negative examples alone are NaN whenever a batch has none.
_LOSSES = r"train/(loss/.+|\w*opt[_/](loss|grad_norm)|\w+_loss_mean|\w+(?<!_pos)(?<!_neg)_loss)"
_SECTIONS = (("params",), ("agent", "params"), ("agent",))
_UPDATES = ("opt/step/value", "agent/opt/step/value", "agent/wm/model_opt/step/value")
_BOOKKEEPING = re.compile(
    r"(is_first|is_last|is_terminal|reward|reset|id|stepid|deter|stoch|log[_/].*|dyn/.*)"
)


class Official(Trainer):
    """The JAX trainer. Its configuration is in config.yaml."""

    title = "DreamerV3"
    mark = "config.yaml"
    checkpoints = (
        *("ckpt/*/agent.pkl", "ckpt/agent/*/agent.pkl", "agent.pkl", "*/agent.pkl"),
        *(f"{folder}checkpoint*.{kind}" for folder in ("", "*/") for kind in ("ckpt", "pkl")),
    )
    rolling = r"ckpt/(agent/)?\d{8}T\w+/agent\.pkl|agent\.pkl|checkpoint\.(ckpt|pkl)"
    assumable = ("image_size", "vector_keys")

    @classmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        if not (folder / cls.mark).is_file():
            return None
        config = Settings.read(folder / cls.mark)
        return cls(folder, config, assume) if any(name in config for name in _LAYOUTS) else None

    def __init__(self, folder: Path, config: Settings, assume: Mapping[str, Any]) -> None:
        super().__init__(folder, assume)
        self.config = config
        self.name = next(name for setting, name in _LAYOUTS.items() if setting in config)
        self.task = config.get("task", str, "") or None
        self._env = config.under(f"env.{(self.task or '').partition('_')[0]}")
        self.log_scale = max(self._env.count("repeat", 1, most=10**6), 1)
        self._script = config.get("script", str, config.get("run.script", str, "train"))

    def _step(self, path: Path) -> tuple[int, bool]:
        if path.name == "agent.pkl" and path.parent != self.folder:
            if not path.with_name("done").exists():
                raise InputError(
                    f"{path.parent} has no file named done, so the trainer had not finished "
                    "saving it. Wait for the save, or remove the folder."
                )
            holder = path.with_name("step.pkl")
            if path.parent.parent.name == "agent":
                holder = self._logger_save(path.parent)
            file = CheckpointFile(holder)
            step = file.count(file.contents)
        else:
            file = CheckpointFile(path)
            logger = self.folder / f"logger{path.suffix}"
            if file.section("step") is None and path.parent == self.folder and logger.is_file():
                file = CheckpointFile(logger)
            step = file.count(file.section("step"))
        if step is None:
            raise InputError(f"{file.path} holds no step. Restore it from a copy.")
        if file.path.parent != path.parent or file.path.stem == "logger":
            self.notes.append(
                "The parallel script saves its step apart from its weights, so each "
                "checkpoint has the step that the logger saved nearest in time."
            )
        return step, False

    def _logger_save(self, save: Path) -> Path:
        """The step.pkl that the parallel script's logger wrote nearest in time to `save`."""
        steps = files(self.folder, "ckpt/logger/*/step.pkl")
        agents = [path.parent for path in files(self.folder, "ckpt/agent/*/agent.pkl")]
        with suppress(ValueError):
            nearest = min(steps, key=lambda path: _seconds_between(path.parent, save))
            if min(agents, key=lambda agent: _seconds_between(agent, nearest.parent)) == save:
                return nearest
        raise InputError(
            f"No step was saved with {save}: ckpt/logger has no save from that time. "
            "Use `worldlemma watch` to keep checkpoints with their steps."
        )

    def log(self, reached: int) -> Log:
        return self._read_log("metrics.jsonl", reached)

    def _read_log(self, name: str, reached: int) -> Log:
        rows = jsonl_rows(self.folder / name, self.notes)
        return Log(
            name,
            map(_apart_from_evaluation, rows) if self._evaluates_in_turn else rows,
            self.notes,
            returns=(_RETURN, _EVALUATED),
            losses=_LOSSES,
            scale=self.log_scale,
            reached=reached,
        )

    @property
    def _evaluates_in_turn(self) -> bool:
        return self._script == "train_eval" and self.name != "dreamerv3-2023"

    def returns(self, log: Log) -> Returns | None:
        if self.log_scale > 1:
            self.notes.append(
                f"Steps count the agent's actions, as the checkpoints do. The trainer's logs "
                f"count frames, {self.log_scale} to an action."
            )
        evaluation, either = "one evaluation episode", "one training or evaluation episode"
        if self._evaluates_in_turn and (
            found := log.returns(_RETURN)
            or log.returns(_EVALUATED, entry=evaluation, as_logged=_RETURN)
        ):
            return found
        entry = evaluation if self._script == "eval_only" else TRAINING_EPISODE
        side_by_side = self._script == "parallel" and self.config.get("run.eval_envs", int, 0) > 0
        if side_by_side or self._evaluates_in_turn or self._script == "parallel_with_eval":
            entry = either
            self.notes.append(
                f"The {self._script} script logs evaluation episodes among the training episodes, "
                "so the returns are of both."
            )
        scores = self._read_log("scores.jsonl", log.reached)
        return scores.returns(_RETURN, entry=entry) or log.returns(_RETURN, entry=entry)

    def settings(self, checkpoints: Sequence[Saved]) -> dict[Role, Setting]:
        images = True
        with suppress(InputError):
            images = _sees_images(from_newest(checkpoints, _parameters))
        return described(self.name, self.config, images=images)

    def updates(self, checkpoint: Saved) -> int | None:
        file = CheckpointFile(checkpoint.path)
        counts = [file.section(*keys, "counters", "updates") for keys in ((), ("agent",))]
        counts += [file.section(*keys, name) for keys in _SECTIONS for name in _UPDATES]
        return next((count for count in map(file.count, counts) if count is not None), None)

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        def load(path: Path) -> Encoder:
            from worldlemma.runs.trainers.official import weights_2023, weights_blocks

            stored = _parameters(CheckpointFile(path))
            columns = self._columns(stored, self._example).sized(self._example)
            shapes = {key: array.shape[1:] for key, array in self._example.items()}
            pattern = self.config.get(
                "decoder.cnn_keys", str, self.config.get("dec.spaces", str, ".*")
            )
            images = (k for k in shapes if len(shapes[k]) == 3 and not _BOOKKEEPING.fullmatch(k))
            spaces = Spaces(columns, shapes, tuple(k for k in images if _matches(pattern, k)))
            if self.name == "dreamerv3-2023":
                agent = weights_2023.translate(path, stored, self.config, spaces)
            else:
                sizes, older = self._image_sizes(), self.name == "dreamerv3-2024"
                agent = weights_blocks.translate(path, stored, self.config, spaces, sizes, older)
            clipped = "The trainer gave the model only the sign of each reward (clip_reward)."
            agent.interface = replace(
                agent.interface,
                action_repeat=self.log_scale,
                time_limit=self.config.count("wrapper.length", 0, most=2**62) or None,
                notes=(clipped,) * self._env.get("clip_reward", bool, False),
            )
            return agent

        return load

    def _image_sizes(self) -> list[Any]:
        """The heights and widths that the frames may have, the most trusted first."""
        shown = [array.shape[1:3] for array in self._example.values() if len(array.shape) == 4]
        supplied = re.findall(r"[0-9]+", str(self.assumed.get("image_size", object, "")))
        configured = self._env.get("size", object, [])
        sizes = [[int(side) for side in supplied], *shown, configured]
        return [size for size in sizes if isinstance(size, list | tuple)]

    def replay(self, checkpoints: Sequence[Saved]) -> Replay | None:
        if not self._chains:
            return None
        stored = cache(lambda: from_newest(checkpoints, _parameters))
        replay = SegmentReplay(self._chains, lambda arrays: self._columns(stored(), arrays))
        self.notes += replay.leave_out_torn()
        return replay

    @cached_property
    def _chains(self) -> list[list[Segment]]:
        return chain_chunks(files(self.folder, "replay/*.npz", "replay/*/*.npz"))

    @cached_property
    def _example(self) -> Arrays:
        return first_arrays(self._chains)

    def _columns(self, stored: Arrays, arrays: Arrays) -> Columns:
        """The columns that the model reads, in the order in which the trainer joins them."""
        actions = _widths(stored, r"(?:pol/head|actor)/(\w+)/(?:logits|mean|out)/bias")
        if not actions:
            layer = stored.get("dyn/dynin2/kernel")
            actions = {"action": layer.shape[0] if layer and layer.shape else 0}
        decoded = _widths(stored, r"dec/vec/(.+)/(?:pred|logits)/bias")
        images, vectors = self._observed(arrays, exclude=actions)
        if self.name == "dreamerv3":
            images, vectors = sorted(images), sorted(decoded) or sorted(vectors)
        if not _sees_images(stored):
            images = []
        elif not images:
            images = ["image"]  # for the error that names what is missing
        vectors = list(self.assumed.names("vector_keys")) or vectors
        has_mlp = any(name.startswith("enc/mlp") for name in stored)
        if not has_mlp or (arrays and images and not arrays.keys() >= set(vectors)):
            vectors = []
        if self.name == "dreamerv3-2024":
            decoded |= _one_hot_widths(stored, {k: arrays[k] for k in vectors if k in arrays})
        return Columns(
            tuple(images), tuple(vectors), tuple(sorted(actions)), widths=actions | decoded
        )

    def _observed(self, arrays: Arrays, exclude: Iterable[str]) -> tuple[list[str], list[str]]:
        """The keys of the images and of the vectors that the configuration lets the encoder see."""
        spaces = self.config.get("enc.spaces", str, ".*")
        image_keys = self.config.get("encoder.cnn_keys", str, spaces)
        vector_keys = self.config.get("encoder.mlp_keys", str, spaces)
        vector_ranks = (2, 3) if self.name == "dreamerv3-2023" else (1, 2, 3)
        ranks = {
            key: len(array.shape)
            for key, array in arrays.items()
            if key not in exclude and not _BOOKKEEPING.fullmatch(key)
        }
        return (
            [key for key, rank in ranks.items() if rank == 4 and _matches(image_keys, key)],
            [
                key
                for key, rank in ranks.items()
                if rank in vector_ranks and _matches(vector_keys, key)
            ],
        )


def _parameters(file: CheckpointFile) -> dict[str, StoredArray]:
    """The weights, named alike in every layout: without the leading agent/ or agent/wm/."""
    sections = (file.section(*keys) for keys in _SECTIONS)
    section = next((section for section in sections if isinstance(section, dict)), None)
    if section is None:
        raise InputError(f"{file.path} holds no DreamerV3 weights. Restore it from a copy.")
    arrays = file.arrays(section)
    return {re.sub(r"^agent/(wm/)?", "", name): array for name, array in arrays.items()}


def _sees_images(stored: Arrays) -> bool:
    return any(re.match(r"enc/(cnn|conv)", name) for name in stored)


def _one_hot_widths(stored: Arrays, vectors: Arrays) -> dict[str, int]:
    """The width that mid-2024's encoder gives each vector of integers, other than of bytes.

    The decoder shows the classes, but pads an odd number by one, which no gradient reaches. The
    encoder shows the width of all the vectors together.
    """
    options: dict[str, list[int]] = {}
    left = math.prod(layer.shape[:1]) if (layer := stored.get("enc/mlp0/kernel")) else 0
    for key, array in vectors.items():
        size = math.prod(array.shape[1:])
        head = stored.get(f"dec/out_{key.replace('/', '_')}/out/bias")
        if array.dtype.kind == "f" or array.dtype == "uint8":
            left -= size
        elif array.dtype.kind == "b":
            options[key] = [2 * size]
        elif head is None:
            options[key] = list(range(size, min(left, 256 * size) + 1, size))
        else:
            bias = head.read().reshape(size, -1)
            options[key] = [bias.size, bias.size - size][:: 1 if bias[:, -1].any() else -1]
    fitting = (w for w in islice(product(*options.values()), 2**16) if sum(w) == left)
    return dict(zip(options, next(fitting, ()), strict=False))


def _apart_from_evaluation(row: Row) -> Row:
    """`train_eval` logs an evaluation's statistics at once, and the training's with its speed."""
    evaluated = any(key.startswith(("epstats/", "eval/", "report/")) for key in row)
    if evaluated and "fps/policy" not in row:
        return {_EVALUATED if key == _RETURN else key: value for key, value in row.items()}
    return row


def _widths(stored: Arrays, pattern: str) -> dict[str, int]:
    """The outputs of each layer whose bias matches, by the pattern's group."""
    matches = ((re.fullmatch(pattern, name), array) for name, array in stored.items())
    return {match[1]: array.shape[0] for match, array in matches if match and array.shape}


def _matches(pattern: str, key: str) -> bool:
    """`re.match`, for patterns too plain to take long: few repeats, and none of a group."""
    repeats = len(re.findall(r"[*+?{]", pattern.replace("(?", "(")))
    with suppress(re.error):
        if repeats <= 4 and pattern.count("(") <= 8 and not re.search(r"\)[*+{]", pattern):
            return re.match(pattern, key[:64]) is not None
    raise InputError(
        f"config.yaml selects observations by {pattern[:80]!r}, which is not a plain pattern. "
        "List the keys there instead, joined by |."
    )


def _seconds_between(one: Path, other: Path) -> float:
    """Between two save folders, which are named by their times."""
    first, second = seconds(one.name), seconds(other.name)
    if first is None or second is None:
        raise ValueError("a save is not named by its time")
    return abs(first - second)
