"""Finding the header, the units and the data among a file's rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from worldlemma.tables.cells import is_missing, marks_that_fit

ROWS_SEARCHED = 200

_NO_UNIT = {"", "-", "–", "—"}


class Row(NamedTuple):
    """The cells of one row, and the line of the file on which it starts."""

    line: int
    cells: list[str]


class Layout(NamedTuple):
    """Where a table's parts lie, as positions among the rows that are not blank."""

    header: int | None
    units: int | None
    first_data: int
    width: int
    """How many cells the data rows usually have."""


def find_layout(rows: Sequence[Row]) -> Layout | None:
    """The layout of non-blank rows, or None if none of the first holds a number.

    The header is the row of text above the data that has the most distinct names. A row of text
    or of dashes just below it holds units. Whatever is above it is a title.
    """
    rows = rows[:ROWS_SEARCHED]
    numbers = [sum(bool(marks_that_fit(cell)) for cell in row.cells) for row in rows]
    words = [_filled(row) - count for row, count in zip(rows, numbers, strict=True)]
    with_numbers = [index for index, count in enumerate(numbers) if count]
    if not with_numbers:
        return None
    width = Counter(len(rows[index].cells) for index in reversed(with_numbers)).most_common(1)[0][0]
    surely_data = next(
        (i for i in with_numbers if not words[i] and numbers[i] >= min(2, width)), with_numbers[-1]
    )
    candidates = [i for i in range(surely_data) if words[i] and not numbers[i]]
    if not candidates:
        named = len(rows) > 1 and _names_are_numbers(rows[0].cells, rows[1].cells)
        return Layout(0, None, 1, width) if named else Layout(None, None, 0, width)

    def merit(index: int) -> tuple[bool, int, int, int]:
        cells = rows[index].cells
        blank_lines_above = rows[index].line - index
        return not any(cells[width:]), len(set(cells) - {""}), blank_lines_above, -index

    header = max(candidates, key=merit)
    if header + 1 in candidates or set(rows[header + 1].cells) <= _NO_UNIT:
        return Layout(header, header + 1, header + 2, width)
    return Layout(header, None, header + 1, width)


def _filled(row: Row) -> int:
    return sum(not is_missing(cell) for cell in row.cells)


def _names_are_numbers(first: list[str], second: list[str]) -> bool:
    """Whether a first row with numbers in it is a header: `time,400,410`, or pandas' `0,1,2`."""
    if any(
        not is_missing(above) and not marks_that_fit(above) and marks_that_fit(below)
        for above, below in zip(first, second, strict=False)
    ):
        return True
    names = [cell for cell in first if cell]
    counted = len(names) > 1 and names == [str(number) for number in range(len(names))]
    return counted and not all(cell.isdigit() for cell in second)
