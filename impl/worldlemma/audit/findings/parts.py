"""The state of each part. It is sound only if it was measured and shows its skill."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from worldlemma._core.wording import joined
from worldlemma.audit.findings.catalogue import KINDS
from worldlemma.audit.findings.experience import CLEAR_FIT
from worldlemma.audit.findings.rule import ACTOR_SETTLES, Finding, Snapshot
from worldlemma.audit.measures.agent import absence
from worldlemma.audit.measures.catalogue import METRICS
from worldlemma.audit.measures.estimate import Estimate, Unmeasured
from worldlemma.audit.measures.metric import PARTS, Part

NAMES: dict[str, str] = {part: part for part in PARTS} | {
    "reward": "reward head",
    "continuation": "continuation head",
}
"""What a sentence calls each part."""

Test = Callable[[Snapshot], bool]


@dataclass(frozen=True)
class _Voucher:
    """A measure that can vouch for a part, wherever it `applies`."""

    name: str
    passes: Test = lambda _: True
    applies: Test = lambda _: True


def _beyond(name: str, limit: float, applies: Test = lambda _: True) -> _Voucher:
    """The value is past the limit, and its whole interval past the score without skill."""
    no_skill = METRICS[name].no_skill
    if no_skill is None or limit < no_skill:
        return _Voucher(
            name, lambda s: s[name].value < limit and s[name].high < (no_skill or 1), applies
        )
    return _Voucher(name, lambda s: s[name].value > limit and s[name].low > no_skill, applies)


def _has_no_model(snapshot: Snapshot) -> bool:
    return not snapshot["imagined_return"].known


def _is_read_out(snapshot: Snapshot) -> bool:
    return snapshot["readout_held_state_error"].known


def _plays_well(snapshot: Snapshot) -> bool:
    """Without a model, the only proof is that this policy played, and that the return rose."""
    trend = snapshot.training.trend
    responds = snapshot["state_dependence"].low > 0.1 and snapshot["policy_match"].low > 0.25
    return responds and (trend is None or trend.risen)


# A part without findings is sound if one of these vouches for it.
_VOUCHERS: dict[Part, list[_Voucher]] = {
    "numerics": [_Voucher("nonfinite_weights"), _Voucher("largest_state"), _Voucher("kappa")],
    "experience": [_beyond("frames_changed", 0.02)],
    "encoder": [_Voucher("effective_rank")],
    "latent": [_beyond("information", 1.5), _beyond("state_r2", 0.6)],
    "decoder": [_beyond("decoder_error", 0.7)],
    "dynamics": [
        _beyond("readout_open_loop_error", 0.9, _is_read_out),
        _beyond("readout_held_state_error", 0.9, _is_read_out),
        _beyond("open_loop_error", 0.9, lambda s: not _is_read_out(s)),
        _beyond("held_state_error", 0.9, lambda s: not _is_read_out(s)),
    ],
    "reward": [
        _beyond("reward_r2", 0.2),
        _beyond("reward_recall", 0.2),
        _beyond("reward_error", 0.05, lambda s: s["reward_range"].value == 0),
    ],
    "continuation": [
        _beyond("continuation_r2", 0.2),
        _beyond("terminal_recall", 0.2),
        _beyond("false_endings", 0.02, lambda s: not s["terminal_share"].value > 0),
    ],
    "critic": [_beyond("critic_error", 0.8), _beyond("recorded_critic_error", 0.8, _has_no_model)],
    "actor": [
        _beyond("actor_edge", 0.2),
        _beyond("actor_value_edge", 0.2, lambda s: s["actor_edge"].known),
        _Voucher("state_dependence", _plays_well, _has_no_model),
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
    absent: bool = False
    """Whether it is not judged because the agent has no such part."""


def _consulted(part: Part, snapshot: Snapshot) -> list[_Voucher]:
    return [v for v in _VOUCHERS[part] if snapshot[v.name].known and v.applies(snapshot)]


def is_sound(part: Part, snapshot: Snapshot) -> bool:
    """Whether a measure vouches for the part."""
    return any(voucher.passes(snapshot) for voucher in _consulted(part, snapshot))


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
    passed = [voucher.name for voucher in consulted if voucher.passes(snapshot)]
    if passed and not early:
        return PartStatus(part, "sound", _grounds(part, passed[0], snapshot))
    if not consulted:
        reason = _why_unmeasured(part, snapshot)
        return PartStatus(part, "not judged", reason, absent=reason == absence(NAMES[part]))
    reading = _reading(consulted[0].name, snapshot)
    causes = [f.part for f in findings if part in KINDS[f.kind].spoils and not f.consequence_of]
    if causes:
        return PartStatus(
            part, "not judged", f"It depends on the faulty {NAMES[causes[0]]}. {reading}"
        )
    if part == "actor" and snapshot.planner_gains:
        reason = f"The planner gains, though its policy network shows no skill yet. {reading}"
        return PartStatus(part, "not judged", reason, too_early=True)
    if early or snapshot.training.maturity < ACTOR_SETTLES:
        return PartStatus(part, "not judged", f"Too early to say. {reading}", too_early=True)
    return PartStatus(part, "not judged", f"Neither clearly skilled nor clearly not. {reading}")


def _grounds(part: Part, name: str, snapshot: Snapshot) -> str:
    """Why a part is sound, and what that does not cover."""
    if part == "numerics":
        return "Nothing that was read is NaN, infinite or exploding."
    if part == "experience":
        checks = {
            "frames change": True,
            "there are rewards": snapshot["largest_reward"].value > 0,
            "the flags agree": snapshot["flag_conflicts"].known,
            "actions fit their frames": snapshot["action_fit"].low >= CLEAR_FIT,
        }
        return f"{joined([words for words, held in checks.items() if held])}.".capitalize()
    keys = snapshot.readings.decoder_keys.items() if part == "decoder" else ()
    weak = [f"`{key}`" for key, error in keys if isinstance(error, Estimate) and error.value >= 1]
    return _reading(name, snapshot) + f" It does not beat the mean of {joined(weak)}." * bool(weak)


def _reading(name: str, snapshot: Snapshot) -> str:
    metric = METRICS[name]
    baseline = "" if metric.no_skill is None else f"; {metric.no_skill:g} without skill"
    return f"{metric.label}: {snapshot[name]}{baseline}."


def _why_unmeasured(part: Part, snapshot: Snapshot) -> str:
    """The reason of the last measure that applies, which asks least of the agent."""
    figures = [
        snapshot.readings.figures.get(v.name) for v in _VOUCHERS[part] if v.applies(snapshot)
    ]
    reasons = [figure.reason for figure in figures if isinstance(figure, Unmeasured)]
    return reasons[-1] if reasons else "It was not measured."
