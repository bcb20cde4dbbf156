"""The book's pages: an overview, the errata, a page for each chapter, and one for each contract."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

from worldlemma_spec import catalogue, render
from worldlemma_spec.book import mathml
from worldlemma_spec.contracts import contract_names, find_contract
from worldlemma_spec.statement import Claim, Evidence, Grade, Status

__all__ = ["OVERVIEW", "sections"]

OVERVIEW = "reference/claims.md"
"""The overview takes the place of the page that the repository keeps."""
PAPER_NAMES = {"audit": "The auditing paper", "csr": "The CSR-ADM paper"}
_NAME = re.compile(r"(?<![\w.])(?:audit|csr)\.[a-z][a-z0-9.-]*[a-z0-9]")
_SYMBOLS = {"<=": "≤", ">=": "≥", " - ": " − ", " eps": "ε"}
_SYMBOLS |= {"gamma": "γ", "kappa": "κ", "alpha_bar": "ᾱ"}
_SCRIPT = re.compile(
    r"(?<![A-Za-z_])([^\W_][\u0300-\u036f′]*|[‖)])(\\_|\^)(\{.*?\}|\(.*?\)|[A-Za-z]+|[^\s\\])"
)


def sections() -> dict[str, dict[str, str]]:
    """Each part of the book, with the Markdown of its pages by their paths."""
    parts = {"": {OVERVIEW: _overview(), "spec/errata.md": _errata()}}
    for paper, title in PAPER_NAMES.items():
        chapters = catalogue.chapters(paper)
        parts[title] = {f"spec/{_file(each.__name__)}": _chapter(each) for each in chapters}
    parts["The contracts"] = {f"spec/{name}.md": _contract(name) for name in contract_names()}
    return parts


def _overview() -> str:
    parts = [
        "# The claims",
        "Every statement of both papers, and whether it is true. The [errata](../spec/errata.md)"
        " collect those that are not, and [the spec](spec.md) explains how they are checked.",
        render.count_tables(),
    ]
    for paper, title in PAPER_NAMES.items():
        parts += [f"## {title}", f"*{catalogue.paper_title(paper)}*"]
        rows = [
            [_link(claim.name), _badge(claim.status), _prose(claim.title)]
            for claim in catalogue.claims(paper)
        ]
        parts.append(render.table(["Claim", "Status", "Says"], rows))
    return _page(parts)


def _errata() -> str:
    parts = [
        "# Errata",
        "These statements are false as printed. Each counterexample meets the hypotheses that the"
        " paper gives, or says why none can, and runs when this page is built. What a paper only"
        " assumes is a *premise*, and is not listed here.",
        render.grade_table(),
    ]
    for paper, title in PAPER_NAMES.items():
        parts.append(f"## {title}")
        for claim in render.errata(paper):
            parts += [
                f"### {claim.source} {{#{claim.name}}}",
                f"{_badge(claim.grade)} {_link(claim.name)}",
                _pair(claim),
                _text(_split(claim)[1]),
                _evidence(claim.evidence[:1]),
            ]
    return _page(parts)


def _chapter(chapter: ModuleType) -> str:
    title, _, text = str(inspect.getdoc(chapter)).partition("\n")
    introduction, _, notation = text.partition("\nNotation:\n")
    entries = (re.split(r"\s{3,}", line.strip()) for line in notation.splitlines())
    rows = [[mathml.inline(symbol), _prose(meaning)] for symbol, meaning in entries]
    parts = [f"# {title}", _text(introduction), "## Notation"]
    parts.append(_block("notation", render.table(["Symbol", "Meaning"], rows)))
    return _page(parts + [_claim(claim) for claim in catalogue.claims_in(chapter)])


def _claim(claim: Claim[Any]) -> str:
    badges = " ".join(_badge(label) for label in (claim.status, claim.grade) if label)
    parts = [f"## {claim.name} {{#{claim.name}}}", f"{badges} {claim.source}"]
    if claim.repair:
        parts += [_pair(claim), _text(_split(claim)[1])]
    else:
        formulas, rest = _split(claim)
        parts += [_block("statement", f"**{_prose(claim.title)}**", formulas), _text(rest)]
    others = catalogue.claims()
    facts = {
        "Hypotheses": "; ".join(map(_hypothesis, claim.hypotheses)),
        "Checked against": claim.checked_against,
        "Corrects": _links(other.name for other in others if other.repair == claim.name),
        "Rests on": _links(claim.uses),
        "Used by": _links(other.name for other in others if claim.name in other.uses),
    }
    listed = (f"{label}\n:   {text}" for label, text in facts.items() if text)
    parts += [_evidence(claim.evidence), _block("facts", *listed)]
    if claim.checkable:
        code = [claim.code, *(inspect.getsource(item.run).strip() for item in claim.evidence)]
        parts.append(_folded("Code", "\n\n\n".join(code)))
    return _page(parts)


def _pair(printed: Claim[Any]) -> str:
    """A refuted statement beside its repair."""
    repair = catalogue.find_claim(str(printed.repair))
    headings = "As printed", f"Corrected: {_link(repair.name)}"
    sides = []
    for claim, heading, kind in zip((printed, repair), headings, ("wrong", "right"), strict=True):
        title = f"**{_prose(claim.title)}**"
        sides.append(_block(f"statement {kind}", f"{heading}\n{{.side}}", title, _split(claim)[0]))
    return _block("pair", *sides)


def _split(claim: Claim[Any]) -> tuple[str, str]:
    """The formulas that open the statement, typeset, and the text that follows them."""
    paragraphs = claim.statement.split("\n\n")
    count = next((i for i, part in enumerate(paragraphs) if part[:1] != " "), len(paragraphs))
    return _text("\n\n".join(paragraphs[:count])), "\n\n".join(paragraphs[count:])


def _evidence(evidence: Iterable[Evidence]) -> str:
    return "\n".join(
        f"- **{item.label}.** {_prose(item.description)} {_result(item)}".rstrip()
        for item in evidence
    )


@cache
def _result(item: Evidence) -> str:
    outcome = item.verify()
    if item.kind == "proof":
        return ""
    lhs, rhs = (_number(side) for side in outcome.worst())
    signs = {"<=": "≤>", "==": "=≠"}[outcome.relation]
    sign = "=" if item.kind == "tight" else signs[outcome.violated]
    if outcome.relation == "==" and outcome.holds and lhs != rhs:
        sign = "≈"
    return f'<span class="result {outcome.verdict}">{lhs} {sign} {rhs}</span>'


def _number(value: float) -> str:
    text = re.sub(r"e\+?(-?)0*(\d+)", r"·10<sup>\1\2</sup>", f"{value:.4g}")
    return text.replace("inf", "∞").replace("-", "−")


def _contract(name: str) -> str:
    contract = find_contract(name)
    module = inspect.getmodule(contract.mistakes[-1].function)
    assert module is not None
    title, _, text = str(inspect.getdoc(module)).partition("\n")
    call, _, returns = contract.signature.partition(" -> ")
    clauses = [[f"`{each.name}`", _prose(each.description)] for each in contract.clauses]
    mistakes = [[f"It {_prose(each.name)}", _prose(each.remedy)] for each in contract.mistakes]
    return _page(
        [
            f"# {title}",
            f'`spec.check(function, contract="{name}")` calls the function as `{call}`.'
            f" It must return {_prose(returns)}.",
            _text(text),
            "## Clauses",
            render.table(["Clause", "Asks"], clauses),
            "## Mistakes that it names",
            render.table(["Mistake", "Remedy"], mistakes),
            _folded("Code", inspect.getsource(module)),
        ]
    )


def _text(docstring: str) -> str:
    """Indented paragraphs are formulas, and the rest is prose."""
    paragraphs = docstring.strip("\n").split("\n\n")
    return _page(mathml.display(part) if part[:1] == " " else _prose(part) for part in paragraphs)


def _prose(text: str) -> str:
    """One line of Markdown, with scripts raised and lowered, and claims' names linked."""

    def script(found: re.Match[str]) -> str:
        tag, inside = "sup" if found[2] == "^" else "sub", found[3]
        return f"{found[1]}<{tag}>{inside[1:-1] if inside[0] in '({' else inside}</{tag}>"

    pieces = re.split(r"(`[^`]*`)", render.escaped(" ".join(text.split())))
    pieces[::2] = [
        _NAME.sub(lambda name: _link(name[0]), _SCRIPT.sub(script, piece)) for piece in pieces[::2]
    ]
    return "".join(pieces)


def _hypothesis(name: str) -> str:
    for plain, typeset in _SYMBOLS.items():
        name = name.replace(plain, typeset)
    return _prose(re.sub(r"\bc_[rt]\b", lambda weight: "c_" + weight[0][-1].upper(), name))


def _file(module: str) -> str:
    return "-".join(module.split(".")[1:]) + ".md"


@cache
def _link(name: str) -> str:
    return f"[{name}](../spec/{_file(catalogue.find_claim(name).function.__module__)}#{name})"


def _links(names: Iterable[str]) -> str:
    return ", ".join(map(_link, names))


def _badge(label: Status | Grade | None) -> str:
    assert label is not None
    return f'<span class="badge {label.name.lower()}" title="{label.meaning}">{label}</span>'


def _block(kind: str, *parts: str) -> str:
    return _page([f'<div class="{kind}" markdown>', *parts, "</div>"])


def _folded(title: str, code: str) -> str:
    return f'??? quote "{title}"\n\n' + textwrap.indent(f"```python\n{code}\n```", "    ")


def _page(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))
