"""From measurements to named faults.

docs/reference/findings.md gives the rules, and docs/studies/faults.md how often they are right.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from worldlemma._core.errors import InputError
from worldlemma.audit.findings import encoder
from worldlemma.audit.findings.rule import Case, Finding, Snapshot

RULES = (*encoder.RULES,)
KINDS = tuple(rule.kind for rule in RULES)


def judge(row: Snapshot, history: Sequence[Snapshot], *, nulls: bool = True) -> list[Finding]:
    """The faults of one checkpoint, given the healthy ones before it. The likeliest cause leads."""
    alike = [other for other in history if other.values["units"] == row.values["units"]]
    case = Case(row, alike, nulls)
    findings: list[Finding] = []
    for rule in RULES:
        hidden = any(finding.kind == rule.hidden_by for finding in findings)
        if not hidden and (evidence := tuple(rule.evidence(case))):
            findings.append(Finding(row.step, rule.kind, rule.message, evidence, rule.remedy))
    if case.since("spread").rose(encoder.SIGMA_RISE):  # a magnified latent saturates its units
        findings.sort(key=lambda finding: finding.kind != "stretch")
    return findings


def diagnose(rows: Sequence[Snapshot], *, nulls: bool = True) -> list[Finding]:
    """The faults of a run whose rows are sorted by step.

    A faulty checkpoint is no reference for later ones, so a lasting fault is found at each
    checkpoint. The exception is a fault other than collapse that the run has had from its start.

    Args:
        nulls: Whether to apply the nulls. They suit an embedding. Probabilities over classes
            leave many units idle or alike by design.
    """
    history: list[Snapshot] = []
    findings: list[Finding] = []
    innate: set[str] = set()
    for row in rows:
        found = judge(row, history, nulls=nulls)
        kinds = {finding.kind for finding in found}
        innate = innate if history else kinds - {"collapse"}
        if kinds <= innate:
            history.append(row)
        findings += found
    return findings


def verdict(rows: Sequence[Snapshot], findings: Sequence[Finding]) -> str:
    """One sentence on what was found."""
    if findings:
        faulty = {finding.step for finding in findings}
        kinds = ", ".join(dict.fromkeys(f.kind.replace("_", " ") for f in findings))
        latest = "including" if rows[-1].step in faulty else "but not"
        if len(rows) == 1:
            return f"The checkpoint shows {kinds}."
        return f"Found {kinds} at {len(faulty)} of {len(rows)} checkpoints, {latest} the last."
    if len(rows) == 1:
        return "No fault was found, but a single checkpoint can show only gross ones."
    return f"No fault was found at any of the {len(rows)} checkpoints."


def parse_kinds(texts: Iterable[str]) -> set[str]:
    """The kinds that `--fail-on` names."""
    names = {name.strip().replace("-", "_") for text in texts for name in text.split(",")}
    if unknown := names - {*KINDS, "any"}:
        raise InputError(f"Unknown kind {min(unknown)!r}. Use any, or some of {', '.join(KINDS)}.")
    return set(KINDS) if "any" in names else names
