"""Typesetting the spec's plain-text formulas as MathML, so that each is written only once.

    x_a, x_{a+b}, x^a, x^(a+b)    scripts, as are Unicode's own and the * of V*
    a / b                         a fraction, of the terms on either side; a/b stays on the line
    √x, √(x + y)                  a root
    |x|, ‖x‖, p(x | y)            bars with no space inside are brackets
    three spaces or more          start another part of the line, such as a condition

Two letters in a row are a product, such as Jv, unless they spell a word. Longer words are upright.
"""

from __future__ import annotations

import html
import re
import unicodedata
from dataclasses import dataclass

__all__ = ["display", "inline"]

_SHORT_WORDS = "an as at be by if in is it no of on or so to up Eq TC KL TV PR ln sg tr"
_QUANTITIES = (
    "max min sup argmin lim log ln exp sin cos det tr cond diam clip round sign mean symlog symexp "
    "sg Var Cov res gap defect risk power exponent constant slack terminated truncated free loss"
)
_LIMITS = ("max", "min", "sup", "argmin", "lim", "Σ", "Π")
_LARGE = {"Σ": "∑", "Π": "∏", "∫": "∫"}
_ACCENTS = {"\u0302": "^", "\u0303": "~", "\u0304": "¯", "\u0307": "˙"}
_RAISED, _LOWERED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿᵀᴸᵗᵏᵐ", "₀₁₂₃₄₅₆₇₈₉₊₋"
_OPERATORS = {sign: sign for sign in "=<>≤≥≲≈→⇒∈+−±,;:|‖"} | {"~": "∼"}
_OPENERS, _CLOSERS, _BARS = "([{⌈⌊", ")]}⌉⌋", "|‖"
_RIGID = 'stretchy="false"'
_WORD = re.compile(r"[A-Za-z](?:[A-Za-z'\u0308]|-(?=[a-z]))+\.?(?![\u0300-\u0307])|-[a-z]+")
_ARTICLE = re.compile(r"a(?= (?:[a-z]{3}|\d))")
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-\d+)?%?|[½¼]")


@dataclass
class _Node:
    kind: str
    """One of atom, name, word, operator, dot, bar (of a fraction) and space."""
    xml: str = ""
    text: str = ""
    bare: str | None = None
    """For a group in round brackets or braces: its inside."""


def display(paragraph: str) -> str:
    """An indented paragraph of formulas, as HTML. A line that opens with ≤ continues the last."""
    lines = re.sub(r"\n\s+≤", " ≤", paragraph).splitlines()
    rows = ("".join(map(_math, re.split(r"\s{3,}", line.strip()))) for line in lines)
    return "".join(f'<div class="formula">{row}</div>' for row in rows)


def inline(formula: str) -> str:
    """One short formula, for a line of text."""
    return f"<math>{_Parser(formula, flat=True).whole()}</math>"


def _math(formula: str) -> str:
    return f'<math displaystyle="true">{_Parser(formula).whole()}</math>'


def _tag(name: str, text: str, attributes: str = "") -> str:
    """Markdown's own signs become entities, since the result is embedded in Markdown."""
    safe = re.sub(r"[*_|\[\]{}^~]", lambda sign: f"&#{ord(sign[0])};", html.escape(text))
    return f"<{name}{attributes and ' ' + attributes}>{safe}</{name}>"


