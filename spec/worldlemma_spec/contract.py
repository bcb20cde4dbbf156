"""A contract: how a function is called, what its answers must satisfy, and how it goes wrong."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from worldlemma_spec.outcome import Array
from worldlemma_spec.search import Judge

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Clause", "Contract", "Fields", "Mistake", "within"]

Fields = Mapping[str, Array]
"""One answer, as a clause read it: each field by its name, or the whole under ""."""
Likeness = Callable[[Fields, Fields], bool]
F = TypeVar("F", bound=Callable[..., Any])


def within(tol: float, rtol: float = 0.0) -> Likeness:
    """Two answers are alike if every entry of the first is this close to the second's."""
    return lambda yours, other: all(
        np.shape(other[name]) == array.shape and np.allclose(array, other[name], rtol, tol)
        for name, array in yours.items()
    )


@dataclass(frozen=True)
class Clause:
    """One requirement: `judge(subject, **case)` returns or yields outcomes."""

    judge: Judge
    strategies: Mapping[str, SearchStrategy[Any]]
    pinned: Sequence[Mapping[str, Any]]
    effort: float
    min_share: float

    @property
    def name(self) -> str:
        return self.judge.__name__

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self.judge) or "").partition("\n\n")[0].split())


@dataclass(frozen=True)
class Mistake:
    """A way in which this kind of function is known to go wrong."""

    name: str
    """What the function does, such as "treats truncation as termination"."""
    function: Callable[..., Any]
    """A function that makes the mistake. If it yields, it makes any one of the answers yielded."""

    @property
    def remedy(self) -> str:
        return " ".join((inspect.getdoc(self.function) or "").split())


@dataclass(frozen=True)
class Contract:
    """What one kind of function must do."""

    name: str
    signature: str
    """How the function is called and what it returns, on one line."""
    clauses: list[Clause] = field(default_factory=list)
    mistakes: list[Mistake] = field(default_factory=list)
    alike: Likeness = field(default=within(1e-4, 1e-4), kw_only=True)
    """Whether an answer is so close to a mistake's that the mistake should be named."""

    def clause(
        self,
        *,
        pinned: Sequence[Mapping[str, Any]] = (),
        effort: float = 1.0,
        min_share: float = 0.5,
        **strategies: SearchStrategy[Any],
    ) -> Callable[[Judge], Judge]:
        """Decorator: add a clause, judged on generated cases and then on the pinned ones.

        Args:
            pinned: Cases that are always tried, such as tight instances.
            effort: Scales the number of generated cases.
            min_share: The least share of outcomes that must meet the hypotheses.
            strategies: One for each argument of the judge after the first, the `Subject`.
        """

        def decorate(judge: Judge) -> Judge:
            self.clauses.append(Clause(judge, strategies, pinned, effort, min_share))
            return judge

        return decorate

    def mistake(self, name: str) -> Callable[[F], F]:
        """Decorator: add a wrong function, whose docstring says how to put it right.

        A failure names it if the function under test gives the same answers, on the failing case
        and on the clause's pinned cases.
        """

        def decorate(function: F) -> F:
            self.mistakes.append(Mistake(name, function))
            return function

        return decorate
