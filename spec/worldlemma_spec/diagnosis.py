"""Recognising a known mistake by the answers that it gives.

A shrunk case is so simple that many mistakes agree on it. So a mistake is named only if it also
matches on the clause's pinned cases, whose numbers are chosen to tell mistakes apart.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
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
        if answers is not None and _violates(clause, case, answers):
            suspects.append(mistake)
    for pinned in clause.pinned:
        if suspects and pinned is not case:
            further = _calls_on(function, clause, pinned)
            suspects = [m for m in suspects if _matching_answers(m, contract, further) is not None]
    return tuple(suspects)


def _calls_on(function: Callable[..., Any], clause: Clause, case: Mapping[str, Any]) -> list[Call]:
    subject = Subject(function)
    with suppress(Breach):
        Tally().record(clause.judge(subject, **case))
    return subject.calls


def _matching_answers(
    mistake: Mistake, contract: Contract, calls: Iterable[Call]
) -> list[Any] | None:
    """For each call, the mistake's answer that is like the function's; None if one lacks it."""
    answers = []
    for call in calls:
        with np.errstate(all="ignore"):
            given = mistake.function(*call.args, **call.kwargs)
            for answer in given if inspect.isgenerator(given) else [given]:
                fields = {name: np.asarray(answer[name] if name else answer) for name in call.read}
                if contract.alike(call.read, fields):
                    answers.append(answer)
                    break
            else:
                return None
    return answers


def _violates(clause: Clause, case: Mapping[str, Any], answers: Iterable[Any]) -> bool:
    """Whether these answers fail the clause. A mistake that is right here explains nothing."""
    remaining = iter(answers)
    try:
        outcomes = clause.judge(Subject(lambda *_, **__: next(remaining)), **case)
        return Tally().record(outcomes) is not None
    except Breach:
        return False
