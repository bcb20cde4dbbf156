"""Judging an implementation against a contract, by a call or as pytest cases."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from worldlemma_spec.contract import Clause, Contract
from worldlemma_spec.contracts import find_contract
from worldlemma_spec.diagnosis import known_mistakes
from worldlemma_spec.failure import Failure, reason_for
from worldlemma_spec.search import Tally
from worldlemma_spec.subject import Breach, Subject, described

__all__ = ["Conformance", "check", "parametrize"]

_CASES = 40


@dataclass(frozen=True)
class Conformance:
    """The result of `check`. Print it for a report."""

    contract: str
    clauses: tuple[str, ...]
    """The clauses that were run."""
    held: int
    """How many outcomes held. Vacuous ones are not counted."""
    failures: tuple[Failure, ...]

    @property
    def passed(self) -> bool:
        return not self.failures

    def assert_passed(self) -> None:
        """Raise AssertionError with the report, unless every clause was met."""
        if not self.passed:
            raise AssertionError(str(self)) from self.failures[0].error

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        if self.passed:
            return f"{self.contract}: passed {len(self.clauses)} clauses ({self.held} outcomes)"
        heading = f"{self.contract}: failed {len(self.failures)} of {len(self.clauses)} clauses run"
        return "\n\n".join([heading, *map(str, self.failures)])


def check(
    function: Callable[..., Any],
    *,
    contract: str | Contract,
    clauses: Sequence[str] | None = None,
    cases: int = _CASES,
    seed: int = 0,
    shrink: bool = True,
    fail_fast: bool = False,
) -> Conformance:
    """Judge `function` against a contract. Whatever it does wrong is reported, not raised.

    Args:
        function: Called as the contract's signature says, with NumPy arrays.
        contract: One of `contract_names()`, or a `Contract` of your own.
        clauses: The names of the clauses to run; all of them by default.
        cases: About how many cases to generate for each clause.
        seed: The same seed gives the same cases.
        shrink: Whether to reduce a failing case to a minimal one, which takes more calls.
        fail_fast: Whether to stop at the first clause that fails.

    Raises:
        ValueError: If the contract or a clause is unknown, or `function` cannot be called.
    """
    terms = contract if isinstance(contract, Contract) else find_contract(contract)
    if not callable(function):
        raise ValueError(f"Got {described(function)}. Pass a function like {terms.signature}.")
    if cases < 1:
        raise ValueError(f"cases is {cases}. Ask for at least 1.")
    known = {clause.name: clause for clause in terms.clauses}
    names = list(known if clauses is None else clauses)
    if not names or not set(names) <= set(known):
        raise ValueError(f"Cannot run the clauses {clauses!r}. Choose from: {', '.join(known)}.")

    ran, held, failures = [], 0, []
    for name in names:
        tally, clause = Tally(), known[name]
        failure = _search(function, clause, tally, cases, seed, shrink)
        ran.append(name)
        held += tally.held.total()
        if failure:
            if failure.outcome is not None:
                named = known_mistakes(function, terms, clause, failure.inputs, failure.calls)
                failure = replace(failure, mistakes=named)
            failures.append(replace(failure, requirement=clause.description))
            if fail_fast:
                break
    return Conformance(terms.name, tuple(ran), held, tuple(failures))


def parametrize(function: Callable[..., Any], *, contract: str | Contract, **options: Any) -> Any:
    """A pytest decorator that makes one test of each clause. Options are those of `check`.

    @parametrize(my_estimator, contract="total_correlation")
    def test_my_estimator(clause):
        clause()
    """
    import pytest

    terms = contract if isinstance(contract, Contract) else find_contract(contract)

    def runner(name: str) -> Callable[[], None]:
        return lambda: check(function, contract=terms, clauses=[name], **options).assert_passed()

    names = options.pop("clauses", None) or [clause.name for clause in terms.clauses]
    runners = [pytest.param(runner(name), id=f"{terms.name}-{name}") for name in names]
    return pytest.mark.parametrize("clause", runners)


class _Found(Exception):
    """Tells Hypothesis that the case in hand fails."""


def _judge(
    function: Callable[..., Any], clause: Clause, tally: Tally, case: Mapping[str, Any]
) -> Failure | None:
    subject = Subject(function)
    try:
        violation = tally.record(clause.judge(subject, **case))
    except Breach as breach:
        return Failure(clause.name, f"The function {breach}", case, error=breach.__cause__)
    if violation is None:
        return None
    return Failure(clause.name, reason_for(violation), case, violation, calls=subject.calls)


def _search(
    function: Callable[..., Any], clause: Clause, tally: Tally, cases: int, seed: int, shrink: bool
) -> Failure | None:
    """The clause's smallest failure: among generated cases first, since those can shrink."""
    import hypothesis
    from hypothesis import HealthCheck, Phase, Verbosity, strategies

    found: list[Failure] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=max(2, round(clause.effort * cases)),
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(strategies.fixed_dictionaries(dict(clause.strategies)))
    def one_case(case: dict[str, Any]) -> None:
        if failure := _judge(function, clause, tally, case):
            found.append(failure)
            raise _Found

    if clause.strategies:
        try:
            one_case()
        except (_Found, hypothesis.errors.Flaky):  # Flaky: the function's answers vary
            if not found:
                raise
            return found[-1]  # Hypothesis replays the smallest case last
    for case in clause.pinned:
        if failure := _judge(function, clause, tally, case):
            return failure
    shortfall = tally.shortfall(clause.min_share)
    return Failure(clause.name, shortfall, {}) if shortfall else None
