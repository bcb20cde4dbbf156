"""A contract: how a function is called, and the claims that its answers must satisfy."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from worldlemma_spec.search import Judge

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Clause", "Contract"]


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
class Contract:
    """What one kind of function must do."""

    name: str
    signature: str
    """How the function is called and what it returns, on one line."""
    clauses: list[Clause] = field(default_factory=list)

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
            min_share: The least share of outcomes that must not be vacuous.
            strategies: One for each argument of the judge after the first, the `Subject`.
        """

        def decorate(judge: Judge) -> Judge:
            self.clauses.append(Clause(judge, strategies, pinned, effort, min_share))
            return judge

        return decorate
