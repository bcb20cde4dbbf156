"""The state of each part. It is sound only if it was measured and shows its skill."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from worldlemma.audit.findings.catalogue import KINDS
from worldlemma.audit.findings.rule import ACTOR_SETTLES, Finding, Snapshot
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.estimate import Unmeasured
from worldlemma.audit.measures.metric import PARTS, Part

NAMES: dict[str, str] = {part: part for part in PARTS} | {
    "reward": "reward head",
    "continuation": "continuation head",
}
"""What a sentence calls each part."""

Test = Callable[[Snapshot], bool]


def _measured(name: str) -> tuple[str, Test]:
    return name, lambda snapshot: snapshot[name].known


def _above(name: str, limit: float) -> tuple[str, Test]:
    """The value is past the limit, and its whole interval past the score without skill."""
    floor = METRICS[name].no_skill or 0
    return name, lambda snapshot: snapshot[name].value > limit and snapshot[name].low > floor


def _below(name: str, limit: float) -> tuple[str, Test]:
    ceiling = METRICS[name].no_skill or 1
    return name, lambda snapshot: snapshot[name].value < limit and snapshot[name].high < ceiling


# For each part, the measures that can vouch for it. A part without findings is sound if one does.
# Those after a `None` are consulted only where none before it could be measured.
_VOUCHERS: dict[Part, list[tuple[str, Test] | None]] = {
    "numerics": [_measured("nonfinite_weights"), _measured("largest_state"), _measured("spread")],
    "experience": [_above("frames_changed", 0.02)],
    "encoder": [_measured("effective_rank")],
    "latent": [_above("information", 1.5), _above("state_r2", 0.6)],
    "decoder": [_below("decoder_error", 0.7)],
    "dynamics": [_below("open_loop_error", 0.9), _below("held_state_error", 0.9)],
    "reward": [
        _above("reward_r2", 0.2),
        _above("reward_recall", 0.2),
        None,
        _below("reward_error", 0.05),
    ],
    "continuation": [
        _above("continuation_r2", 0.2),
        _above("terminal_recall", 0.2),
        None,
        _below("false_endings", 0.02),
    ],
    "critic": [_below("critic_error", 0.8), None, _below("recorded_critic_error", 0.8)],
    "actor": [
        _above("actor_edge", 0.2),
        _above("actor_value_edge", 0.2),
        None,
        _above("state_dependence", 0.1),
    ],
}


@dataclass(frozen=True)
class PartStatus:
    """One part at one checkpoint."""

    part: Part
    status: Literal["sound", "faulty", "not judged"]
    reason: str
    """The measure that vouches for it, its fault, or why it was not judged."""
    too_early: bool = False
    """Whether it has no skill yet, but has not had the time to learn any."""


def _consulted(part: Part, snapshot: Snapshot) -> list[tuple[str, Test]]:
    found: list[tuple[str, Test]] = []
    for voucher in _VOUCHERS[part]:
        if voucher is None and found:
            break
        if voucher is not None and snapshot[voucher[0]].known:
            found.append(voucher)
    return found


def is_sound(part: Part, snapshot: Snapshot) -> bool:
    """Whether a measure vouches for the part."""
    return any(test(snapshot) for _, test in _consulted(part, snapshot))


def is_in_doubt(part: Part, snapshot: Snapshot) -> bool:
    """Whether it was measured, and yet no measure vouches for it."""
    return bool(_consulted(part, snapshot)) and not is_sound(part, snapshot)


def statuses(snapshot: Snapshot, findings: Sequence[Finding], early: Set[Part]) -> list[PartStatus]:
    """Of every part, given the findings and the parts that lack skill but are young."""
    return [_status(part, snapshot, findings, part in early) for part in PARTS]


def _status(part: Part, snapshot: Snapshot, findings: Sequence[Finding], early: bool) -> PartStatus:
    if own := [finding for finding in findings if finding.part == part]:
        return PartStatus(part, "faulty", own[0].message)
    consulted = _consulted(part, snapshot)
    passed = [name for name, test in consulted if test(snapshot)]
    if passed and part == "numerics":
        return PartStatus(part, "sound", "Nothing that was read is NaN, infinite or exploding.")
    if passed and not early:
        return PartStatus(part, "sound", _reading(passed[0], snapshot))
    if not consulted:
        return PartStatus(part, "not judged", _why_unmeasured(part, snapshot))
    reading = _reading(consulted[0][0], snapshot)
    if cause := next(
        (f for f in findings if part in KINDS[f.kind].spoils and not f.consequence_of), None
    ):
        return PartStatus(
            part, "not judged", f"It depends on the faulty {NAMES[cause.part]}. {reading}"
        )
    if early or snapshot.training.maturity < ACTOR_SETTLES:
        return PartStatus(part, "not judged", f"Too early to say. {reading}", too_early=True)
    return PartStatus(part, "not judged", f"Neither clearly skilled nor clearly not. {reading}")


def _reading(name: str, snapshot: Snapshot) -> str:
    metric = METRICS[name]
    baseline = "" if metric.no_skill is None else f"; {metric.no_skill:g} without skill"
    return f"{metric.label}: {snapshot[name]}{baseline}."


def _why_unmeasured(part: Part, snapshot: Snapshot) -> str:
    """The reason of the part's last resort, which is the one that asks least of the agent."""
    figures = [snapshot.readings.figures.get(voucher[0]) for voucher in _VOUCHERS[part] if voucher]
    reasons = [figure.reason for figure in figures if isinstance(figure, Unmeasured)]
    return reasons[-1] if reasons else "It was not measured."
