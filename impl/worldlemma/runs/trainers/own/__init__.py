"""Run folders of worldlemma's own trainers. Their code needs torch, so it is imported on use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Replay, Returns, Role, Setting
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import require_within
from worldlemma.runs.logs import ACTIONS, Log, jsonl_rows
from worldlemma.runs.replay import Arrays, Columns, Segment, chunk
from worldlemma.runs.sampling import SegmentReplay
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainer import Saved, Trainer, stamp

if TYPE_CHECKING:
    from worldlemma.runs.trainers.own.settings import Recipe

_LOSSES = r"train/(?!cpu_seconds|entropy)\w+|\w+/\w*loss"


class OwnTrainer(Trainer):
    """Dreamer and SAC share one layout, and its run.json says which of them wrote it."""

    title = "worldlemma"
    mark = "run.json"
    checkpoints = ("checkpoints/step_*.safetensors",)
    keeps_all = True

    @classmethod
    def recognise(cls, folder: Path, assume: Mapping[str, Any]) -> Self | None:
        return cls(folder, assume) if (folder / cls.mark).is_file() else None

    def __init__(self, folder: Path, assume: Mapping[str, Any]) -> None:
        from worldlemma._core.run_folder import read_description

        super().__init__(folder, assume)
        self._source = source = folder / self.mark
        require_within(source, "bytes of settings", stamp(source)[1], limits.CONFIG_BYTES)
        self._description = read_description(folder)
        self._kind, self.task = self._description["trainer"], self._description["task"]
        if self._kind not in ("dreamer", "sac"):
            raise InputError(
                f"{source} names the unknown trainer {self._kind!r}. Upgrade worldlemma."
            )
        self.name = f"worldlemma-{self._kind}"
        self.config = Settings(self._description, str(source), "config.")

    def _step(self, path: Path) -> tuple[int, bool]:
        if not (digits := path.stem.removeprefix("step_")).isdecimal():
            raise InputError(f"{path} shows no step. Name it step_N.safetensors.")
        return int(digits), False

    def loader(self, checkpoints: Sequence[Saved]) -> Callable[[Path], Encoder]:
        if self._kind == "sac":
            from worldlemma.agents.checkpoints import load_encoder

            return partial(load_encoder, self._description)
        from worldlemma.runs.trainers.own.weights import dreamer_loader

        return dreamer_loader(self._description, self._source)

    def replay(self, checkpoints: Sequence[Saved]) -> Replay | None:
        from worldlemma._core.run_folder import list_chunks

        # The environments write their chunks in turn, so each continues the one `envs` before.
        envs = self._recipe.envs if self._recipe else None
        chains: list[list[Segment]] = []
        chain_of: dict[int, list[Segment]] = {}
        for number, path in list_chunks(self.folder).items():
            if not envs or number - envs not in chain_of:
                chains.append([])
            chain_of[number] = chain_of.get(number - envs, chains[-1]) if envs else chains[-1]
            chain_of[number].append(chunk(path, clock=(number // (envs or 1), 1 / limits.ROWS)))
        if not chains:
            return None
        replay = SegmentReplay(chains, _columns)
        self.notes += replay.leave_out_torn()
        return replay

    def log(self, reached: int) -> Log:
        from worldlemma._core.run_folder import METRICS, RETURN_KEY

        rows = jsonl_rows(self.folder / METRICS, self.notes)
        # SAC's first row comes before its first update, so its own settings do not show there.
        telling = "sac/critic_loss" if self._kind == "sac" else None
        return Log(
            METRICS, rows, self.notes, returns=(RETURN_KEY,), losses=_LOSSES, telling=telling
        )

    def returns(self, log: Log) -> Returns | None:
        from worldlemma._core.run_folder import RETURN_KEY

        unit = "frames collected, without action repeat" if self._kind == "dreamer" else ACTIONS
        return log.returns(RETURN_KEY, unit=unit)

    def settings(self, checkpoints: Sequence[Saved]) -> dict[Role, Setting]:
        return self._recipe.settings if self._recipe else {}

    def updates(self, checkpoint: Saved) -> int | None:
        return self._recipe.updates(checkpoint.step) if self._recipe else None

    @cached_property
    def _recipe(self) -> Recipe | None:
        from worldlemma.runs.trainers.own.settings import RECIPES

        try:
            return RECIPES[self._kind](self._description["config"])
        except InputError as error:
            self.notes.append(f"The settings in {self.mark} are not used. {error}")
            return None


def _columns(arrays: Arrays) -> Columns:
    if "observation" in arrays and len(arrays["observation"].shape) <= 2:
        return Columns(vectors=("observation",), action_follows=False)
    return Columns(images=("observation",), action_follows=False)
