"""Keeping the manual's tables in step with the committed result files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from worldlemma._core.errors import InputError

DOCS = Path(__file__).resolve().parents[1] / "docs"


def filled(page: Path, blocks: Mapping[str, str]) -> str:
    """The page, with new text between each `<!-- generated: NAME -->` and its `<!-- end -->`."""
    text = page.read_text("utf-8")
    for name, block in blocks.items():
        found = re.search(rf"<!-- generated: {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if found is None:
            raise InputError(f"{page} has lost the markers of its block {name!r}. Restore them.")
        text = f"{text[: found.start(1)]}\n{block}\n\n{text[found.end(1) :]}"
    return text
