"""Faults of the replay, which no model can make up for."""

from __future__ import annotations

from collections.abc import Iterator

from worldlemma._core.wording import counted, percent
from worldlemma.audit.findings.rule import BEHAVIOUR_LEARNS, HEADS_LEARN, Case, Rule, downstream

FEWEST_CHANGES = 0.02
CLEAR_FIT = 0.15
FIT_RATIO = 4.0
REWARDED_RESETS = 0.05
CONFLICTS = 0.2
VARIED_LENGTHS = 4


def _not_finite(case: Case) -> Iterator[str]:
    if (share := case["nonfinite_steps"].value) > 0:
        yield f"{percent(share)} of the sampled steps hold NaN or infinity."


def _frozen(case: Case) -> Iterator[str]:
    if (changed := case["frames_changed"]).high < FEWEST_CHANGES:
        yield f"The observation changes at {percent(changed.value)} of the steps within episodes."


def _no_reward(case: Case) -> Iterator[str]:
    if case["largest_reward"].value == 0:
        yield "Every reward that was read is 0."
    elif case["reward_range"].value == 0 == case["terminal_share"].value:
        yield "Every reward that was read is the same, and no episode ends in a terminal state."


def _shifted(case: Case, noun: str) -> bool:
    """Whether another shift fits clearly, and the stored one hardly at all beside it."""
    best, stored = case[f"shifted_{noun}_fit"], case[f"{noun}_fit"]
    return best.low >= CLEAR_FIT and stored.value * FIT_RATIO <= best.value


def _shift_words(shift: float) -> str:
    return f"{counted(abs(int(shift)), 'step')} {'early' if shift < 0 else 'late'}"


def _shifted_actions(case: Case) -> Iterator[str]:
    if _shifted(case, "action"):
        yield (
            f"The change into a frame reveals {percent(case['shifted_action_fit'].value)} of the "
            f"action stored {_shift_words(case['action_shift'].value)}, and "
            f"{percent(max(case['action_fit'].value, 0))} of its own."
        )


def _shifted_rewards(case: Case) -> Iterator[str]:
    """Many tasks pay for the state that was left, so a late reward takes a second sign."""
    best, stored, shift = case["shifted_reward_fit"], case["reward_fit"], case["reward_shift"].value
    signs = [] if shift < 0 else list(_signs_of_late_rewards(case))
    if best.low >= CLEAR_FIT and best.low > stored.high and (shift < 0 or signs):
        yield (
            f"A frame predicts the reward stored {_shift_words(shift)} with R² {best}, and its own "
            f"with {stored}."
        )
        yield from signs


def _signs_of_late_rewards(case: Case) -> Iterator[str]:
    if (resets := case["rewarded_resets"]).low >= REWARDED_RESETS:
        yield f"{percent(resets.value)} of the episodes start with a reward, before any action."
    head, trained = case["reward_r2"], case.now.training.maturity >= BEHAVIOUR_LEARNS
    if trained and _shifted(case, "reward") and 2 * head.high < case["shifted_reward_fit"].value:
        yield f"The reward head reaches only R² {head} on them."


def _flags(case: Case) -> Iterator[str]:
    if (conflicts := case["flag_conflicts"]).low >= CONFLICTS:
        yield f"At {percent(conflicts.value)} of the ends, first, last and terminal disagree."
    lengths = case["episode_lengths"].value
    if case["terminal_share"].value == 0 and lengths >= VARIED_LENGTHS:
        yield f"Episodes end after {lengths:.0f} different lengths, yet none is marked terminal."


RULES = (
    Rule(
        part="experience",
        kind="invalid_experience",
        evidence=_not_finite,
        message="The replay holds NaN or infinity.",
        remedy="Find the environment's step that returns them. One is enough to ruin every weight.",
        spoils=("numerics", *downstream("experience")),
    ),
    Rule(
        part="experience",
        kind="frozen_frames",
        evidence=_frozen,
        message="The observations do not change, so the agent cannot see what it does.",
        remedy="Check that the environment renders at each step, and that the replay stores a "
        "copy of the observation and not a buffer that is then overwritten.",
        spoils=downstream("experience"),
    ),
    Rule(
        part="experience",
        kind="shifted_actions",
        evidence=_shifted_actions,
        message="Actions are not stored with the frames that they led to.",
        remedy="Check the order in which a step is stored against the one that the model is "
        "trained on. If the environment really delays actions, let the agent observe them. "
        "With --frames, see first whether a note says how the file's actions were read.",
        spoils=("dynamics", "reward", "continuation", "critic", "actor"),
    ),
    Rule(
        part="experience",
        kind="shifted_rewards",
        evidence=_shifted_rewards,
        message="Rewards are not stored with the frames that earn them.",
        remedy="Store each reward with the frame that the same step returned. If the environment "
        "really delays its rewards, the observation must still show what earned them.",
        spoils=("reward", "critic", "actor"),
    ),
    Rule(
        part="experience",
        kind="wrong_flags",
        evidence=_flags,
        message="The replay's flags do not say where and how episodes end.",
        remedy="Check that `terminated` reaches the replay's terminal flag through every wrapper, "
        "that a time limit does not, and that the frame after an end is marked as a first.",
        spoils=("dynamics", "continuation", "critic", "actor"),
    ),
    Rule(
        part="experience",
        kind="no_reward",
        evidence=_no_reward,
        message="The replay holds no reward to learn from.",
        remedy="Check that the environment's reward survives its wrappers. If it is only hard to "
        "reach, the agent needs shaping, demonstrations or more exploration.",
        settings={"entropy": "raise"},
        spoils=("reward", "critic", "actor"),
        needs_maturity=HEADS_LEARN,
        hidden_by=("wrong_flags",),
    ),
)
