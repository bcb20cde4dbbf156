"""The claims as JSON data, as text for a terminal, and as the manual's page."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections import Counter
from typing import Any

from worldlemma_spec.catalogue import PAPERS, chapters, claims, claims_in, paper_title
from worldlemma_spec.statement import Claim, Status

__all__ = ["as_data", "as_line", "as_text", "manual_page"]

_EVIDENCE = {
    "counterexample": "Counterexample",
    "tight": "Tight",
    "example": "Example",
    "proof": "Proved by sympy",
}


def as_data(claim: Claim[Any]) -> dict[str, Any]:
    """Everything about a claim that needs nothing to be run."""
    lhs, relation, rhs = claim.sides or (None, None, None)
    return {
        "name": claim.name,
        "paper": claim.paper,
        "source": claim.source,
        "status": str(claim.status),
        "title": claim.title,
        "statement": claim.statement,
        "checkable": claim.checkable,
        "hypotheses": claim.hypotheses,
        "lhs": lhs,
        "relation": relation,
        "rhs": rhs,
        "repair": claim.repair,
        "evidence": [
            {"kind": item.kind, "name": item.name, "description": item.description}
            for item in claim.evidence
        ],
        "function": _address(claim),
    }


def as_line(claim: Claim[Any], *, name_width: int) -> str:
    """One row of the list."""
    return f"{claim.name:<{name_width}}  {claim.status:<10}  {claim.title}"


def as_text(claim: Claim[Any]) -> str:
    """A claim in full: statement, hypotheses, evidence and code."""
    facts = [
        f"{claim.name}: {claim.status}. {claim.status.meaning}",
        f"{claim.source} of “{paper_title(claim.paper)}”",
    ]
    if claim.repair:
        facts.append(f"Use instead: {claim.repair}")
    parts = ["\n".join(map(_wrapped, facts)), _wrapped(claim.title), claim.statement]
    if claim.hypotheses:
        parts.append("\n".join(["Hypotheses:", *(f"  - {name}" for name in claim.hypotheses)]))
    parts += [_wrapped(f"{_EVIDENCE[item.kind]}: {item.description}") for item in claim.evidence]
    if claim.checkable:
        parts += [f"{_address(claim)}:", textwrap.indent(claim.code, "    ")]
    return "\n\n".join(filter(None, parts))


def manual_page() -> str:
    """docs/claims.md."""
    parts = [
        "# The claims",
        "<!-- Generated from spec/ by `worldlemma claims --markdown > docs/claims.md`. -->",
        "Every statement of both papers, and whether it is true. `worldlemma claims NAME` shows one"
        " with its code, and [the spec](spec.md) explains how they are checked.",
        _status_table(),
    ]
    for paper in PAPERS:
        parts += [f"## {paper_title(paper)}", f"### Errata (`{paper}`)", _errata_table(paper)]
        for chapter in chapters(paper):
            heading, _, introduction = (inspect.getdoc(chapter) or "").partition("\n")
            parts += [f"### {heading.rstrip('.')}", _markdown(introduction.strip("\n"))]
            parts += map(_section, claims_in(chapter))
    return "\n\n".join(filter(None, parts)) + "\n"


def _status_table() -> str:
    counts = Counter((claim.status, claim.paper) for claim in claims())
    rows = [
        [status, status.meaning, *(str(counts[status, p]) for p in PAPERS)] for status in Status
    ]
    return _table(["Status", "Meaning", *(f"`{paper}`" for paper in PAPERS)], rows)


def _errata_table(paper: str) -> str:
    """A row for each refuted claim. Its statement's last paragraph says what is wrong."""
    rows = [
        [
            claim.source,
            f"{_escaped(claim.title)} ({_link(claim.name)})",
            _escaped(" ".join(claim.statement.rpartition("\n\n")[2].split())),
            _link(claim.repair or ""),
        ]
        for claim in claims(paper)
        if claim.status is Status.REFUTED
    ]
    return _table(["Where", "The paper says", "What is wrong", "Use instead"], rows)


def _section(claim: Claim[Any]) -> str:
    facts = [f"Hypotheses: {_escaped('; '.join(claim.hypotheses))}."] if claim.hypotheses else []
    facts += [f"{_EVIDENCE[item.kind]}: {_escaped(item.description)}" for item in claim.evidence]
    if claim.repair:
        facts.append(f"Use instead: {_link(claim.repair)}.")
    parts = [
        f"#### {claim.name}",
        f"**{claim.status.capitalize()}** ({claim.source}). {_escaped(claim.title)}",
        _markdown(claim.statement),
        "\n".join(f"- {fact}" for fact in facts),
    ]
    return "\n\n".join(filter(None, parts))


def _markdown(text: str) -> str:
    """Indented paragraphs are formulas, which Markdown shows as they are. The rest is prose."""
    paragraphs = text.split("\n\n")
    return "\n\n".join(part if part.startswith("    ") else _escaped(part) for part in paragraphs)


def _escaped(prose: str) -> str:
    """Keep the stars of V* and the bars of |x| from being read as markup, outside `code`."""
    return re.sub(r"(`[^`]*`)|([*_|<\[])", lambda found: found[1] or f"\\{found[2]}", prose)


def _link(name: str) -> str:
    return f"[{name}](#{name.replace('.', '')})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 96, subsequent_indent="  ", break_on_hyphens=False)


def _address(claim: Claim[Any]) -> str:
    return f"{claim.function.__module__}.{claim.function.__name__}"
