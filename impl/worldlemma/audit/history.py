"""Keeping every checkpoint that was ever measured, though trainers delete theirs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from worldlemma._core.errors import InputError
from worldlemma._core.wording import steps_text
from worldlemma.audit.results import Measured

_TELLING = ("spread", "one_step_mse", "reconstruction_mse")


@dataclass(frozen=True)
class History:
    """What is known of one run's checkpoints.

    Attributes:
        checkpoints: Those of the training that the folder holds now, sorted by step.
        superseded: Those of a training that was started again, or taken back to an earlier step.
        origin: The training's `Run.origin`.
        interim: What audits that were interrupted have measured since, each with its origin.
    """

    checkpoints: Sequence[Measured] = ()
    superseded: Sequence[Measured] = ()
    origin: str | None = None
    interim: Sequence[tuple[Measured, str | None]] = ()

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

        Training only moves on. So new weights, past those that are still there, supersede what was
        known from their step on, and a new `origin` supersedes everything.
        """
        known, present = ({_identity(m): m for m in some} for some in (self.checkpoints, found))
        files = Counter(measured.source.sha256 for measured in found)
        # A step that was estimated from a log may be corrected. It is still the same checkpoint.
        renumbered = {sha for _, sha in present.keys() - known if files[sha] == 1}
        lasting = present.keys() & known
        # The same files give other values, so what the others gave is out of date too.
        outdated = any(_differ(known[identity], present[identity]) for identity in lasting)

        def absent(earlier: Iterable[Measured]) -> list[Measured]:
            return [
                _as_gone(m, outdated or m.source.loader not in (None, found[-1].source.loader))
                for m in earlier
                if _identity(m) not in present and m.source.sha256 not in renumbered
            ]

        def is_other(training: str | None) -> bool:
            return None not in (origin, training) and origin != training

        interim = absent(
            m
            for m, training in self.interim
            if not is_other(training) and _identity(m) not in known
        )
        newest = {m.step: m for m in (*interim, *found)}
        shared = max((step for step, _ in lasting), default=-1)
        new = [m.step for m in newest.values() if _identity(m) not in known and m.step > shared]
        cut = -1 if is_other(self.origin) else min(new, default=math.inf)
        gone = absent(self.checkpoints)
        kept = {m.step: m for m in gone if m.step < cut} | newest
        others = absent(m for m, training in self.interim if is_other(training))
        left = [
            m
            for m in (*absent(self.superseded), *gone, *interim, *others)
            if kept.get(m.step) is not m
        ]
        return History([kept[step] for step in sorted(kept)], left, origin or self.origin)

    def notes(self, frames: str) -> Iterator[str]:
        """On the checkpoints whose files are gone, given the digest of the present frames."""
        gone = [measured for measured in self.checkpoints if measured.source.gone]
        if same := [measured.step for measured in gone if measured.source.basis == frames]:
            yield f"The files of {steps_text(same)} are gone. An earlier audit measured them."
        if other := [measured.step for measured in gone if measured.source.basis != frames]:
            yield (
                f"The files of {steps_text(other)} are gone, and an earlier audit measured them on "
                "other frames or with other settings. They are shown, but not calibrated or "
                "compared with later ones."
            )
        if self.superseded:
            steps = steps_text(sorted({measured.step for measured in self.superseded}))
            yield (
                f"Training was started again or taken back. What had been measured at {steps} is "
                "under `superseded` in audit.json."
            )


def _as_gone(measured: Measured, outdated: bool) -> Measured:
    source = replace(measured.source, gone=True, outdated=measured.source.outdated or outdated)
    return replace(measured, source=source)


def _differ(before: Measured, now: Measured) -> bool:
    """Whether one file on the same frames has given clearly different values."""
    pairs = ((before.readings.value(name), now.readings.value(name)) for name in _TELLING)
    same_frames = before.source.frames == now.source.frames
    return same_frames and any(a and b and not math.isclose(a, b, rel_tol=0.01) for a, b in pairs)


def _identity(measured: Measured) -> tuple[int, str]:
    return measured.step, measured.source.sha256
