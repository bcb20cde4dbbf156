"""The manual's tables of the committed result."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from experiments.publishing import DOCS, filled
from worldlemma._core.storage import read_json
from worldlemma._core.wording import markdown_table

PAGE = DOCS / "studies/bounds.md"
COMMITTED = Path(__file__).with_name("result.json")


def _cell(number: float | None) -> str:
    return "none" if number is None else f"{number:.3g}" if number < 1000 else f"{number:,.0f}"


def _table(rows: list[dict[str, Any]]) -> str:
    return markdown_table(list(rows[0]), ([*map(_cell, row.values())] for row in rows))


def filled_page() -> str:
    """The page, with its tables taken from result.json."""
    result = read_json(COMMITTED, newest_format=1)
    return filled(PAGE, {name: _table(result[name]) for name in ("filter", "encoder")})
