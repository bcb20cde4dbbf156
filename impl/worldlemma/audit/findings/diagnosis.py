"""Applying the rules to a run, and telling causes from their consequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from worldlemma.audit.findings.catalogue import KINDS, RULES
from worldlemma.audit.findings.encoder import is_magnified
from worldlemma.audit.findings.parts import PartStatus, is_in_doubt, is_sound, statuses
from worldlemma.audit.findings.remedies import remedy
from worldlemma.audit.findings.rule import Case, Finding, Snapshot
from worldlemma.audit.measures.metric import PARTS, Part


@dataclass(frozen=True)
class Diagnosis:
    """What is wrong with a run."""

    findings: list[Finding]
    """The newest checkpoint's first, and at each checkpoint the root cause first."""
    parts: list[PartStatus]
    """At the newest checkpoint."""


def diagnose(snapshots: Sequence[Snapshot], *, nulls: bool = True) -> Diagnosis:
    """Judge checkpoints that are sorted by step.

    A lack of skill is a fault only once the part has had time to learn, and it is none if the
    part goes on to learn. A faulty encoder is no reference for later ones, unless the fault is
    other than collapse and the run has had it from its start.

    Args:
        nulls: Whether to apply the encoder's nulls. They suit an embedding. Probabilities over
            classes leave many units idle or alike by design.
    """
    history: list[Snapshot] = []
    innate: set[str] = set()
    sound = [{part for part in PARTS if is_sound(part, snapshot)} for snapshot in snapshots]
    findings: list[Finding] = []
    for place, snapshot in enumerate(snapshots):
        basis = snapshot.readings.units, snapshot.frames
        alike = [other for other in history if (other.readings.units, other.frames) == basis]
        case = Case(snapshot, alike, nulls)
        learns_later = set[Part]().union(*sound[place + 1 :]).difference(*sound[:place])
        found, early = _faults(case, learns_later)
        kinds = {finding.kind for finding in found if finding.part in ("encoder", "numerics")}
        innate = innate if history else kinds - {"collapse", "not_finite", "exploding"}
        if kinds <= innate:
            history.append(snapshot)
        newest = _by_cause(found, case, innate if alike else kinds)
        findings = newest + findings
    return Diagnosis(findings, statuses(snapshots[-1], newest, early))


def _faults(case: Case, learns_later: set[Part]) -> tuple[list[Finding], set[Part]]:
    """The findings that stand, and the parts that lack skill only because they are young."""
    found: list[Finding] = []
    early: set[Part] = set()
    for finding in _signs(case):
        rule = KINDS[finding.kind]
        young = case.now.training.maturity < rule.needs_maturity or rule.part in learns_later
        # A planner can play well long before the policy that seeds it does.
        young = young or (rule.part == "actor" and case.now.planner_gains)
        explained = any(_explains(cause, finding) for cause in found)
        if rule.needs_maturity and young:
            early.add(rule.part)
        elif explained or not any(is_in_doubt(part, case.now) for part in rule.given):
            found.append(finding)
    return found, early


def _signs(case: Case) -> list[Finding]:
    found: list[Finding] = []
    for rule in RULES:
        hidden = any(finding.kind in rule.hidden_by for finding in found)
        if not hidden and (evidence := tuple(rule.evidence(case))):
            words = rule.message, evidence, remedy(rule, case)
            found.append(Finding(case.now.step, rule.part, rule.kind, *words))
    return found


def _by_cause(found: list[Finding], case: Case, standing: set[str]) -> list[Finding]:
    """Each cause, followed by what it explains.

    Args:
        standing: The encoder's faults that were not seen to arise. Beside a working latent,
            decoder and dynamics these explain nothing, and come last.
    """
    if is_magnified(case):
        found = sorted(found, key=lambda f: (f.part not in PARTS[:2], f.kind != "stretch"))
    sees = is_sound("decoder", case.now) or is_sound("latent", case.now)
    sees = sees and not any(f.part in ("latent", "decoder", "dynamics") for f in found)
    harmless = [f for f in found if f.part == "encoder" and f.kind in standing and sees]
    harmless = [f for f in harmless if not any(_explains(cause, f) for cause in found)]
    left, ordered = [finding for finding in found if finding not in harmless], []
    while left:
        root = next(
            (f for f in left if not any(_explains(g, f) and not _explains(f, g) for g in left)),
            left[0],
        )
        follow = [f for f in left if f is not root and _explains(root, f)]
        ordered += [root, *(replace(f, consequence_of=root.kind) for f in follow)]
        left = [f for f in left if f is not root and f not in follow]
    return ordered + harmless


def _explains(cause: Finding, effect: Finding) -> bool:
    return cause.part != effect.part and effect.part in KINDS[cause.kind].spoils