class _Parser:
    def __init__(self, formula: str, *, flat: bool = False) -> None:
        self.text, self.at, self.flat = unicodedata.normalize("NFD", formula), 0, flat

    def whole(self) -> str:
        xml = self.sequence("")
        if self.at < len(self.text):
            raise ValueError(f"A bracket closes nothing in: {self.text}")
        return xml

    def peek(self, offset: int = 0) -> str:
        return self.text[self.at + offset : self.at + offset + 1] or "\0"

    def take(self, pattern: str | re.Pattern[str]) -> str:
        found = re.compile(pattern).match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found[0] if found else ""

    def sequence(self, opener: str) -> str:
        """Everything up to the bracket that closes `opener`."""
        nodes: list[_Node] = []
        while self.peek() not in _CLOSERS + "\0":
            if self.peek() == opener and opener in _BARS and self.peek(-1) != " ":
                break
            nodes.append(self.scripted(self.item()))
        return _joined(_with_fractions(nodes))

    def item(self) -> _Node:
        if not self.flat and self.take(" / "):
            return _Node("bar")
        if self.take(" +"):
            return _Node("space")
        sign = self.peek()
        if sign in _OPENERS or (sign in _BARS and self.peek(1) != " "):
            return self.group()
        if number := self.take(_NUMBER):
            return _Node("atom", _tag("mn", number))
        if word := self.word():
            is_name = word in _QUANTITIES.split() or word.isupper()
            xml = _tag("mi" if is_name else "mtext", unicodedata.normalize("NFC", word))
            return _Node("name" if is_name else "word", xml, word)
        self.at += 1
        if sign == "√":
            return self.root()
        if sign in _OPERATORS:
            room = ' lspace="0.25em" rspace="0.25em"' if sign in "‖:⇒" else ""
            return _Node("operator", _tag("mo", _OPERATORS[sign], _RIGID + room), sign)
        if sign in _LARGE:
            return _Node("atom", _tag("mo", _LARGE[sign], 'lspace="0"'), sign)
        if sign == "·":
            return _Node("dot", _tag("mo", "⋅"))
        xml = _tag("mi", sign)
        while accent := _ACCENTS.get(self.peek()):
            self.at += 1
            xml = f'<mover accent="true">{xml}{_tag("mo", accent, _RIGID)}</mover>'
        if prime := self.take("[′″]"):  # the glyph is raised already
            xml = f"<mrow>{xml}{_tag('mi', prime)}</mrow>"
        return _Node("atom", xml)

    def word(self) -> str:
        found = _WORD.match(self.text, self.at)
        word = found[0] if found else ""
        word = word if word == "Eq." else word.rstrip(".")
        if len(word) > 2 or (word and word in _SHORT_WORDS.split()):
            self.at += len(word)
            return word
        return self.take(_ARTICLE) if self.peek(-1) in " \0" or not self.at else ""

    def group(self) -> _Node:
        opener = self.take(".")
        inside = self.sequence(opener)
        closer = self.take(".")
        if not closer:
            raise ValueError(f"{opener} is never closed in: {self.text}")
        tall = "<mfrac" in inside or "<munder" in inside
        fence = f'stretchy="{str(tall).lower()}" lspace="0" rspace="0"'
        xml = f"<mrow>{_tag('mo', opener, fence)}{inside}{_tag('mo', closer, fence)}</mrow>"
        return _Node("atom", xml, closer, inside if opener in "([{" else None)

    def root(self) -> _Node:
        under = self.scripted(self.item())
        if under.kind == "name" and self.peek() == "(":
            under = _Node("atom", under.xml + self.group().xml)
        return _Node("atom", f"<msqrt><mrow>{under.bare or under.xml}</mrow></msqrt>")

    def scripted(self, base: _Node) -> _Node:
        """The node, with any scripts that follow it."""
        if base.kind in ("space", "bar", "operator", "dot"):
            return base
        below = _tag("mi", "∞") if base.text in ("|", "‖") and self.take("∞") else ""
        above = ""
        while True:
            if self.take("_"):
                below += self.script()
            elif self.take(r"\^"):
                above += self.script()
            elif small := self.take(f"[{_LOWERED}]+"):
                below += _Parser(unicodedata.normalize("NFKC", small)).whole()
            elif small := self.take(f"[{_RAISED}]+"):
                above += _Parser(unicodedata.normalize("NFKC", small)).whole()
            elif self.take(r"\*"):
                above += _tag("mo", "∗", 'lspace="0" rspace="0"')
            else:
                break
        if not (below or above):
            return base
        stacked = base.text in _LIMITS and not above and not self.flat
        tag = "munder" if stacked else "m" + "sub" * bool(below) + "sup" * bool(above)
        scripts = "".join(f"<mrow>{script}</mrow>" for script in (below, above) if script)
        kind = "name" if base.text in _LIMITS else "atom"
        return _Node(kind, f"<{tag}>{base.xml}{scripts}</{tag}>", base.text)

    def script(self) -> str:
        flat, self.flat = self.flat, True
        if self.peek() in "({":
            xml = self.group().bare or ""
        else:
            xml = _Parser(self.take(f"−?(?:[A-Za-z]+|.)[{_LOWERED}′]*"), flat=True).whole()
        self.flat = flat
        return xml


def _with_fractions(nodes: list[_Node]) -> list[_Node]:
    """Each bar takes the terms on either side. Between words it stays a slash."""

    def ends_a_term(node: _Node) -> bool:
        return node.kind in ("operator", "word", "bar") or node.text == "sup"

    while bars := [index for index, node in enumerate(nodes) if node.kind == "bar"]:
        start, stop = (bar := bars[0]), bar + 1
        while start and not ends_a_term(nodes[start - 1]):
            start -= 1
        while stop < len(nodes) and not ends_a_term(nodes[stop]) and nodes[stop].kind != "dot":
            stop += 1
        sides = [_trimmed(side) for side in (nodes[start:bar], nodes[bar + 1 : stop])]
        if not all(sides):
            nodes[bar] = _Node("operator", _tag("mo", "/"))
            continue
        rows = (
            side[0].bare if len(side) == 1 and side[0].bare else _joined(side) for side in sides
        )
        fraction = _Node("atom", f"<mfrac>{''.join(f'<mrow>{row}</mrow>' for row in rows)}</mfrac>")
        nodes[start:stop] = [_Node("space"), fraction, _Node("space")]
    return nodes


def _trimmed(nodes: list[_Node]) -> list[_Node]:
    kept = [index for index, node in enumerate(nodes) if node.kind != "space"]
    return nodes[kept[0] : kept[-1] + 1] if kept else []


def _joined(nodes: list[_Node]) -> str:
    """Operators bring their own space. Words get a full one, names a thin one, symbols a hair."""
    nodes, parts = _trimmed(nodes), []
    for index, node in enumerate(nodes):
        if node.kind == "space":
            beside = {nodes[index - 1].kind, nodes[index + 1].kind}
            if nodes[index - 1].text == "," and "word" in beside:
                parts.append('<mspace width="0.13em"></mspace>')
            elif not beside & {"operator", "dot"}:
                width = 0.3 if "word" in beside else 0.17 if "name" in beside else 0.08
                parts.append(f'<mspace width="{width}em"></mspace>')
        elif node.text == "−" and (not index or _trimmed(nodes[:index])[-1].kind == "operator"):
            parts.append(_tag("mo", "−", 'lspace="0" rspace="0"'))
        else:
            parts.append(node.xml)
    return "".join(parts)
