"""What only playing the policy shows."""

from __future__ import annotations

from collections.abc import Iterator

from worldlemma.audit.findings.rule import ACTOR_SETTLES, Case, Rule


def _no_real_gain(case: Case) -> Iterator[str]:
    real, random = case["real_return"], case["real_random_return"]
    if real.value <= random.high:
        yield f"It earns {real}, and random actions {random}."
        if case["optimism"].low > 0:
            yield (
                f"From the states that it reaches, it imagines {case['imagined_ahead']} and gets "
                f"{case['real_ahead']}."
            )


RULES = (
    Rule(
        part="actor",
        kind="no_real_gain",
        evidence=_no_real_gain,
        message="Played in the environment, the policy earns no more than random actions.",
        remedy="If the run's log shows more, the environment lacks a wrapper of the trainer's, or "
        "the trainer acts otherwise, as a planner does. If it imagines more than it gets, it has "
        "learned to exploit its model's errors.",
        needs_maturity=ACTOR_SETTLES,
        hidden_by=("stuck_actor", "blind_actor", "harmful_actor", "no_edge"),
    ),
)
