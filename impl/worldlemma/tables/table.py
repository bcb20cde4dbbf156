"""A table's columns, found by name and read as numbers or steps."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from worldlemma._core.errors import InputError
from worldlemma._core.storage import write_file
from worldlemma.tables.cells import MARKS, is_missing, marks_that_fit, to_number, to_step
from worldlemma.tables.files import Grid, check_size, cut_short, read_grid
from worldlemma.tables.layout import Layout, Row, find_layout
from worldlemma.tables.writing import csv_text, unguarded

_Value = TypeVar("_Value")
_NAMES_LISTED = 20
_CELLS_SAMPLED = 200
_TOTALS = {"total", "totals", "grandtotal"}
_SUMMARIES = {
    *_TOTALS,
    "sum",
    "count",
    "mean",
    "average",
    "avg",
    "median",
    "min",
    "max",
    "std",
    "stdev",
}


@dataclass(frozen=True)
class Table:
    """A table's cells as text, in the file's order. Columns are given by position."""

    path: Path
    names: tuple[str, ...]
    """As the file spells them. Without a header: "1", "2" and so on."""
    units: tuple[str, ...] | None
    """The row of text below the header, if there is one."""
    columns: tuple[tuple[str, ...], ...]
    lines: tuple[int, ...]
    """The line of the file that each row came from."""
    has_header: bool
    separator: str
    decimal: str | None
    """The decimal mark, if the caller stated it."""
    notes: tuple[str, ...]
    """What was left out."""
    counts: str
    """What `lines` counts: "line", or "entry" in a JSON list."""

    def matching(self, *names: str) -> list[int]:
        """The columns with one of these names, under the strictest spelling that finds any.

        In turn: as written; in any case, without units or punctuation; and without a prefix such
        as `run name - ` (Weights & Biases) or `train/`.
        """
        spellings: tuple[Callable[[str], str], ...] = (str, _simple, _without_run, _leaf)
        for spell in spellings:
            wanted = set(names) if spell is str else {_simple(name) for name in names} - {""}
            if found := [index for index, name in enumerate(self.names) if spell(name) in wanted]:
                return found
        return []

    def find(self, name: str, *, aliases: Sequence[str] = (), option: str | None = None) -> int:
        """The one column called `name`, or failing that one of `aliases`.

        `option` is the command-line option that a message should suggest.
        """
        return self.choose(self.matching(name) or self.matching(*aliases), name, option=option)

    def choose(self, found: Sequence[int], name: str, *, option: str | None = None) -> int:
        """The first of the columns `found` for `name`, provided that they all say the same."""
        remedy = f"Name the right one with {option}." if option else "Name or rename the column."
        if not found:
            has = (
                f"Its columns are {_listed(self.names)}" if self.has_header else "It has no header"
            )
            raise InputError(f"{self.path} has no column {name!r}. {has}. {remedy}")
        if len({self.columns[index] for index in found}) > 1:
            names = [self.names[index] for index in found]
            remedy = remedy if len(set(names)) > 1 else "Rename or remove all but one."
            raise InputError(
                f"{self.path} has several columns for {name!r}: {_listed(names)}. {remedy}"
            )
        return found[0]

    def numeric_columns(self) -> list[int]:
        """The columns in which numbers are at least as common as words."""
        found = []
        for index, cells in enumerate(self.columns):
            filled = [cell for cell in cells if cell]
            spread = filled[:: len(filled) // _CELLS_SAMPLED + 1]
            sample = [cell for cell in spread if not is_missing(cell)]
            sample = sample or list(islice(filterfalse(is_missing, filled), _CELLS_SAMPLED))
            if sample and 2 * sum(bool(marks_that_fit(cell)) for cell in sample) >= len(sample):
                found.append(index)
        return found

    def numbers(self, column: int, *, finite: bool = False) -> NDArray[np.float64]:
        """A column's values. An empty cell is NaN; with `finite`, it and infinity are refused."""
        values = self._plain_numbers(column)
        if values is None:
            values = np.array(self._read(column, to_number, "a number"), dtype=np.float64)
        if finite and not np.isfinite(values).all():
            row = int(np.argmin(np.isfinite(values)))
            raise InputError(
                f"{self.place(row, column)} is not a finite number. Fill it in or remove the row."
            )
        return values

    def steps(self, column: int) -> NDArray[np.int64]:
        """A column of whole numbers, which may be written like 50k or 1.5M."""
        return np.array(self._read(column, to_step, "a step such as 50000 or 50k"), dtype=np.int64)

    def labels(self, column: int) -> list[str]:
        """A column's text, with one spelling for the spaces and accents that look alike."""
        return [" ".join(unicodedata.normalize("NFC", c).split()) for c in self.columns[column]]

    def select(self, rows: Iterable[int]) -> Table:
        """The table of these rows alone, with the decimal mark that the whole table shows."""
        kept = list(rows)
        return replace(
            self,
            columns=tuple(tuple(cells[row] for row in kept) for cells in self.columns),
            lines=tuple(self.lines[row] for row in kept),
            decimal=self._table_mark,
        )

    def place(self, row: int, column: int) -> str:
        """Where a cell is and what it holds, to begin a message."""
        cell = self.columns[column][row]
        shown = repr(cell[:40]) if cell else "an empty cell"
        return f"{self.path}, {self.row_name(row)}, column {self.names[column]!r}: {shown}"

    def row_name(self, row: int) -> str:
        """Where a row is in the file, such as "line 7"."""
        return f"{self.counts} {self.lines[row]}"

    def write(self, path: Path, replaced: Mapping[int, ArrayLike]) -> None:
        """Write the table as CSV, atomically, with new values in the `replaced` columns.

        Names, units, the other columns, the decimal mark and a tab or semicolon are kept.
        """
        columns: list[Iterable[Any]] = list(self.columns)
        for index, values in replaced.items():
            columns[index] = np.asarray(values)
        heading = [row for row in (self.names, self.units) if row and self.has_header]
        text = csv_text(
            [*heading, *zip(*columns, strict=True)],
            separator=self.separator if self.separator in "\t;" else ",",
            decimal=self._table_mark or ".",
        )
        write_file(path, text)

    def _plain_numbers(self, column: int) -> NDArray[np.float64] | None:
        """The quick way, for a table that can only have decimal points."""
        if self._table_mark != ".":
            return None
        try:
            return np.array(self.columns[column], dtype=np.float64)
        except ValueError:
            return None

    def _read(
        self, column: int, convert: Callable[[str, str], _Value | None], expected: str
    ) -> list[_Value]:
        cells = self.columns[column]
        mark = self.decimal or _mark_shown(cells) or self._table_mark
        values = []
        for row, cell in enumerate(cells):
            readings = [convert(cell, each) for each in ([mark] if mark else MARKS)]
            found = [reading for reading in readings if reading is not None]
            if not found:
                raise InputError(
                    f"{self.place(row, column)} is not {expected}. Correct it or remove the row."
                )
            if found[0] != found[-1] and not is_missing(cell):
                raise InputError(
                    f"{self.place(row, column)} could be {found[0]:g} or {found[1]:g}. "
                    "Give the decimal mark: --decimal . or --decimal ,"
                )
            values.append(found[0])
        return values

    @cached_property
    def _table_mark(self) -> str | None:
        """The decimal mark that the caller stated or the cells show, if it is beyond doubt."""
        if self.decimal:
            return self.decimal
        commas = any("," in cell and marks_that_fit(cell) for c in self.columns for cell in c)
        # Semicolons suggest a locale in which 1.234 is a thousand and more.
        if not commas and self.separator != ";":
            return "."
        shown = {_mark_shown(cells) for cells in self.columns} - {None}
        return shown.pop() if len(shown) == 1 else None


