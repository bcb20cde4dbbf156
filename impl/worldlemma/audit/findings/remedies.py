"""A remedy in the words of the user's own trainer."""

from __future__ import annotations

from worldlemma._core.wording import joined
from worldlemma.audit.findings.rule import Case, Rule
from worldlemma.protocols import Setting

_FAR = 2.0  # times the default, or its inverse


def remedy(rule: Rule, case: Case) -> str:
    """The settings that are far from their defaults on the harmful side lead."""
    if rule.part == "encoder" and not _encoder_learns(case):
        frozen = case.now.readings.frozen_encoder
        swap = " It is frozen, so try another of its layers, or another encoder."
        return rule.remedy + swap * frozen
    known = case.now.training.settings
    moves = {known[role]: move for role, move in rule.settings.items() if role in known}
    suspects = [
        f"Bring `{s.name}` from {_text(s.value)} back towards its default of {_text(s.default)}."
        for s, move in moves.items()
        if _is_suspect(s, move)
    ]
    others = [
        f"{move} `{s.name}`" + (f" (now {_text(s.value)})" if s.value is not None else "")
        for s, move in moves.items()
    ]
    if suspects:
        return " ".join([*suspects, rule.training_remedy or rule.remedy])
    advice = [rule.training_remedy, rule.remedy, f"Settings: {joined(others)}." if others else ""]
    return " ".join(filter(None, advice))


def _encoder_learns(case: Case) -> bool:
    """A trainer that we read trains it. In any other run, it must have been seen to change."""
    if case.now.readings.frozen_encoder:
        return False
    changed = case.since("spread")
    return (
        bool(case.now.training.settings) or changed.then < changed.now or changed.then > changed.now
    )


def _is_suspect(setting: Setting, move: str) -> bool:
    value, default = setting.value, setting.default
    if not isinstance(value, int | float) or not isinstance(default, int | float):
        return value == "float16" != default
    high, low = value >= _FAR * default and value > default, value * _FAR <= default > value
    return {"lower": high, "raise": low, "check": high or low}[move]


def _text(value: float | str | None) -> str:
    return f"{value:g}" if isinstance(value, int | float) else str(value)
