"""Finding the claims of both papers."""

from __future__ import annotations

import difflib
from importlib import import_module
from types import ModuleType
from typing import Any

from worldlemma_spec.statement import Claim

__all__ = ["PAPERS", "chapters", "claims", "claims_in", "find_claim", "paper_title"]

PAPERS = ("audit", "csr")
"""Each is a package with a TITLE, and CHAPTERS naming its modules in reading order."""


def paper_title(paper: str) -> str:
    """The title under which the paper appeared."""
    return str(import_module(f"worldlemma_spec.{paper}").TITLE)


def chapters(paper: str) -> list[ModuleType]:
    """The modules that hold one paper's claims, in reading order."""
    if paper not in PAPERS:
        raise ValueError(f"Unknown paper {paper!r}. Use one of: {', '.join(PAPERS)}.")
    package = f"worldlemma_spec.{paper}"
    return [import_module(f"{package}.{name}") for name in import_module(package).CHAPTERS]


def claims_in(chapter: ModuleType) -> list[Claim[Any]]:
    """The claims that a module defines, top to bottom."""
    found = (value for value in vars(chapter).values() if isinstance(value, Claim))
    return [claim for claim in found if claim.function.__module__ == chapter.__name__]


def claims(paper: str | None = None) -> list[Claim[Any]]:
    """Every claim of one paper ("audit" or "csr"), or of both, in reading order."""
    papers = PAPERS if paper is None else (paper,)
    return [claim for name in papers for module in chapters(name) for claim in claims_in(module)]


def find_claim(name: str) -> Claim[Any]:
    """The claim of that name.

    Raises:
        ValueError: If there is none. The message suggests the nearest names.
    """
    known = {claim.name: claim for claim in claims()}
    if name in known:
        return known[name]
    nearest = difflib.get_close_matches(name, known, cutoff=0.5)
    hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "List them: worldlemma claims"
    raise ValueError(f"No claim is named {name!r}. {hint}")