def read_table(path: str | Path, *, decimal: str | None = None) -> Table:
    """Read CSV with any common separator, an .xlsx workbook, JSON or JSON Lines.

    Args:
        decimal: "." or ",". Needed only when no cell shows which it is.

    Raises:
        InputError: If the file holds no table of numbers, or its rows do not fit its header.
    """
    path = Path(path)
    if decimal is not None and decimal not in MARKS:
        raise InputError(f"The decimal mark is '.' or ',', not {decimal!r}.")
    grid = read_grid(path, decimal)
    layout = find_layout(grid.rows)
    if layout is None:
        raise InputError(f"{path} has no rows of numbers. Export the table again with its data.")
    if layout.header is None:
        names = [str(number + 1) for number in range(layout.width)]
    else:
        first, *others = grid.rows[layout.header].cells
        names = [unguarded(name) for name in (first.removeprefix("# "), *others)]
    rows, notes = _data_rows(path, grid, layout, names)
    width = len(names)
    check_size(path, width * len(rows))
    columns = list(zip(*((row.cells + [""] * width)[:width] for row in rows), strict=True))
    named = layout.header is not None
    kept = [index for index in range(width) if any(columns[index]) or (named and names[index])]
    units = None if layout.units is None else grid.rows[layout.units].cells + [""] * width
    return Table(
        path=path,
        names=tuple(names[index] for index in kept),
        units=None if units is None else tuple(unguarded(units[index]) for index in kept),
        columns=tuple(tuple(map(unguarded, columns[index])) for index in kept),
        lines=tuple(row.line for row in rows),
        has_header=named,
        separator=grid.separator,
        decimal=decimal,
        notes=notes,
        counts=grid.counts,
    )


