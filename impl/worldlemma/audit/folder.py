"""An audit's output folder: one audit at a time, and nothing in it is lost or mixed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from worldlemma._core.storage import holding
from worldlemma.audit.cache import CACHE_FOLDER, MeasurementCache
from worldlemma.audit.experience import frame_files, publish_frames
from worldlemma.audit.history import History
from worldlemma.audit.options import Options
from worldlemma.audit.recognition import RunKey, recognise
from worldlemma.audit.report.outputs import guard_results, read_documents, write_outputs
from worldlemma.audit.sharing import SHARED_FILES
from worldlemma.protocols import Run


@dataclass(frozen=True)
class RunSlot:
    """What an output folder holds for one run."""

    key: RunKey
    frames_file: Path | None
    cache: MeasurementCache
    history: History


@dataclass(frozen=True)
class OutputFolder:
    """Without a path, it keeps and writes nothing."""

    path: Path | None
    slots: Sequence[RunSlot]

    @classmethod
    @contextmanager
    def claimed(
        cls, path: Path | None, runs: Sequence[Run], options: Options
    ) -> Iterator[OutputFolder]:
        """Hold the folder for these runs.

        Raises:
            InputError: If it holds the result of other inputs, or another audit is using it.
        """
        if path is None:
            keys = recognise(runs, options, None)
            yield cls(None, [RunSlot(key, None, MeasurementCache(None), History()) for key in keys])
            return
        _guarded_keys(path, runs, options)  # before the lock, to leave nothing in a wrong folder
        with holding(path / ".lock", f"Another audit is writing to {path}."):
            keys, cache = _guarded_keys(path, runs, options), MeasurementCache(path / CACHE_FOLDER)
            files = frame_files(path, keys, overwrite=options.overwrite)
            earlier = {} if options.overwrite else read_documents(path)
            histories = [
                History() if options.overwrite else _history(key, earlier, cache) for key in keys
            ]
            yield cls(
                path,
                [RunSlot(k, f, cache, h) for k, f, h in zip(keys, files, histories, strict=True)],
            )

    def publish(self, documents: Sequence[Mapping[str, Any]], options: Options) -> None:
        """Write the report, and put the frames that it was measured on beside it."""
        if self.path is None:
            return
        write_outputs(documents, self.path, options.at)
        for slot in self.slots:
            assert slot.frames_file is not None
            publish_frames(slot.frames_file, slot.key)
            slot.cache.forget(slot.key.inputs)
        used = {document["provenance"]["frames"]["file"] for document in documents}
        for file in self.path.glob(SHARED_FILES) if options.frames is None else ():
            if file.name not in used:
                file.unlink()


def _guarded_keys(path: Path, runs: Sequence[Run], options: Options) -> list[RunKey]:
    keys = recognise(runs, options, path)
    guard_results(path, [name for key in keys for name in key.names], overwrite=options.overwrite)
    return keys


def _history(
    key: RunKey, earlier: Mapping[str, Mapping[str, Any]], cache: MeasurementCache
) -> History:
    """The last report's checkpoints, and any that an interrupted audit has measured since."""
    document = next((earlier[name] for name in key.names if name in earlier), None)
    history = History() if document is None else History.of_document(document)
    return replace(history, interim=list(cache.recorded(key.inputs)))
