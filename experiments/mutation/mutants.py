"""Every mutant that mutmut's operators make of a module, and a random draw of them.

As in mutmut, only functions are mutated, and not their annotations. Unlike there, decorated
functions are included. Strings, `raise` and `assert` are left alone: they hold names and messages.
Nor is a string taken out of a call.
"""

from __future__ import annotations

import difflib
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import libcst as cst
import mutmut
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

VERSION = mutmut.__version__

_OPERATORS = [entry for entry in mutation_operators if not entry[1].startswith("string")]
_SKIPPED = (cst.Annotation, cst.Assert, cst.BaseString, cst.Decorator, cst.Raise)
_LAYOUT = (cst.BaseParenthesizableWhitespace, cst.Comma, cst.Dot, cst.TrailingWhitespace)


@dataclass(frozen=True)
class Mutant:
    """One node of a module's syntax tree, and what replaces it."""

    id: str
    """Depends on the function and the change, and so survives edits elsewhere."""
    module: str
    function: str
    line: int
    operator: str
    tree: cst.Module
    old: cst.CSTNode
    new: cst.CSTNode

    @cached_property
    def source(self) -> str:
        """The whole module, mutated."""
        return str(cst.ensure_type(self.tree.deep_replace(self.old, self.new), cst.Module).code)

    def about(self) -> dict[str, object]:
        """Where and what it is, with the lines that differ, as `old` and `new`."""
        before, after = (code.splitlines() for code in (self.tree.code, self.source))
        lines = list(difflib.unified_diff(before, after, n=0))[2:]
        names = "id", "module", "function", "line", "operator"
        return {name: getattr(self, name) for name in names} | {
            side: " ".join(line[1:].strip() for line in lines if line.startswith(sign))
            for side, sign in (("old", "-"), ("new", "+"))
        }


def mutants_of(package: Path, module: str) -> Iterator[Mutant]:
    """All of them, in the order of the source."""
    wrapper = MetadataWrapper(
        cst.parse_module((package / module).read_text("utf-8")), unsafe_skip_copy=True
    )
    tree, positions = wrapper.module, wrapper.resolve(PositionProvider)
    seen: Counter[str] = Counter()
    for function, node in _nodes(tree, "", inside=False):
        for kind, operator, mutate in _OPERATORS:
            for new in mutate(node) if isinstance(node, kind) else ():
                if _texts(new) < _texts(node):
                    continue
                change = "\n".join([module, function, *map(tree.code_for_node, (node, new))])
                seen[change] += 1
                name = digest(f"{change}\n{seen[change]}")[:10]
                line = positions[node].start.line
                yield Mutant(name, module, function, line, operator, tree, node, new)


def draw(mutants: Iterable[Mutant], count: int, seed: int) -> list[Mutant]:
    """A uniform sample without replacement. A larger `count` only adds to it."""
    return sorted(mutants, key=lambda mutant: digest(f"{seed} {mutant.id}"))[:count]


def _nodes(parent: cst.CSTNode, name: str, *, inside: bool) -> Iterator[tuple[str, cst.CSTNode]]:
    """The nodes that may be mutated, each with the name of its outermost function."""
    for node in parent.children:
        if isinstance(node, _SKIPPED + _LAYOUT):
            continue
        if inside:
            yield name, node
            yield from _nodes(node, name, inside=True)
        elif isinstance(node, cst.FunctionDef | cst.ClassDef):
            longer = f"{name}.{node.name.value}".removeprefix(".")
            yield from _nodes(node, longer, inside=isinstance(node, cst.FunctionDef))
        elif isinstance(node, cst.IndentedBlock):
            yield from _nodes(node, name, inside=False)


def _texts(node: cst.CSTNode) -> int:
    """How many of a call's arguments are literal strings."""
    arguments = node.args if isinstance(node, cst.Call) else ()
    return sum(isinstance(argument.value, cst.BaseString) for argument in arguments)


def digest(text: str) -> str:
    """SHA-256, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()
