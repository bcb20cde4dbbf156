"""A claim is a function from one case to an `Outcome`. Its docstring is the statement."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache, cached_property, wraps
from typing import Any, Generic, Literal, ParamSpec

from worldlemma_spec.outcome import Outcome

__all__ = ["Against", "Claim", "Evidence", "Grade", "Status", "claim", "uncheckable"]

P = ParamSpec("P")
Instance = Callable[[], Outcome]
Kind = Literal["counterexample", "tight", "example", "proof"]


class Status(StrEnum):
    """How a claim stands to the paper that it comes from."""

    AS_PRINTED = "as printed"
    REPAIRED = "repaired"
    REFUTED = "refuted"
    ASYMPTOTIC = "asymptotic"
    PREMISE = "premise"

    @property
    def meaning(self) -> str:
        return {
            Status.AS_PRINTED: "True as the paper states it.",
            Status.REPAIRED: "True as restated here: a correction, or a sharper form.",
            Status.REFUTED: "False as the paper states it. A counterexample runs.",
            Status.ASYMPTOTIC: "A rate or a limit. It has a finite check, or says why not.",
            Status.PREMISE: "Assumed by the paper. True of some cases and false of others.",
        }[self]


class Grade(StrEnum):
    """How serious a refuted claim's fault is."""

    FALSE_RESULT = "false result"
    MISSING_HYPOTHESIS = "missing hypothesis"
    SLIP = "slip"

    @property
    def meaning(self) -> str:
        return {
            Grade.FALSE_RESULT: "The conclusion has to change: no natural condition saves it.",
            Grade.MISSING_HYPOTHESIS: "True once a condition that the statement omits is added.",
            Grade.SLIP: "A wrong symbol, factor or line, whose intended form is clear.",
        }[self]


class Against(StrEnum):
    """The most that the project's properties check a claim against."""

    TRAINED = "a trained model"
    SHIPPED = "shipped code"
    SPEC = "the spec alone"


@dataclass(frozen=True)
class Evidence:
    """A fixed case, or a symbolic proof, attached to a claim."""

    kind: Kind
    run: Instance
    scope: str = ""
    """For a proof: how much of the claim it covers."""

    @property
    def label(self) -> str:
        return f"Proved by sympy, {self.scope}" if self.kind == "proof" else self.kind.capitalize()

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self.run) or "").split())

    def verify(self) -> Outcome:
        """Run it, and raise AssertionError unless the outcome is what its kind promises."""
        outcome = self.run()
        if self.kind == "counterexample":
            if not outcome.violated or any(side != side for side in outcome.worst()):
                raise AssertionError(f"{self.name} is no counterexample: {outcome}")
        elif self.kind == "tight":
            outcome.assert_tight()
        else:
            outcome.assert_holds()
        return outcome


