"""Run folders of worldlemma's own trainers. Their code needs torch, so it is imported on use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from worldlemma._core.errors import InputError
from worldlemma.protocols import Encoder, Replay, Returns
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.limits import require_within
from worldlemma.runs.logs import ACTIONS, read_jsonl_returns
from worldlemma.runs.replay import Arrays, Columns, SegmentReplay, chunk, note_torn
from worldlemma.runs.trainer import Saved, Trainer, files, stamp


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
        chunks = files(self.folder, "replay/chunk_*.npz")
        self.notes += note_torn(chunks)
        # Neighbouring chunks may come from different environments, so no clip spans two.
        return SegmentReplay([[chunk(path)] for path in chunks], _columns) if chunks else None

    def returns(self) -> Returns | None:
        from worldlemma._core.run_folder import METRICS, RETURN_KEY

        unit = "frames collected, without action repeat" if self._kind == "dreamer" else ACTIONS
        return read_jsonl_returns(self.folder / METRICS, RETURN_KEY, unit=unit, notes=self.notes)


def _columns(arrays: Arrays) -> Columns:
    if "observation" in arrays and len(arrays["observation"].shape) <= 2:
        return Columns(vectors=("observation",), action_follows=False)
    return Columns(images=("observation",), action_follows=False)
