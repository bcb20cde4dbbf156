"""A clause that a function did not meet, in words that say what to change."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from worldlemma_spec.contract import Mistake
from worldlemma_spec.outcome import Outcome
from worldlemma_spec.subject import Call

__all__ = ["Failure", "reason_for"]

_MARGIN = 11


@dataclass(frozen=True)
class Failure:
    """One clause that the function did not meet."""

    clause: str
    reason: str
    inputs: Mapping[str, Any]
    """The smallest failing case found."""
    outcome: Outcome | None = None
    """The violated relation, with both sides. None if the function gave no usable answer."""
    error: BaseException | None = None
    """What the function raised, with its traceback."""
    mistakes: tuple[Mistake, ...] = ()
    """The known mistakes that give the same answers as the function."""
    requirement: str = ""
    """What the clause asks."""
    calls: Sequence[Call] = field(default=(), repr=False)
    """How the function was called on the failing case."""

    def __str__(self) -> str:
        lines = [f"{self.clause}: {self.requirement}".rstrip(), f"  {self.reason}"]
        for label, text in self._rows():
            margin = f"  {label + ':' if label else '':<{_MARGIN}}"
            lines.append(margin + text.replace("\n", "\n" + " " * len(margin)))
        return "\n".join(lines)

    def _rows(self) -> Iterator[tuple[str, str]]:
        if self.outcome is not None:
            yield from _sides(self.outcome)
            yield "tolerance", f"{self.outcome.tolerance():.2g}"
        for count, mistake in enumerate(self.mistakes):
            text = f"It {mistake.name}. {mistake.remedy}"
            yield "or" if count else "mistake", textwrap.fill(text, 84, break_on_hyphens=False)
        with np.printoptions(threshold=200, linewidth=84):
            for count, (name, value) in enumerate(self.inputs.items()):
                # A named tuple of arguments is shown as its fields.
                named = value._asdict() if hasattr(value, "_asdict") else {name: value}
                shown = "\n".join(f"{key} = {item!r}" for key, item in named.items())
                yield "" if count else "input", shown
        if self.outcome is not None and self.outcome.claim:
            yield "see", f"worldlemma claims {self.outcome.claim}"


def reason_for(violation: Outcome) -> str:
    """Which entry of which quantity is wrong, and in which direction."""
    if not violation.quantity:
        return str(violation)
    lhs, rhs = violation.worst()
    too_large = (lhs > rhs) == (violation.yours == "lhs")
    index = violation.worst_index()
    entry = f" at [{', '.join(map(str, index))}]" if index else ""
    note = f" ({violation.note})" if violation.note else ""
    return f"Too {'large' if too_large else 'small'}: {violation.quantity}{entry}{note}."


def _sides(outcome: Outcome) -> list[tuple[str, str]]:
    lhs, rhs = (f"{side:.10g}" for side in outcome.worst())
    if not outcome.quantity:  # the clause has not said which side is the function's
        return [("lhs", lhs), ("rhs", rhs)]
    yours, due = (lhs, rhs) if outcome.yours == "lhs" else (rhs, lhs)
    if outcome.relation == "<=":
        due = f"at {'most' if outcome.yours == 'lhs' else 'least'} {due}"
    return [("yours", yours), ("expected", due)]
