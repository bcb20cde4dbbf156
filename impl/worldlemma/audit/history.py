"""Keeping every checkpoint that was ever measured, though trainers delete theirs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.wording import steps_text
from worldlemma.audit.results import Measured


@dataclass(frozen=True)
class History:
    """What is known of one run's checkpoints.

    Attributes:
        checkpoints: Those of the training that the folder holds now, sorted by step.
        superseded: Those of a training that was started again, or taken back to an earlier step.
        origin: The training's `Run.origin`.
    """

    checkpoints: Sequence[Measured] = ()
    superseded: Sequence[Measured] = ()
    origin: str | None = None

    @classmethod
    def of_document(cls, document: Mapping[str, Any]) -> History:
        """From an earlier audit.json of any format."""
        try:
            frames, origin = (
                document["provenance"]["frames"]["sha256"],
                document["provenance"].get("origin"),
            )
            rows = document["checkpoints"], document.get("superseded", ())
            kept, superseded = ([Measured.from_json(row, frames) for row in some] for some in rows)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"The earlier audit.json is damaged ({type(error).__name__}: {error}), and may be "
                "the only record of some checkpoints. Restore it, or pass --overwrite."
            ) from error
        return cls(kept, superseded, origin)

    def with_newer(self, found: Sequence[Measured], origin: str | None) -> History:
        """Add the checkpoints that are there now. Earlier ones that are not among them are gone.

        Training only moves on. So new weights at some step supersede what was known from that
        step on, and a new `origin` supersedes everything.
        """
        known = {_identity(measured) for measured in self.checkpoints}
        present = {_identity(measured) for measured in found}
        files = Counter(measured.source.sha256 for measured in found)
        # A step that was estimated from a log may be corrected. It is still the same checkpoint.
        renumbered = {m.source.sha256 for m in found if _identity(m) not in known} & {
            sha256 for sha256, count in files.items() if count == 1
        }
        absent = [
            replace(measured, source=replace(measured.source, gone=True))
            for measured in self.checkpoints
            if _identity(measured) not in present and measured.source.sha256 not in renumbered
        ]
        restarted = None not in (origin, self.origin) and origin != self.origin
        new = [measured.step for measured in found if _identity(measured) not in known]
        cut = -1 if restarted else min(new, default=float("inf"))
        kept = sorted([*found, *(m for m in absent if m.step < cut)], key=lambda m: m.step)
        earlier = [m for m in self.superseded if _identity(m) not in present]
        return History(
            kept, [*earlier, *(m for m in absent if m.step >= cut)], origin or self.origin
        )

    def notes(self, frames: str) -> Iterator[str]:
        """On the checkpoints whose files are gone, given the digest of the present frames."""
        gone = [measured for measured in self.checkpoints if measured.source.gone]
        if same := [measured.step for measured in gone if measured.source.frames == frames]:
            yield f"The files of {steps_text(same)} are gone. An earlier audit measured them."
        if other := [measured.step for measured in gone if measured.source.frames != frames]:
            yield (
                f"The files of {steps_text(other)} are gone, and an earlier audit measured them on "
                "other frames. They are shown, but not calibrated or compared with later ones."
            )
        if self.superseded:
            steps = steps_text(sorted({measured.step for measured in self.superseded}))
            yield (
                f"Training was started again or taken back. What had been measured at {steps} is "
                "under `superseded` in audit.json."
            )


def _identity(measured: Measured) -> tuple[int, str]:
    return measured.step, measured.source.sha256
