"""CSV in which text stays text when a spreadsheet opens it."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path

from worldlemma._core.storage import write_file
from worldlemma.tables.cells import marks_that_fit

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def _looks_like_formula(text: str) -> bool:
    return len(text) > 1 and text.lstrip("' \t\r\n").startswith(_FORMULA_STARTS)


def unguarded(cell: str) -> str:
    """The cell without the apostrophe that `csv_text` puts before a would-be formula."""
    return cell[1:] if cell.startswith("'") and _looks_like_formula(cell) else cell


def _cell(value: object, decimal: str) -> str:
    if value is None:
        return ""
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Real):
        return "" if math.isnan(value) else str(value).replace(".", decimal)
    text = str(value)
    return f"'{text}" if _looks_like_formula(text) and not marks_that_fit(text) else text


def csv_text(rows: Iterable[Sequence[object]], *, separator: str = ",", decimal: str = ".") -> str:
    """Rows as CSV. None and NaN are empty, and numbers keep every digit.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_table`
    takes off again.
    """
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerows([_cell(value, decimal) for value in row] for row in rows)
    return text.getvalue()


def write_table(path: Path, names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a header and rows as `csv_text` does, atomically."""
    write_file(path, csv_text([names, *rows]))
