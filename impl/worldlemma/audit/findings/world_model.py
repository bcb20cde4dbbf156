"""Parts of the world model that do no better than a predictor without skill."""

from __future__ import annotations

from collections.abc import Iterator

from worldlemma._core.wording import number, percent
from worldlemma.audit.findings.experience import CLEAR_FIT
from worldlemma.audit.findings.rule import (
    BEHAVIOUR_LEARNS,
    HEADS_LEARN,
    WORLD_MODEL_LEARNS,
    Case,
    Rule,
    Score,
    downstream,
)
from worldlemma.audit.measures.dynamics import READ_OUT
from worldlemma.audit.measures.metric import Part

LEAST_INFORMATION = 0.1  # nats
STARVED_INFORMATION, STARVED_ERROR = 1.5, 0.4
BLIND_STATE = 0.1
UNTRAINED_DECODER, WEAK_DECODER = 1.5, 0.9
USELESS_PRIOR, BEYOND_FREE_BITS = 0.9, 3.0
UNTRAINED_EXTRAS = 10.0  # vectors that hardly vary are missed by more than their variance
USELESS_ROLLOUT, WILD_ROLLOUT = 1.0, 3.0
IGNORED_ACTIONS, ACTIONS_MATTER = 1.05, 0.15
NO_SKILL, WORSE_THAN_THE_MEAN = 0.1, -0.1
HEADS_LEARN_RICH_SCENES = 4.5
CONSTANT_REWARD_ERROR = 0.25
FALSE_ENDINGS = 0.2
FAINT_RECALL, FAINT_ODDS = 0.02, 3.0


def _untrained_decoder(case: Case) -> Iterator[str]:
    """A decoder that learns at all reaches the mean frame, whatever it is given."""
    if (error := case["decoder_error"]).low >= UNTRAINED_DECODER:
        yield f"Its error is {error} times the mean frame's."
    elif (error := case["extras_error"]).low >= UNTRAINED_EXTRAS:
        yield f"On the vectors beside the frames, its error is {error} times their mean's."


def _starved_latent(case: Case) -> Iterator[str]:
    information, error, probe = case["information"], case["decoder_error"], case["state_r2"]
    loses_much = error.value >= STARVED_ERROR if error.known else probe.value <= 1 - STARVED_ERROR
    if information.high < LEAST_INFORMATION or (
        information.high < STARVED_INFORMATION and loses_much
    ):
        room = (
            f" of a possible {number(case['capacity'].value, 2)}" if case["capacity"].known else ""
        )
        groups = f"{case['active_groups'].value:.0f}"
        yield f"The posterior carries {information} nats{room}. Active groups: {groups}."
        if error.known:
            yield f"The reconstruction's error is {error} of the mean frame's."
    elif probe.high < BLIND_STATE and not error.value < WEAK_DECODER and not information.known:
        yield f"The state predicts the observation with R² {probe}."


def _weak_decoder(case: Case) -> Iterator[str]:
    if (error := case["decoder_error"]).low >= WEAK_DECODER:
        yield f"Its error is {error} of the mean frame's."
    elif (moving := case["moving_error"]).low >= WEAK_DECODER:
        yield f"On the pixels that move, its error is {moving} of the mean frame's."


def _open_loop(case: Case, name: str) -> Score:
    """One of the open loop's measures, as it was read out if it had to be."""
    return case[READ_OUT[name]] if case[READ_OUT[name]].known else case[name]


def _no_dynamics(case: Case) -> Iterator[str]:
    prior, held = case["prior_error"], _open_loop(case, "held_state_error")
    # Within its free bits the prior is not trained, and may be far from a quiet posterior.
    if prior.low >= USELESS_PRIOR and (
        case["kl"].low >= BEYOND_FREE_BITS or not held.high < USELESS_PRIOR
    ):
        yield f"The prior is {prior} times as far from the posterior as the average posterior is."
    if (
        held.low >= USELESS_ROLLOUT
        and not _open_loop(case, "open_loop_error").value < USELESS_ROLLOUT
    ):
        yield f"At its best horizon, the open-loop error is {held} times that of standing still."


def _ignored_actions(case: Case) -> Iterator[str]:
    wrong, fit = _open_loop(case, "wrong_action_error"), case["action_fit"]
    wild = _open_loop(case, "held_state_error").low >= WILD_ROLLOUT
    if not wild and wrong.high < IGNORED_ACTIONS and fit.low >= ACTIONS_MATTER:
        yield (
            f"Wrong actions multiply the open-loop error by {wrong}, though the change into a "
            f"frame reveals {percent(fit.value)} of its action."
        )


def _may_be_slow(case: Case) -> bool:
    """Whether the scene is too rich for simple predictors, and the heads have not had long."""
    plain = case["action_fit"].low >= CLEAR_FIT or case["reward_fit"].low >= CLEAR_FIT
    return not plain and case.now.training.maturity < HEADS_LEARN_RICH_SCENES


def _lacks_skill(case: Case, r_squared: str, recall: str) -> Iterator[str]:
    """Neither on ordinary clips nor on rare events, of those two that were measured."""
    scores = {"R²": case[r_squared], "share of rare events caught": case[recall]}
    known = {name: score for name, score in scores.items() if score.known}
    not_learning = case[recall].value == 0 or case[r_squared].high < WORSE_THAN_THE_MEAN
    if _may_be_slow(case) and not not_learning:
        return
    if known and all(score.high < NO_SKILL for score in known.values()):
        yield from (
            f"Its {name} is {score}, where a constant has 0." for name, score in known.items()
        )


