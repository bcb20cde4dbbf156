"""The summary that the command prints."""

from __future__ import annotations

import math
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from worldlemma._core.storage import strict_json
from worldlemma._core.wording import counted, number, percent
from worldlemma.audit.comparison import Comparison, compare, setting_text
from worldlemma.audit.measures.paper import CORRECTED_CHANNELS, PRINTED_CHANNELS
from worldlemma.audit.report.summary import (
    all_notes,
    bound_sentences,
    faults,
    play_sentence,
    run_sentence,
)
from worldlemma.audit.report.wording import TRACKS, Document, label

_WIDEST_LINE = 100
_PART_COLUMNS = 27
_MARKS = {"sound": "ok", "faulty": "FAULTY", "not judged": "not judged"}

Line = tuple[int, int, str]
"""Its indent, the further indent of its continuation, and its text."""


def terminal_summary(documents: Sequence[Document], at: int | None = None) -> str:
    """Any comparison, and then for each run the verdict, the parts, the evidence and the notes.

    Runs that were audited together get their verdicts and notes alone.
    """
    runs = strict_json(documents)
    brief = len(runs) > 1 and all(run.get("verdict") for run in runs)
    blocks = [list(_comparison_lines(each)) for each in (compare(runs, at) if brief else ())]
    describe = _brief_lines if brief else _terminal_lines
    blocks += [[(0, 0, run["name"]), *describe(run)] for run in runs]
    return "\n\n".join(wrapped(block) for block in blocks)


def wrapped(lines: Iterable[Line]) -> str:
    """As text that fits the terminal."""
    width = max(40, min(shutil.get_terminal_size((_WIDEST_LINE, 0)).columns, _WIDEST_LINE))
    return "\n".join(
        textwrap.fill(
            _printable(text),
            width,
            initial_indent=" " * indent,
            subsequent_indent=" " * (indent + hang),
            break_long_words=False,
            break_on_hyphens=False,
        )
        for indent, hang, text in lines
    )


def finding_lines(heading: str, finding: Document) -> Iterator[Line]:
    """A finding, with its evidence and what to try."""
    yield 2, 2, f"! {heading}. {finding['message']}"
    yield from ((4, 2, line) for line in finding.get("evidence") or ())
    if finding.get("remedy"):
        yield 4, 2, f"Try: {finding['remedy']}"


def _comparison_lines(comparison: Comparison) -> Iterator[Line]:
    yield 0, 0, comparison.task or "The runs"
    yield from ((2, 2, sentence) for sentence in comparison.lead)
    yield 0, 0, ""
    for group in comparison.groups:
        words = [f"{group.label}: {counted(len(group.runs), 'run')}"]
        if earned := group.figures.get("return"):
            ends = earned["interval"] and " ({} to {})".format(*map(number, earned["interval"]))
            words.append(f"return {number(earned['value'])}{ends or ''}")
        words += [f"{name}={setting_text(x)}" for name, x in list(group.settings.items())[:4]]
        words += [f"{cause} in {count}" for cause, count in group.findings.items()]
        yield 2, 2, "; ".join(words)
    yield from ((2, 2, f"Note: {note}") for note in comparison.notes)


def _brief_lines(document: Document) -> Iterator[Line]:
    yield 2, 0, document["verdict"]
    yield from _remarks(document)


def _remarks(document: Document) -> Iterator[Line]:
    for entry in document.get("unreadable") or []:
        yield 2, 2, f"! Could not read {entry['path']}: {entry['reason']}"
    yield 2, 2, run_sentence(document)
    if played := play_sentence(document):
        yield 2, 2, played
    yield from ((2, 2, f"Note: {note}") for note in document.get("notes") or ())


def _terminal_lines(document: Document) -> Iterator[Line]:
    if document.get("verdict"):
        yield 2, 0, document["verdict"]
        yield 0, 0, ""
    for part in document.get("parts") or []:
        mark = "absent" if part.get("absent") else _MARKS[part["status"]]
        yield 2, _PART_COLUMNS - 2, f"{part['part']:<13} {mark:<10} {part['reason']}"
    for fault in faults(document):
        yield 0, 0, ""
        yield from finding_lines(f"{fault.title}, {fault.when}", fault.findings[-1])
        if fault.consequences:
            yield 4, 2, f"It explains: {'; '.join(c.title.lower() for c in fault.consequences)}."
    if document.get("verdict"):
        yield 0, 0, ""
    yield from _remarks(document)
    last = document["checkpoints"][-1]
    for track, names in zip(TRACKS.values(), (PRINTED_CHANNELS, CORRECTED_CHANNELS), strict=True):
        if values := [f"{label(name)} {number(last[name])}" for name in names if name in last]:
            yield 2, 2, f"Last checkpoint, {track}: {'; '.join(values)}."
    # Beside a verdict, a narrow bound would read as a sign of health. Failed runs often have one.
    describe = partial(_bound_figures, width=not document.get("verdict"))
    for which, sentence in bound_sentences(document, describe=describe):
        yield 2, 2, f"Bound, {which}: {sentence}" if which else f"Bound: {sentence}"
    if more := len(all_notes(document).keys() - (document.get("notes") or ())):
        yield 2, 2, f"The report has {counted(more, 'note')} on the bound."


def _bound_figures(calibration: Document, *, width: bool) -> str:
    if math.isinf(star := float(calibration["beta_star"])):
        return "β* = ∞, so it says nothing here. That is common, and not a fault."
    text = f"β* = {number(star)}"
    if width:
        text += f", width {number(calibration['width']['mean'])} (constant: 1)"
    if calibration["held_out"] is None:
        return f"{text}, nothing held out."
    constant = percent(calibration["constant_baseline"]["held_out_coverage"])
    ours = percent(calibration["held_out_coverage"])
    return f"{text}, held-out coverage {ours} (constant: {constant})."


def _printable(text: str) -> str:
    """Names come from the user's files: keep control characters out of the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
