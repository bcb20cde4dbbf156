"""Keeping the audit of a run current while it trains."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from worldlemma._core.events import EVENTS, append_scalars
from worldlemma._core.storage import explain_write_errors
from worldlemma._core.wording import counted, step_text
from worldlemma.audit.findings.catalogue import KINDS
from worldlemma.audit.news import News, kinds_at, news, scalars
from worldlemma.audit.options import Options
from worldlemma.audit.report.outputs import read_documents
from worldlemma.audit.report.terminal import Line, finding_lines, wrapped
from worldlemma.audit.report.wording import Document
from worldlemma.audit.runs import audit_runs
from worldlemma.protocols import Run

TENSORBOARD = "tensorboard"


class Follower:
    """Audits one run into `out` again and again. What `out` already holds is not news."""

    def __init__(self, out: Path, options: Options) -> None:
        self._out, self._options = out, options
        self._events = out / TENSORBOARD / EVENTS
        self.document: Document | None = None
        if self._events.exists():  # or it is the work of `audit`, and has been told to nobody
            self.document = next(iter(read_documents(out).values()), None)

    def update(self, run: Run) -> Iterator[str]:
        """Measure what is new, renew the report, log the scalars, and yield what to print."""
        (document,) = audit_runs([run], self._out, self._options)
        earlier, self.document = self.document, document
        for item in news(document, earlier):
            with explain_write_errors(self._events):
                self._events.parent.mkdir(exist_ok=True)
                step = item.row["step"] * run.log_scale  # as the trainer's own curves count
                append_scalars(self._events, step, scalars(document, item.row))
            yield wrapped(_lines(document, item))
        told = {entry["reason"] for entry in earlier["unreadable"]} if earlier else set()
        for entry in document["unreadable"]:
            if entry["reason"] not in told:
                yield wrapped([(0, 2, f"Not audited: {entry['reason']}")])

    @property
    def newest(self) -> str | None:
        """The digest of the newest checkpoint that has been audited."""
        return str(self.document["checkpoints"][-1]["source"]["sha256"]) if self.document else None

    @property
    def behind(self) -> bool:
        """Whether a newer one could not be read, as while the trainer is saving it."""
        return bool(self.document and any(x["newest"] for x in self.document["unreadable"]))

    def persisting(self, kinds: set[str], patience: int) -> list[str]:
        """Those of the `kinds` that each of the newest `patience` checkpoints has."""
        rows = self.document["checkpoints"] if self.document else []
        if self.document is None or len(rows) < patience:
            return []
        return sorted(kinds.intersection(*(kinds_at(self.document, r) for r in rows[-patience:])))


def _lines(document: Document, item: News) -> Iterator[Line]:
    count = len(kinds_at(document, item.row))
    text = f"{counted(count, 'finding')}, {len(item.arisen)} new." if count else "No finding."
    if item.row is document["checkpoints"][-1] and not count:
        text = document["verdict"].partition(" Earlier there was")[0]
    yield 0, 2, f"Step {step_text(item.row['step'])}: {text}"
    for finding in item.arisen:
        if cause := finding["consequence_of"]:
            yield 2, 2, f"! {_title(finding['kind'])}, which “{_title(cause)}” explains."
        else:
            yield from finding_lines(_title(finding["kind"]), finding)
    if item.cleared:
        yield 2, 2, f"No longer found: {'; '.join(_title(kind) for kind in item.cleared)}."


def _title(kind: str) -> str:
    return f"{KINDS[kind].part.capitalize()}: {kind.replace('_', ' ')}"