@dataclass(eq=False, repr=False)
class Claim(Generic[P]):
    """A named statement. Call it on a case to get an `Outcome`."""

    name: str
    source: str
    """Where the paper states it, such as "Lemma A.4"."""
    status: Status
    function: Callable[P, Outcome]
    repair: str | None = None
    """For a refuted claim, the name of the claim to use instead."""
    grade: Grade | None = None
    """For a refuted claim, how serious the fault is."""
    uses: tuple[str, ...] = ()
    """The names of the claims that its proof rests on: the paper's proof, or the repair's."""
    against: Against = Against.SPEC
    checkable: bool = True
    evidence: list[Evidence] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.__doc__ = inspect.getdoc(self.function)
        if not self.__doc__:
            raise ValueError(f"{self.name} needs a docstring: it is the statement.")
        if self.status is Status.REFUTED and not self.repair:
            raise ValueError(f"{self.name} is refuted, so it must name its repair.")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Outcome:
        return replace(self.function(*args, **kwargs), claim=self.name)

    def __repr__(self) -> str:
        return f"<claim {self.name}: {self.status}>"

    def counterexample(self, instance: Instance) -> Instance:
        """Decorator: a case that meets the hypotheses and violates the claim."""
        return self._attach("counterexample", instance)

    def tight(self, instance: Instance) -> Instance:
        """Decorator: a case where the two sides are equal and not zero."""
        return self._attach("tight", instance)

    def example(self, instance: Instance) -> Instance:
        """Decorator: a case where the claim holds."""
        return self._attach("example", instance)

    def proof(self, scope: str) -> Callable[[Instance], Instance]:
        """Decorator: a function that returns `identities(...)`. `scope` says what they cover."""
        return lambda instance: self._attach("proof", instance, scope)

    def _attach(self, kind: Kind, instance: Instance, scope: str = "") -> Instance:
        self.evidence.append(Evidence(kind, instance, scope))
        return instance

    @property
    def paper(self) -> str:
        """The first part of the name: "audit" or "csr"."""
        return self.name.partition(".")[0]

    @property
    def checked_against(self) -> str:
        """`against` in words, or "nothing" for a claim with no finite check."""
        return str(self.against) if self.checkable else "nothing"

    @property
    def title(self) -> str:
        """The statement's first paragraph, on one line."""
        return " ".join(str(self.__doc__).partition("\n\n")[0].split())

    @property
    def statement(self) -> str:
        """The rest of the statement: the formula, and what to know about it."""
        return str(self.__doc__).partition("\n\n")[2]

    @property
    def hypotheses(self) -> list[str]:
        """The hypotheses, by the names that the function gives them."""
        names = []
        for given in self._arguments("hypotheses"):
            if not isinstance(given, ast.Dict):
                names.append(ast.unparse(given))
                continue
            for key, value in zip(given.keys, given.values, strict=True):
                named = isinstance(key, ast.Constant)
                names.append(ast.literal_eval(key) if key and named else ast.unparse(key or value))
        return list(dict.fromkeys(names))

    @property
    def sides(self) -> tuple[str, str, str] | None:
        """The left side, the relation and the right side, as code."""
        lhs, relation, rhs = (self._arguments(name) for name in ("lhs", "relation", "rhs"))
        if not (self.checkable and lhs and rhs):
            return None
        sign = ast.literal_eval(relation[-1]) if relation else "<="
        return ast.unparse(lhs[-1]), sign, ast.unparse(rhs[-1])

    @property
    def code(self) -> str:
        """The function, without its decorator and docstring."""
        lines, definition = self._definition
        docstring = definition.body[0]
        signature = lines[definition.lineno - 1 : docstring.lineno - 1]
        return textwrap.dedent(
            "".join(signature + lines[docstring.end_lineno : definition.end_lineno])
        ).rstrip()

    @cached_property
    def _definition(self) -> tuple[list[str], ast.FunctionDef]:
        lines, start = inspect.findsource(inspect.unwrap(self.function))
        return lines, _definitions("".join(lines))[start + 1]

    @cached_property
    def _keywords(self) -> list[ast.keyword]:
        found = (node for node in ast.walk(self._definition[1]) if isinstance(node, ast.keyword))
        return sorted(found, key=lambda node: node.lineno)

    def _arguments(self, keyword: str) -> list[ast.expr]:
        return [node.value for node in self._keywords if node.arg == keyword]


@cache
def _definitions(source: str) -> dict[int, ast.FunctionDef]:
    """A module's functions by first line, decorators included. One parse serves all its claims."""
    found, statements = {}, ast.parse(source).body
    while statements:
        statement = statements.pop()
        statements += getattr(statement, "body", [])
        if isinstance(statement, ast.FunctionDef):
            decorators = statement.decorator_list
            found[decorators[0].lineno if decorators else statement.lineno] = statement
    return found


def claim(
    name: str,
    *,
    source: str,
    status: Status,
    repair: str | None = None,
    grade: Grade | None = None,
    uses: tuple[str, ...] = (),
    against: Against = Against.SPEC,
) -> Callable[[Callable[P, Outcome]], Claim[P]]:
    """Decorator: make a claim of a function that returns an `Outcome`."""
    return lambda function: Claim(name, source, status, function, repair, grade, uses, against)


def uncheckable(
    name: str, *, source: str, status: Status, uses: tuple[str, ...] = ()
) -> Callable[[Callable[[], Any]], Claim[[]]]:
    """Decorator: a claim with no finite check. The function is only a docstring saying why.

    Calling the claim gives a vacuous outcome, so it can never count as a pass.
    """

    def decorate(statement: Callable[[], Any]) -> Claim[[]]:
        @wraps(statement)
        def function() -> Outcome:
            return Outcome(hypotheses={"a finite check": False}, lhs=(), rhs=())

        return Claim(name, source, status, function, uses=uses, checkable=False)

    return decorate
