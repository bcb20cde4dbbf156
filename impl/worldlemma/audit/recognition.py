"""Recognising a run that an output folder has seen before, even if the run has moved."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from worldlemma._core.errors import InputError
from worldlemma.audit.cache import digest, file_digest
from worldlemma.audit.options import Options
from worldlemma.audit.playing.environment import Environment
from worldlemma.audit.report.outputs import read_documents
from worldlemma.audit.report.wording import Document
from worldlemma.protocols import Run


@dataclass(frozen=True)
class RunKey:
    """The digests by which an output folder knows the audit of one run."""

    inputs: str
    """Of the run's path and trainer, and of the options that decide the frames and figures."""
    options: str
    """The same without the path."""
    formerly: str | None = None
    """`inputs` as it was before the run moved."""

    @property
    def names(self) -> tuple[str, ...]:
        """Each digest that the folder's files may carry."""
        return (self.inputs,) if self.formerly is None else (self.inputs, self.formerly)


def recognise(runs: Sequence[Run], options: Options, out: Path | None) -> list[RunKey]:
    """Each run's key, with the one that it had in `out` if it has moved since."""
    given = options.frames_file and file_digest(options.frames_file)
    if options.frames_key is not None or options.frames_channels is not None:
        given = digest(given, options.frames_key, options.frames_channels)
    if options.env is not None:
        environment = Environment.of(options.env, options.env_options)
        given = digest(environment.identity, options.episodes, options.action_repeat)
    how = (given, options.frame_count, options.protocol, options.latent, options.seed)
    here = [digest(run.path.resolve(), run.trainer, *how) for run in runs]
    if len(set(here)) < len(runs):
        raise InputError("The same run is named twice. Name each once.")

    earlier = {} if out is None or options.overwrite else read_documents(out)
    unclaimed = {inputs: document for inputs, document in earlier.items() if inputs not in here}
    keys = []
    for run, inputs in zip(runs, here, strict=True):
        matches = (name for name, document in unclaimed.items() if _is_of(document, run, how))
        formerly = None if inputs in earlier else next(matches, None)
        if formerly is not None:
            del unclaimed[formerly]
        keys.append(RunKey(inputs, digest(run.trainer, *how), formerly))
    return keys


def _is_of(document: Document, run: Run, how: tuple[object, ...]) -> bool:
    """Whether the options agree, and the run has all the document's checkpoints, byte for byte.

    Some would not do: runs from one seed share their first, and a fork has its parent's last.
    """
    with suppress(InputError, LookupError, TypeError, ValueError):
        provenance = document["provenance"]
        if "options" in provenance:
            agree = provenance["options"] == digest(run.trainer, *how)
        else:  # the options are then known only together with the path
            former = Path(provenance["run"]).resolve()
            agree = provenance["inputs"] == digest(former, run.trainer, *how)
        files = {checkpoint.step: checkpoint.path for checkpoint in run.checkpoints}
        return bool(agree) and all(
            file_digest(files[row["step"]]) == row["source"]["sha256"]
            for row in document["checkpoints"]
            if not row["source"].get("gone")
        )
    return False
