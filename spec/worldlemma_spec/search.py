"""Properties: search for a case that violates a claim, and count the cases that test it."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from worldlemma_spec.outcome import Outcome

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["Tally", "for_all"]

Judge = Callable[..., Outcome | Iterable[Outcome]]


@dataclass
class Tally:
    """Counts, claim by claim, the cases seen, those that held, and those with a trivial bound."""

    seen: Counter[str] = field(default_factory=Counter)
    held: Counter[str] = field(default_factory=Counter)
    trivial: Counter[str] = field(default_factory=Counter)
    unmet: Counter[str] = field(default_factory=Counter)

    def record(self, outcomes: Outcome | Iterable[Outcome]) -> Outcome | None:
        """Count the outcomes of one case. Returns the first violation, if there is one."""
        for outcome in [outcomes] if isinstance(outcomes, Outcome) else outcomes:
            if outcome.violated:
                return outcome
            self.seen[outcome.claim] += 1
            self.held[outcome.claim] += outcome.holds
            self.trivial[outcome.claim] += outcome.trivial and not outcome.unmet
            self.unmet.update(outcome.unmet)
        return None

    def shortfall(self, min_share: float, min_useful: float = 0.0) -> str | None:
        """Why the cases so far are too vacuous to count as a pass; None if they are not."""
        if not self.seen:
            return "No outcome was judged."
        for name, seen in self.seen.items():
            met = self.held[name] + self.trivial[name]
            if met < max(1, min_share * seen):
                unmet = "; ".join(f"{text} ({count})" for text, count in self.unmet.items())
                return (
                    f"Only {met} of {seen} cases met the hypotheses of "
                    f"{name or 'the claim'}; {min_share:.0%} must. Unmet: {unmet or 'no entries'}."
                )
            if self.held[name] < max(1, min_useful * seen):
                return (
                    f"The bound of {name or 'the claim'} beat the trivial one in only "
                    f"{self.held[name]} of {seen} cases. Generate cases with smaller errors."
                )
        return None


def for_all(
    *,
    min_share: float = 0.5,
    min_useful: float = 0.0,
    effort: float = 1.0,
    **strategies: SearchStrategy[Any],
) -> Callable[[Judge], Callable[..., None]]:
    """Decorator: like Hypothesis's `given`, for a test that returns or yields outcomes.

    The test fails on a violated outcome, which Hypothesis shrinks. It also fails if, for any
    claim, less than `min_share` of the cases met the hypotheses, or no case beat the trivial
    bound.

    Args:
        min_share: The least share of outcomes that must meet the hypotheses.
        min_useful: The least share that must also beat the trivial bound.
        effort: Scales the number of cases that the active Hypothesis profile asks for.
        strategies: One for each generated argument. Other arguments are left to pytest.
    """
    from hypothesis import Phase, given, settings
    from hypothesis.strategies import fixed_dictionaries

    def decorate(judge: Judge) -> Callable[..., None]:
        def test(**fixtures: Any) -> None:
            tally = Tally()

            # The outcome says what failed. Hypothesis's explanation would take a minute more.
            @settings(
                max_examples=max(2, round(effort * settings().max_examples)),
                phases=[phase for phase in settings().phases if phase is not Phase.explain],
                database=None,
            )
            @given(fixed_dictionaries(strategies))
            def one_case(case: dict[str, Any]) -> None:
                if (violation := tally.record(judge(**fixtures, **case))) is not None:
                    raise AssertionError(str(violation))

            one_case()
            if shortfall := tally.shortfall(min_share, min_useful):
                raise AssertionError(shortfall)

        # No __wrapped__: pytest would unwrap it and take a generator for a yield test.
        for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(test, attribute, getattr(judge, attribute))
        parameters = inspect.signature(judge).parameters.values()
        left_to_pytest = inspect.Signature([p for p in parameters if p.name not in strategies])
        vars(test).update(vars(judge), __signature__=left_to_pytest)
        return test

    return decorate
