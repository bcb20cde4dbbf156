"""Run folders of the official DreamerV3 (danijar/dreamerv3), in its three layouts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from worldlemma._core.errors import InputError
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
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import Saved, Trainer, files, from_newest

_LAYOUTS = {"agent.dyn": "dreamerv3", "dyn.rssm": "dreamerv3-2024", "rssm": "dreamerv3-2023"}
"""A setting that only each layout has, and the layout's name."""
CHUNK_NAME = re.compile(r"\d{8}T\w+-(?P<id>\w+)-(?P<next>\w+)-(?P<length>\d+)\.npz")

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

    def returns(self) -> Returns | None:
        repeat = max(self._env.count("repeat", 1, most=10**6), 1)
        if repeat > 1:
            self.notes.append(
                f"Steps count the agent's actions, as the checkpoints do. The trainer's logs "
                f"count frames, {repeat} to an action."
            )
        for name in ("scores.jsonl", "metrics.jsonl"):
            log = self.folder / name
            if found := read_jsonl_returns(log, "episode/score", repeat=repeat, notes=self.notes):
                return found
        return None

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        def load(path: Path) -> Encoder:
            from worldlemma.runs.trainers.official import weights_2023, weights_blocks

            stored = _parameters(CheckpointFile(path))
            columns = self._columns(stored, self._example).sized(self._example)
            if self.name == "dreamerv3-2023":
                return weights_2023.translate(path, stored, self.config, columns)
            sizes, older = self._image_sizes(), self.name == "dreamerv3-2024"
            return weights_blocks.translate(path, stored, self.config, columns, sizes, older)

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
        self.notes += note_torn(segment.path for chain in self._chains for segment in chain)
        stored = cache(lambda: from_newest(checkpoints, _parameters))
        return SegmentReplay(self._chains, lambda arrays: self._columns(stored(), arrays))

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
        if not any(re.match(r"enc/(cnn|conv)", name) for name in stored):
            images = []
        elif not images:
            images = ["image"]  # for the error that names what is missing
        vectors = list(self.assumed.names("vector_keys")) or vectors
        has_mlp = any(name.startswith("enc/mlp") for name in stored)
        if not has_mlp or (arrays and images and not arrays.keys() >= set(vectors)):
            vectors = []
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


def chain_chunks(paths: Sequence[Path]) -> list[list[Segment]]:
    """Replay files, sorted by time, as one chain for each environment.

    A name gives the chunk's id, its successor's and its length, past which rows are junk.
    One id may have been saved several times as it grew.
    """
    longest: dict[str, tuple[int, str, Path]] = {}
    chains = []
    for path in paths:
        if match := CHUNK_NAME.fullmatch(path.name):
            version = (int(match["length"]), match["next"], path)
            longest[match["id"]] = max(longest.get(match["id"], version), version)
        else:
            chains.append([chunk(path)])
    successors = {successor for _, successor, _ in longest.values()}
    for current in sorted(longest, key=lambda name: name in successors):
        chain = []
        while current in longest:
            length, current, path = longest.pop(current)
            chain.append(chunk(path, length))
        chains += [chain] if chain else []
    return chains


def _parameters(file: CheckpointFile) -> dict[str, StoredArray]:
    """The weights, named alike in every layout: without the leading agent/ or agent/wm/."""
    sections = (file.section("params"), file.section("agent", "params"), file.section("agent"))
    section = next((section for section in sections if isinstance(section, dict)), None)
    if section is None:
        raise InputError(f"{file.path} holds no DreamerV3 weights. Restore it from a copy.")
    arrays = file.arrays(section)
    return {re.sub(r"^agent/(wm/)?", "", name): array for name, array in arrays.items()}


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
    first, second = (datetime.strptime(save.name[:15], "%Y%m%dT%H%M%S") for save in (one, other))
    return abs((first - second).total_seconds())
