"""The ways in which a cell can spell a number, a step or nothing."""

from __future__ import annotations

import math
import re
import unicodedata

from worldlemma._core.wording import LARGEST_STEP, SUFFIXES, parse_number

MARKS = (".", ",")

_MISSING = frozenset({"", "-", "--", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null"})
_INFINITY = re.compile(r"([+-]?)(?:inf|infinity|∞)")
_LONGEST_NUMBER = 400


def _grammar(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands} '’_]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d{{1,3}})?")


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def _folded(cell: str) -> str:
    """Lower case, with full-width digits, no-break spaces and the minus sign made plain."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    return cell.strip().lower()


def _plain(text: str, mark: str) -> str | None:
    """Folded text as Python spells the number, or None if it is not one."""
    if len(text) > _LONGEST_NUMBER or not _GRAMMARS[mark].fullmatch(text):
        return None
    return re.sub(rf"[^\de+\-{mark}]", "", text).replace(mark, ".")


def is_missing(cell: str) -> bool:
    """Whether the cell says that there is no value."""
    return _folded(cell) in _MISSING


def to_number(cell: str, mark: str) -> float | None:
    """The cell's value with `mark` as the decimal mark: NaN if missing, None if not a number."""
    text = _folded(cell)
    if text in _MISSING:
        return math.nan
    if infinity := _INFINITY.fullmatch(text):
        return float(f"{infinity[1]}inf")
    plain = _plain(text, mark)
    return None if plain is None else float(plain)


def to_step(cell: str, mark: str) -> int | None:
    """A whole number from zero up, perhaps with a suffix as in 50k or 1.5M; otherwise None."""
    text = _folded(cell)
    suffix = text[-1:] if text[-1:] in SUFFIXES else ""
    plain = _plain(text.removesuffix(suffix).rstrip(), mark)
    step = plain and parse_number(plain + suffix)
    return step if isinstance(step, int) and 0 <= step <= LARGEST_STEP else None


def marks_that_fit(cell: str) -> tuple[str, ...]:
    """The decimal marks under which the cell is a number or a step. Empty if it is neither."""
    if is_missing(cell):
        return ()
    return tuple(
        mark
        for mark in MARKS
        if to_number(cell, mark) is not None or to_step(cell, mark) is not None
    )