def _data_rows(
    path: Path, grid: Grid, layout: Layout, names: list[str]
) -> tuple[list[Row], tuple[str, ...]]:
    """The rows below the header, less comments, repeated headers, totals and a torn last line."""
    header = None if layout.header is None else grid.rows[layout.header].cells
    least = max(index + 1 for index, name in enumerate(names) if name)
    below, notes = _without_summaries(path, grid.rows[layout.first_data :], grid.counts)
    rows, notes = [], notes + grid.notes
    for row in below:
        short = len(row.cells) < least
        if row.cells == header or (short and row.cells[0].startswith("#")):
            continue
        if short and grid.ends_mid_line and row is grid.rows[-1]:
            notes += (cut_short(path, row.line),)
        elif short or any(row.cells[len(names) :]):
            raise InputError(
                f"{path}, line {row.line}: {len(row.cells)} cells where the table has "
                f"{len(names)}. Give each row one cell per column, and put quotes around a cell "
                "that holds the separator, such as a number with a decimal comma."
                + (" For one column of such numbers, pass --decimal ," if len(names) == 1 else "")
            )
        else:
            rows.append(row)
    if not rows:
        raise InputError(f"{path} has no complete row. Export the table again with its data.")
    return rows, notes


def _without_summaries(
    path: Path, rows: list[Row], counts: str
) -> tuple[list[Row], tuple[str, ...]]:
    """The rows above any last ones that begin with a word such as Total, and a note on each.

    A word that labels another row too is the name of some data. So is a word such as Max where
    each row has a name of its own, unless a total stands with it.
    """
    notes: tuple[str, ...] = ()
    words: dict[str, int] = {}  # the column of each
    for last in reversed(range(len(rows))):
        column, label = next((i, cell) for i, cell in enumerate(rows[last].cells) if cell)
        above = (row.cells[column : column + 1] for row in islice(rows, last))
        if _simple(label) not in _SUMMARIES or [label] in above:
            data = rows[: last + 1]
            if _TOTALS.isdisjoint(words) and any(_names_each(data, i) for i in words.values()):
                break
            return data, notes
        words[_simple(label)] = column
        place = f"{counts.capitalize()} {rows[last].line} of {path.name} ({label!r})"
        notes = (f"{place} sums up the rows above it, and was left out.", *notes)
    return rows, ()


def _names_each(rows: list[Row], column: int) -> bool:
    """Whether a column holds a different word in every row."""
    cells = {cell for row in rows for cell in row.cells[column : column + 1]}
    return len(cells) == len(rows) and all(cell[:1].isalpha() for cell in cells)


def _mark_shown(cells: Iterable[str]) -> str | None:
    """The decimal mark, if the first cells that fit only one mark all fit the same one."""
    fits = (marks_that_fit(cell) for cell in cells if "." in cell or "," in cell)
    shown = set(islice((marks[0] for marks in fits if len(marks) == 1), _CELLS_SAMPLED))
    return shown.pop() if len(shown) == 1 else None


def _simple(name: str) -> str:
    name = re.sub(r"(?<=\S)\s*[(\[][^()\[\]]*[)\]]$", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\W_]", "", name.casefold())


def _without_run(name: str) -> str:
    return _simple(name.rpartition(" - ")[2])


def _leaf(name: str) -> str:
    return _without_run(name.rpartition("/")[2])


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(repr(name[:60]) for name in names[:_NAMES_LISTED]) + more
