"""Recognising a known mistake by the answers that it gives.

A shrunk case is so simple that many mistakes agree on it. So a mistake is named only if it also
matches on the clause's pinned cases, whose numbers are chosen to tell mistakes apart.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from worldlemma_spec.contract import Clause, Contract, Mistake
from worldlemma_spec.search import Tally
from worldlemma_spec.subject import Breach, Call, Subject

__all__ = ["known_mistakes"]


def known_mistakes(
    function: Callable[..., Any],
    contract: Contract,
    clause: Clause,
    case: Mapping[str, Any],
    calls: Sequence[Call],
) -> tuple[Mistake, ...]:
    """The mistakes that answer as `function` does, and fail `case`, on which it had `calls`."""
    suspects = []
    for mistake in contract.mistakes:
        answers = _matching_answers(mistake, contract, calls)
        if answers and _violates(clause, case, answers):
            suspects.append(mistake)
    for pinned in clause.pinned:
        if suspects and pinned is not case:
            subject = Subject(function)
            try:
                Tally().record(clause.judge(subject, **pinned))
            except Breach:  # no known mistake does that
                return ()
            suspects = [m for m in suspects if _matching_answers(m, contract, subject.calls)]
    return tuple(suspects)


def _matching_answers(mistake: Mistake, contract: Contract, calls: Iterable[Call]) -> list[Any]:
    """For each call, the mistake's answer that is like the function's. Empty if one has none."""
    answers = []
    for call in calls:
        matches = (
            answer
            for answer in _answers(mistake, call)
            if contract.alike(
                call.read, {k: np.asarray(answer[k] if k else answer) for k in call.read}
            )
        )
        with np.errstate(all="ignore"):
            answers.append(next(matches, None))
        if answers[-1] is None:
            return []
    return answers


def _answers(mistake: Mistake, call: Call) -> Iterator[Any]:
    with suppress(ArithmeticError):  # a wrong method need not converge
        given = mistake.function(*call.args, **call.kwargs)
        yield from given if inspect.isgenerator(given) else [given]


def _violates(clause: Clause, case: Mapping[str, Any], answers: Iterable[Any]) -> bool:
    """Whether these answers fail the clause. A mistake that is right here explains nothing."""
    remaining = iter(answers)
    try:
        outcomes = clause.judge(Subject(lambda *_, **__: next(remaining)), **case)
        return Tally().record(outcomes) is not None
    except Breach:
        return False
