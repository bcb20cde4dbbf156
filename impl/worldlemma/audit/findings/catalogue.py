"""The registry of rules. Findings, `--fail-on` and the report all follow it."""

from __future__ import annotations

from collections.abc import Iterable

from worldlemma._core.errors import InputError
from worldlemma.audit.findings import behaviour, encoder, experience, numerics, play, world_model
from worldlemma.audit.measures.metric import PARTS

RULES = (
    *numerics.RULES,
    *experience.RULES,
    *encoder.RULES,
    *world_model.RULES,
    *behaviour.RULES,
    *play.RULES,
)
"""In the order in which faults flow."""
KINDS = {rule.kind: rule for rule in RULES}


def parse_kinds(texts: Iterable[str]) -> set[str]:
    """The kinds that `--fail-on` names, by themselves or by their parts."""
    names = {name.strip().replace("-", "_") for text in texts for name in text.split(",")}
    if unknown := names - {*KINDS, *PARTS, "any"}:
        raise InputError(
            f"Unknown kind {min(unknown)!r}. Use any, some of the parts {', '.join(PARTS)}, or "
            f"some of the kinds {', '.join(KINDS)}."
        )
    return {rule.kind for rule in RULES if names & {rule.kind, rule.part, "any"}}
