"""Each checkpoint's figures: from an earlier audit where they still hold, or else measured."""

from __future__ import annotations

import dataclasses
import os
from contextlib import suppress
from typing import Any

from worldlemma import __version__
from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress
from worldlemma.audit.checkpoint import Bench
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.store import MeasurementStore, code_digest, digest, file_digest
from worldlemma.protocols import Checkpoint, Described, Run, Traits


class UnmeasurableError(Exception):
    """One checkpoint cannot be measured. The others still are."""


class Meter:
    """Gives the rows of one run's checkpoints, and keeps them in a store."""

    def __init__(self, run: Run, bench: Bench, store: MeasurementStore) -> None:
        self._run, self._bench, self._store = run, bench, store
        self._conditions = _conditions(run, bench) if store.keeps else ""

    def row(self, checkpoint: Checkpoint, progress: Progress) -> dict[str, Any]:
        """One checkpoint's figures. Its model is loaded only if they are not in the store."""
        try:
            sha256 = file_digest(checkpoint.path)
            key = digest(sha256, checkpoint.step, self._conditions)
            row = stored = self._store.get(key)
            if row is None:
                model = checkpoint.load()
                traits = model.traits if isinstance(model, Described) else Traits()
                row = self._bench.measure(model, progress)
                row["stored_dtype"] = traits.stored_dtype
        except InputError as error:
            raise UnmeasurableError(error) from error
        if stored is None:  # a failure to write is no fault of the checkpoint
            self._store.put(key, checkpoint.step, row)
        source = {
            "path": os.path.relpath(checkpoint.path, self._run.path),
            "sha256": sha256,
            "stored_dtype": row.pop("stored_dtype"),
        }
        leading = {"step": checkpoint.step, "return": None, "episodes": 0} | dict.fromkeys(METRICS)
        return leading | row | {"source": source}


def _conditions(run: Run, bench: Bench) -> str:
    """A digest of all that a checkpoint's figures depend on, besides its file and step."""
    models = run.trainer, _architecture(run) if run.fingerprint is None else run.fingerprint
    method = dataclasses.astuple(bench.method), bench.device.type, code_digest(), __version__
    return digest(models, method, bench.frames.sha256)


def _architecture(run: Run) -> str:
    """That of the newest model that loads, which shows any change of the run's settings.

    The run's notes are all that describes a model without one.
    """
    for checkpoint in reversed(run.checkpoints):
        with suppress(InputError):
            architecture = getattr(checkpoint.load(), "architecture", None)
            return repr(run.notes if architecture is None else architecture)
    return ""
