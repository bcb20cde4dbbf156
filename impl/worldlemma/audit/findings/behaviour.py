"""Faults of the critic and of the actor."""

from __future__ import annotations

from collections.abc import Iterator

from worldlemma._core.wording import percent
from worldlemma.audit.findings.rule import (
    ACTOR_SETTLES,
    BEHAVIOUR_LEARNS,
    Case,
    Rule,
)
from worldlemma.audit.measures.metric import Part

CRITIC_ERROR = 0.9
CRITIC_CORRELATION = 0.1
RECORDED_CRITIC_ERROR = 0.95
STUCK_SHARE, STUCK_VARIETY = 0.9, 0.05
BLIND = 0.02
EARLY_STUCK_SHARE, EARLY_BLIND = 0.98, 0.002
PURPOSEFUL = 0.3
EDGE = 0.2
MISMATCH = 0.25


def _wrong_values(case: Case) -> Iterator[str]:
    imagined, recorded = case["critic_error"], case["recorded_critic_error"]
    if imagined.low >= CRITIC_ERROR:
        yield f"Against imagined returns, its error is {imagined}, where always saying 0 gives 1."
    elif (correlation := case["critic_correlation"]).high < CRITIC_CORRELATION:
        yield f"Its correlation with imagined returns is {correlation}."
    elif (
        not case["imagined_return"].known
        and recorded.value >= RECORDED_CRITIC_ERROR  # as a perfect one's is, if ends come by chance
        and (error := case["foreseeable_critic_error"]).low >= RECORDED_CRITIC_ERROR
    ):
        yield f"Against recorded returns, its error is {error}, where always saying 0 gives 1."


def _has_settled(case: Case) -> bool:
    """Before that, only the grossest signs count."""
    return case.now.training.maturity >= ACTOR_SETTLES


def _has_an_edge(case: Case) -> bool:
    return case["actor_edge"].value >= EDGE or case["actor_value_edge"].value >= EDGE


def _edge_words(case: Case) -> Iterator[str]:
    if case["actor_edge"].known:
        yield (
            f"In its own model it earns {case['imagined_return']}, and random actions "
            f"{case['random_return']}."
        )


def _stuck(case: Case) -> Iterator[str]:
    """One action may be the best there is, but then it beats random ones and the return rises."""
    trend, top, variety = case.now.training.trend, case["top_action"], case["action_variety"]
    if _has_an_edge(case) and (trend is None or trend.risen):
        return
    if case["state_dependence"].value >= PURPOSEFUL and top.known:
        return
    if top.value >= (STUCK_SHARE if _has_settled(case) else EARLY_STUCK_SHARE):
        yield f"It takes one action {percent(top.value)} of the time."
    elif not top.known and variety.value <= STUCK_VARIETY:
        yield f"Its actions have {percent(variety.value)} of random ones' variance."
    else:
        return
    yield from _edge_words(case)


def _blind(case: Case) -> Iterator[str]:
    """If its model says that no action is better than another, there is nothing to see."""
    if case["imagined_return"].known and not case["actor_edge"].known:
        return
    dependence = case["state_dependence"]
    if dependence.high < (BLIND if _has_settled(case) else EARLY_BLIND) and not _has_an_edge(case):
        yield (
            f"The state decides {percent(dependence.value)} of its actions' variance, which is "
            f"{percent(case['action_variety'].value)} of that of random actions."
        )
        yield from _edge_words(case)


def _harmful(case: Case) -> Iterator[str]:
    judged = _has_settled(case) or case["state_dependence"].low >= PURPOSEFUL
    if judged and case["actor_edge"].high <= -EDGE and not _has_an_edge(case):
        yield from _edge_words(case)


def _no_edge(case: Case) -> Iterator[str]:
    if case["actor_edge"].high < EDGE and not case["actor_value_edge"].high >= EDGE:
        yield from _edge_words(case)


def _did_not_act(case: Case) -> Iterator[str]:
    training, match = case.now.training, case["policy_match"]
    stalled = training.trend is not None and not training.trend.risen
    purposeful = _has_an_edge(case) or case["state_dependence"].low >= PURPOSEFUL
    if training.played_newest and purposeful and match.high < (MISMATCH if stalled else -MISMATCH):
        yield f"The newest recorded actions follow its choices with a slope of {match}, and not 1."
        yield from _edge_words(case)


_INPUTS: tuple[Part, ...] = ("dynamics", "reward")

RULES = (
    Rule(
        part="critic",
        kind="wrong_values",
        evidence=_wrong_values,
        message="The critic's values do not agree with the returns that follow.",
        remedy="Check that its loss is part of the total, and the discount, sign and alignment of "
        "its targets.",
        settings={"critic_learning_rate": "check", "discount": "check"},
        spoils=("actor",),
        given=_INPUTS,
        needs_maturity=BEHAVIOUR_LEARNS,
    ),
    Rule(
        part="actor",
        kind="stuck_actor",
        evidence=_stuck,
        message="The actor is stuck: it does the same whatever it sees.",
        remedy="A saturated policy gets no gradient and no longer explores, so start it again.",
        settings={"entropy": "raise", "actor_learning_rate": "lower"},
        needs_maturity=BEHAVIOUR_LEARNS,
    ),
    Rule(
        part="actor",
        kind="blind_actor",
        evidence=_blind,
        message="The actor is blind to the state: what it sees does not change what it does.",
        remedy="Check that its loss is part of the total and that it is given the state. With "
        "very small rewards, the entropy bonus outweighs them.",
        settings={"entropy": "lower", "actor_learning_rate": "raise"},
        needs_maturity=BEHAVIOUR_LEARNS,
        given=_INPUTS,
        hidden_by=("stuck_actor",),
    ),
    Rule(
        part="actor",
        kind="harmful_actor",
        evidence=_harmful,
        message="In its own model, the actor earns less than random actions.",
        remedy="Check the sign of its loss and of the advantage, and that each action is paired "
        "with the return that follows it.",
        settings={"actor_learning_rate": "lower"},
        needs_maturity=BEHAVIOUR_LEARNS,
        given=_INPUTS,
        hidden_by=("stuck_actor", "blind_actor"),
    ),
    Rule(
        part="actor",
        kind="no_edge",
        evidence=_no_edge,
        message="In its own model, the actor earns no more than random actions.",
        remedy="Check that each action is paired with the return that follows it.",
        settings={"actor_learning_rate": "check", "entropy": "lower", "horizon": "raise"},
        needs_maturity=ACTOR_SETTLES,
        given=_INPUTS,
        hidden_by=("stuck_actor", "blind_actor", "harmful_actor"),
    ),
    Rule(
        part="actor",
        kind="actor_not_acting",
        evidence=_did_not_act,
        message="The actor responds to the state, but did not choose the recorded actions.",
        remedy="Check that acting uses the trained weights, scales observations as training does, "
        "and carries the recurrent state from step to step.",
        hidden_by=("harmful_actor",),
        needs_maturity=BEHAVIOUR_LEARNS,
    ),
)
