"""The summary that the command prints."""

from __future__ import annotations

import math
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from worldlemma._core.storage import strict_json
from worldlemma._core.wording import counted, number, percent
from worldlemma.audit.measures.paper import CORRECTED_CHANNELS, PRINTED_CHANNELS
from worldlemma.audit.report.summary import all_notes, bound_sentences, faults, run_sentence
from worldlemma.audit.report.wording import TRACKS, Document, label

_WIDEST_LINE = 100
_PART_COLUMNS = 27
_MARKS = {"sound": "ok", "faulty": "FAULTY", "not judged": "not judged"}


def terminal_summary(documents: Sequence[Document]) -> str:
    """A few lines for each run: the verdict, the parts, the evidence, the notes, the bound."""
    width = max(40, min(shutil.get_terminal_size((_WIDEST_LINE, 0)).columns, _WIDEST_LINE))
    blocks = []
    for document in strict_json(documents):
        lines = [_printable(document["name"])]
        for indent, hang, text in _terminal_lines(document):
            wrapped = textwrap.wrap(
                _printable(text),
                width,
                initial_indent=" " * indent,
                subsequent_indent=" " * (indent + hang),
                break_long_words=False,
                break_on_hyphens=False,
            )
            lines += wrapped or [""]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _terminal_lines(document: Document) -> Iterator[tuple[int, int, str]]:
    """Each line's indent, the further indent of its continuation, and its text."""
    if document.get("verdict"):
        yield 2, 0, document["verdict"]
        yield 0, 0, ""
    for part in document.get("parts") or []:
        yield (
            2,
            _PART_COLUMNS - 2,
            f"{part['part']:<13} {_MARKS[part['status']]:<10} {part['reason']}",
        )
    for fault in faults(document):
        latest = fault.findings[-1]
        yield 0, 0, ""
        yield 2, 2, f"! {fault.title}, {fault.when}. {latest['message']}"
        yield from ((4, 2, line) for line in latest.get("evidence") or ())
        if latest.get("remedy"):
            yield 4, 2, f"Try: {latest['remedy']}"
        if fault.consequences:
            yield 4, 2, f"It explains: {'; '.join(c.title.lower() for c in fault.consequences)}."
    if document.get("verdict"):
        yield 0, 0, ""
    for entry in document.get("unreadable") or []:
        yield 2, 2, f"! Could not read {entry['path']}: {entry['reason']}"
    yield 2, 2, run_sentence(document)
    yield from ((2, 2, f"Note: {note}") for note in document.get("notes") or ())
    last = document["checkpoints"][-1]
    for track, names in zip(TRACKS.values(), (PRINTED_CHANNELS, CORRECTED_CHANNELS), strict=True):
        if values := [f"{label(name)} {number(last[name])}" for name in names if name in last]:
            yield 2, 2, f"Last checkpoint, {track}: {'; '.join(values)}."
    for which, sentence in bound_sentences(document, describe=_bound_figures):
        yield 2, 2, f"Bound, {which}: {sentence}" if which else f"Bound: {sentence}"
    if more := len(all_notes(document).keys() - (document.get("notes") or ())):
        yield 2, 2, f"The report has {counted(more, 'note')} on the bound."


def _bound_figures(calibration: Document) -> str:
    if math.isinf(star := float(calibration["beta_star"])):
        return "β* = ∞, so it says nothing here. That is common, and not a fault."
    text = f"β* = {number(star)}, width {number(calibration['width']['mean'])} (constant: 1)"
    if calibration["held_out"] is None:
        return f"{text}, nothing held out."
    constant = percent(calibration["constant_baseline"]["held_out_coverage"])
    ours = percent(calibration["held_out_coverage"])
    return f"{text}, held-out coverage {ours} (constant: {constant})."


def _printable(text: str) -> str:
    """Names come from the user's files: keep control characters out of the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
