"""What happens when a claim meets one case: it holds, is violated, or says nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["Array", "Outcome", "Verdict", "identities"]

Array = NDArray[np.float64]


class Verdict(StrEnum):
    """The three outcomes. Only the first is a pass."""

    HOLDS = "holds"
    VIOLATED = "violated"
    VACUOUS = "vacuous"


@dataclass(frozen=True, kw_only=True, eq=False)
class Outcome:
    """If the hypotheses are met, then `lhs <= rhs` (or `lhs == rhs`) in every entry.

    The sides broadcast, and may differ by `tol + rtol * |rhs|`. NaN on either side is a
    violation. With an unmet hypothesis, no entry to compare, or a bound that is no better than the
    trivial one, the outcome is vacuous.

    >>> print(Outcome(lhs=[1, 3], rhs=2))
    violated: 3 <= 2 is false at index (1,)
    """

    lhs: ArrayLike
    rhs: ArrayLike
    relation: Literal["<=", "=="] = "<="
    hypotheses: Mapping[str, bool | np.bool_] = field(default_factory=dict)
    tol: float = 1e-12
    rtol: float = 1e-9
    """The defaults allow for float64 round-off and nothing else."""
    trivial_rhs: ArrayLike | None = None
    trivial_lhs: ArrayLike | None = None
    """An upper bound, or a lower one, that needs no theorem. The claim's own must beat it."""
    note: str = ""
    claim: str = ""
    """The name of the claim that was judged. `Claim` fills it in."""
    quantity: str = ""
    yours: Literal["lhs", "rhs"] = "lhs"
    """In a contract: what of the function's answer is judged, and the side that holds it."""

    def __post_init__(self) -> None:
        if self.relation not in ("<=", "=="):
            raise ValueError(
                f"The relation is {self.relation!r}. Use <= or ==, and swap the sides."
            )

    def about(self, quantity: str, *, yours: Literal["lhs", "rhs"] = "lhs") -> Outcome:
        """The same outcome, with the side that comes from the function under test named."""
        return replace(self, quantity=quantity, yours=yours)

    @property
    def unmet(self) -> list[str]:
        """The hypotheses that this case does not meet."""
        return [name for name, met in self.hypotheses.items() if not met]

    @property
    def verdict(self) -> Verdict:
        if self.unmet or self._sides()[0].size == 0:
            return Verdict.VACUOUS
        if not np.all(self._excess(self.relation) <= 0):
            return Verdict.VIOLATED
        return Verdict.VACUOUS if self.trivial else Verdict.HOLDS

    @property
    def trivial(self) -> bool:
        """The bound beats the trivial one in no entry, and is not attained, which nothing beats."""
        if self.relation == "==" or (self.trivial_rhs is None and self.trivial_lhs is None):
            return False
        lhs, rhs = self._sides()
        if self.trivial_rhs is None:
            gain = lhs - np.asarray(self.trivial_lhs)
        else:
            gain = np.asarray(self.trivial_rhs) - rhs
        return not (np.any(gain > self._allowed()) or self._attained())

    @property
    def holds(self) -> bool:
        return self.verdict is Verdict.HOLDS

    @property
    def violated(self) -> bool:
        return self.verdict is Verdict.VIOLATED

    @property
    def vacuous(self) -> bool:
        return self.verdict is Verdict.VACUOUS

    @property
    def tight(self) -> bool:
        """It holds, with equality in some entry. 0 = 0 does not count: it pins no constant."""
        return self.holds and self._attained()

    def worst(self) -> tuple[float, float]:
        """Both sides at the entry that is furthest from holding, or closest to failing."""
        lhs, rhs = self._sides()
        index = self.worst_index()
        return float(lhs[index]) + 0.0, float(rhs[index]) + 0.0  # adding turns −0 into 0

    def worst_index(self) -> tuple[int, ...]:
        """Where that entry is."""
        excess = self._excess(self.relation)
        telling = (excess > 0) | (np.abs(self._sides()[1]) > self.tol)  # 0 <= 0 tells nothing
        excess = np.where(telling, excess, -np.inf) if telling.any() else excess
        return tuple(int(i) for i in np.unravel_index(np.argmax(excess), excess.shape))

    def tolerance(self) -> float:
        """By how much that entry may miss."""
        return float(self._allowed()[self.worst_index()])

    def assert_holds(self) -> None:
        """Raise AssertionError unless it holds. A vacuous outcome raises too."""
        if not self.holds:
            raise AssertionError(str(self))

    def assert_tight(self) -> None:
        """Raise AssertionError unless it holds with equality somewhere."""
        if not self.tight:
            raise AssertionError(f"not tight: {self}")

    def __bool__(self) -> bool:
        return self.holds

    def __str__(self) -> str:
        if self.unmet or self._sides()[0].size == 0:
            detail = "needs " + "; ".join(self.unmet) if self.unmet else "nothing to compare"
        else:
            lhs, rhs = self.worst()
            index = self.worst_index()
            detail = f"{lhs:.10g} {self.relation} {rhs:.10g}"
            detail += " is false" if self.violated else ""
            detail += f" at index {index}" if index else ""
            detail += " is no better than the trivial bound" if self.vacuous else ""
        note = f" ({self.note})" if self.note else ""
        return f"{self.claim} {self.verdict}: {detail}{note}".lstrip()

    def _sides(self) -> tuple[Array, Array]:
        lhs, rhs = np.broadcast_arrays(np.asarray(self.lhs, float), np.asarray(self.rhs, float))
        return lhs, rhs

    def _excess(self, relation: str) -> Array:
        """By how much each entry misses the relation; infinite for NaN."""
        lhs, rhs = self._sides()
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.where(lhs == rhs, 0.0, lhs - rhs)
        miss = np.abs(difference) if relation == "==" else difference
        return np.where(np.isnan(miss), np.inf, miss - self._allowed())

    def _attained(self) -> bool:
        rhs = self._sides()[1]
        return bool(np.any(np.isfinite(rhs) & (np.abs(rhs) > self.tol) & (self._excess("==") <= 0)))

    def _allowed(self) -> Array:
        rhs = self._sides()[1]
        return np.asarray(self.tol + self.rtol * np.where(np.isfinite(rhs), np.abs(rhs), 0.0))


def identities(steps: Mapping[str, tuple[Any, Any]]) -> Outcome:
    """A symbolic proof: it holds if sympy reduces the two sides of each named step to one."""
    import sympy

    def proved(left: Any, right: Any) -> bool:
        difference = sympy.simplify(left - right)
        return bool(difference.is_zero_matrix if difference.is_Matrix else difference == 0)

    unproved = [name for name, sides in steps.items() if not proved(*sides)]
    return Outcome(
        hypotheses={"at least one step": bool(steps)},
        lhs=len(steps) - len(unproved),
        relation="==",
        rhs=len(steps),
        note="not proved: " + "; ".join(unproved) if unproved else "steps proved by sympy",
    )