def _no_reward_skill(case: Case) -> Iterator[str]:
    yield from _lacks_skill(case, "reward_r2", "reward_recall")
    error = case["reward_error"]
    if case["reward_range"].value == 0 and error.low >= CONSTANT_REWARD_ERROR:
        yield f"The reward is constant, and the head's error is {error} of that of predicting 0."


def _unimagined_rewards(case: Case) -> Iterator[str]:
    if case["reward_r2"].low >= NO_SKILL or case["reward_recall"].low >= NO_SKILL:
        yield from _lacks_skill(case, "imagined_reward_r2", "imagined_reward_recall")


def _senses_endings(case: Case) -> bool:
    """A good agent seldom sees an end, so it expects little at one, but more than elsewhere."""
    recall = case["terminal_recall"].low
    return recall >= FAINT_RECALL and recall >= FAINT_ODDS * case["false_endings"].high


def _wrong_endings(case: Case) -> Iterator[str]:
    by_a_clock = case["episode_lengths"].value == 1  # which no frame shows
    if (false := case["false_endings"]).low >= FALSE_ENDINGS:
        yield f"It expects an end at {percent(false.value)} of the steps that have none."
    elif not by_a_clock and not _senses_endings(case):
        yield from _lacks_skill(case, "continuation_r2", "terminal_recall")


_BEHAVIOUR: tuple[Part, ...] = ("critic", "actor")

RULES = (
    Rule(
        part="decoder",
        kind="untrained_decoder",
        evidence=_untrained_decoder,
        message="The decoder is not being trained: it is far worse than the mean frame.",
        remedy="Check that the reconstruction loss is part of the total, and that the decoder's "
        "output has the observations' scale.",
        settings={"decoder_weight": "raise", "learning_rate": "check"},
        spoils=("encoder", *downstream("encoder")),  # they learn through it
        needs_maturity=WORLD_MODEL_LEARNS,
    ),
    Rule(
        part="latent",
        kind="starved_latent",
        evidence=_starved_latent,
        message="The latent carries too little of what the agent sees.",
        remedy="The latent must have room, and the KL terms must not outweigh what it earns by "
        "reconstructing.",
        settings={
            "latent_groups": "raise",
            "latent_classes": "raise",
            "representation_weight": "lower",
            "free_bits": "raise",
            "decoder_weight": "raise",
            "learning_rate": "check",
        },
        spoils=downstream("latent"),
        needs_maturity=WORLD_MODEL_LEARNS,
    ),
    Rule(
        part="decoder",
        kind="weak_decoder",
        evidence=_weak_decoder,
        message="The decoder does no better than the mean frame.",
        remedy="Look at the film strips. Small moving things are lost when a static background "
        "dominates the loss: crop or enlarge the frame.",
        settings={"decoder_weight": "raise", "representation_weight": "lower"},
        spoils=("dynamics",),
        needs_maturity=HEADS_LEARN,
        hidden_by=("untrained_decoder",),
    ),
    Rule(
        part="dynamics",
        kind="ignored_actions",
        evidence=_ignored_actions,
        message="The model ignores the actions, so the actor cannot learn what they do.",
        remedy="Check that actions reach the recurrent cell in training, coded and scaled as the "
        "replay holds them.",
        settings={"dynamics_weight": "raise", "free_bits": "lower"},
        spoils=_BEHAVIOUR,
        needs_maturity=BEHAVIOUR_LEARNS,
    ),
    Rule(
        part="dynamics",
        kind="no_dynamics",
        evidence=_no_dynamics,
        message="The model cannot predict: its prior does no better than no dynamics at all.",
        remedy="Check that the prior is trained towards the posterior, that the replay's clips "
        "are consecutive, and that the state is reset at episodes' starts and only there.",
        settings={
            "dynamics_weight": "raise",
            "free_bits": "lower",
            "representation_weight": "raise",
        },
        spoils=_BEHAVIOUR,
        needs_maturity=HEADS_LEARN,
        hidden_by=("ignored_actions",),
    ),
    Rule(
        part="reward",
        kind="no_reward_skill",
        evidence=_no_reward_skill,
        message="The reward head predicts no better than a constant.",
        remedy="Check that the reward loss is part of the total, and that the observation shows "
        "what is rewarded. Rewards far below 1 may need scaling up.",
        settings={"reward_weight": "raise"},
        spoils=_BEHAVIOUR,
        needs_maturity=HEADS_LEARN,
    ),
    Rule(
        part="dynamics",
        kind="unimagined_rewards",
        evidence=_unimagined_rewards,
        message="The model recognises rewards once it sees them, but never imagines them.",
        remedy="The prior must foresee the states that are rewarded. Replay those more often, or "
        "let the reward head learn from the prior's states too.",
        settings={
            "dynamics_weight": "raise",
            "free_bits": "lower",
            "representation_weight": "raise",
        },
        spoils=_BEHAVIOUR,
        needs_maturity=BEHAVIOUR_LEARNS,
        hidden_by=("no_dynamics", "ignored_actions"),
    ),
    Rule(
        part="continuation",
        kind="wrong_endings",
        evidence=_wrong_endings,
        message="The continuation head does not know where episodes end.",
        remedy="Check that its loss is part of the total, and that its target is the terminal "
        "flag of the same frame.",
        settings={"continuation_weight": "raise"},
        spoils=_BEHAVIOUR,
        needs_maturity=HEADS_LEARN,
    ),
)
