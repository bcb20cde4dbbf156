"""From a file to rows of text: encodings, separators, workbooks and JSON."""

from __future__ import annotations

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import chardet

from worldlemma._core.errors import InputError
from worldlemma.tables.layout import ROWS_SEARCHED, Row, find_layout

LARGEST_FILE = 256 * 2**20
"""Bytes, for a workbook once decompressed."""
MOST_CELLS = 50_000_000

_SEPARATORS = ("\t", ";", "|", ",", " ")
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_FENCE = re.compile(r"^ *```\w* *$", re.MULTILINE)
_RULE = re.compile(r"(?=.*---)[-:|+ ]+")
_COMMENT = re.compile(r"^[ \t]*(?://|#).*", re.MULTILINE)
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{\]])')
_SAVE_AS_CSV = "Save it as CSV."


@dataclass(frozen=True)
class Grid:
    """A file's rows that are not blank."""

    rows: list[Row]
    separator: str = ","
    ends_mid_line: bool = False
    notes: tuple[str, ...] = ()
    counts: str = "line"
    """What a row's number counts."""


def cut_short(path: Path, line: int) -> str:
    """The note on a last line that breaks off."""
    return f"Line {line} of {path.name} is cut short and was left out."


def read_grid(path: Path, decimal: str | None) -> Grid:
    """Read delimited text, an .xlsx workbook, JSON or JSON Lines, judging by the content."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a table file.") from error
    if len(content) > LARGEST_FILE:
        raise InputError(f"{path} is over {LARGEST_FILE >> 20} MB. Keep only the rows you need.")
    if content.startswith(b"PK\x03\x04"):
        return _workbook(path, content)
    detected = chardet.detect(content, max_bytes=LARGEST_FILE, include_encodings=_ENCODINGS)
    if (encoding := detected["encoding"]) is None:
        raise InputError(f"{path} is neither text nor an .xlsx workbook. {_SAVE_AS_CSV}")
    text = io.TextIOWrapper(io.BytesIO(content), encoding, "replace").read().replace("\ufeff", "")
    check_size(path, text.count("\n") - ROWS_SEARCHED)
    text = _FENCE.sub("", text)
    if _JSON_START.match(uncommented := _COMMENT.sub("", text)):
        return _json(path, uncommented)
    return _delimited(path, text, decimal)


def _delimited(path: Path, text: str, decimal: str | None) -> Grid:
    lines = ["\n" if _RULE.fullmatch(line.strip()) else line for line in io.StringIO(text)]
    if lines and (stated := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)):
        lines[0], separator = "\n", stated[1]
    else:
        separator = _find_separator(lines, bare_decimal_commas=decimal == "," and '"' not in text)
    spaced = separator == " "
    check_size(path, sum(len(line.split()) for line in lines) if spaced else text.count(separator))
    try:
        rows = list(_split(lines, separator))
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}. Look for an unclosed quote.") from error
    ends_mid_line = not text.endswith("\n")
    if not rows or rows[-1].cells:
        return Grid(rows, separator, ends_mid_line)
    line = rows.pop().line
    if ends_mid_line and line == len(lines):
        return Grid(rows, separator, notes=(cut_short(path, line),))
    raise InputError(f"{path}, line {line}: a quote is never closed. Close it or remove it.")


def _split(lines: list[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank. One whose quote is still open at the end has no cells."""
    if separator == " ":
        lines = [line.strip() + "\n" for line in lines]
        # numpy.savetxt writes the header as a comment. Any later comment is just that.
        top = sum(1 for _ in takewhile(lambda line: line[0] in "#\n", lines))
        heading = [line.lstrip("# ") for line in lines[:top]]
        lines = heading + ["\n" if line[0] == "#" else line for line in lines[top:]]
    reader = csv.reader([*lines, "\n"], delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        if cells and reader.line_num > len(lines):
            yield Row(line, [])
        elif any(stripped := [cell.strip() for cell in cells]):
            yield Row(line, stripped)
        line = reader.line_num + 1


def _find_separator(lines: list[str], *, bare_decimal_commas: bool) -> str:
    """The first separator under which a header fits the data, else the first that splits it."""
    splitting = []
    for separator in _SEPARATORS:
        try:
            rows = list(islice(_split(lines[: 5 * ROWS_SEARCHED], separator), ROWS_SEARCHED))
        except csv.Error:
            continue
        layout = find_layout(rows)
        if layout is None or layout.width == 1:
            continue
        if layout.header is not None and len(rows[layout.header].cells) == layout.width:
            return separator
        words_of_one_name = separator == " " and layout.header is not None
        if not (words_of_one_name or (separator == "," and bare_decimal_commas)):
            splitting.append(separator)
    return splitting[0] if splitting else ";" if bare_decimal_commas else ","


def _workbook(path: Path, content: bytes) -> Grid:
    import openpyxl

    try:
        size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if size > LARGEST_FILE:
            raise InputError(f"{path} unpacks to over {LARGEST_FILE >> 20} MB. {_SAVE_AS_CSV}")
        with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = {sheet.title: _sheet_rows(path, sheet) for sheet in book.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl lets the errors of zipfile, zlib and XML through
        raise InputError(f"Cannot read {path} as an .xlsx workbook. {_SAVE_AS_CSV}") from error
    filled = {title: rows for title, rows in sheets.items() if find_layout(rows)}
    if len(filled) > 1:
        raise InputError(
            f"{path} has numbers on several sheets: {', '.join(filled)}. "
            "Save the one you mean as CSV."
        )
    return Grid(next(iter(filled.values()), []))


def _sheet_rows(path: Path, sheet: Any) -> list[Row]:
    sheet.reset_dimensions()
    rows, width = [], 1
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        width = max(width, len(values))
        check_size(path, line * width)
        if any(cells := [_text(value) for value in values]):
            rows.append(Row(line, cells))
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _json(path: Path, text: str) -> Grid:
    """Records, in a list or one to a line, or TensorBoard's [wall time, step, value] triples."""
    notes: tuple[str, ...] = ()
    if is_list := text.lstrip().startswith("["):
        records = list(enumerate(_parse(path, text, 1), start=1))
    else:
        lines = [(n, line) for n, line in enumerate(text.split("\n"), start=1) if line.strip()]
        if len(lines) > 1 and not lines[-1][1].rstrip().endswith("}"):
            notes = (cut_short(path, lines.pop()[0]),)
        records = [(number, _parse(path, line, number)) for number, line in lines]
    entries = []
    for number, record in records:
        if isinstance(record, list) and len(record) == 3:
            record = dict(zip(("Wall time", "Step", "Value"), record, strict=True))
        if not isinstance(record, dict):
            raise InputError(f"{path}, entry {number}: expected named values. {_SAVE_AS_CSV}")
        entries.append((number, record))
    if len(entries) == 1 and all(isinstance(v, list | dict) for v in entries[0][1].values()):
        raise InputError(
            f"{path} holds no rows of values. Save it as CSV, or as a list of records "
            "(orient='records' in pandas)."
        )
    names = list({name: None for _, record in entries for name in record})
    check_size(path, len(names) * len(entries))
    rows = [Row(number, [_text(record.get(name)) for name in names]) for number, record in entries]
    filled = [row for row in [Row(0, names), *rows] if any(row.cells)]
    return Grid(filled, notes=notes, counts="entry" if is_list else "line")


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        where = line + getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}, line {where}: this is not a JSON list or one record to a line. "
            "Mend the line, or save the table as CSV."
        ) from error


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()


def check_size(path: Path, cells: int) -> None:
    """Refuse a table with too many cells, before they are all in memory."""
    if cells > MOST_CELLS:
        raise InputError(f"{path} has over {MOST_CELLS:,} cells. Keep only the columns you need.")
