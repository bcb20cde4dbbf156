"""Numbers that are not finite, or that are exploding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from worldlemma._core.wording import joined, number, percent
from worldlemma.audit.findings.rule import Case, Rule, downstream

LARGEST_WEIGHT, LARGEST_STATE = 1e4, 1e6
LOSS_RISE = 1e3
_NAMED = 3
_FEWEST_LOGGED = 6


def _not_finite(case: Case) -> Iterator[str]:
    names = case.now.readings.not_finite
    outputs = [name for name in names if name.startswith("the output")]
    if weights := [name for name in names if name not in outputs]:
        shown = weights[:_NAMED] + [f"{len(weights) - _NAMED} more"] * (len(weights) > _NAMED)
        share = percent(case["nonfinite_weights"].value)
        yield f"{share} of the weights are NaN or infinite, in {joined(shown)}."
    elif outputs:
        yield f"NaN or infinity is in {joined(outputs)}."
    # Trainers log NaN for a mean over no samples, and mixed precision skips an infinite gradient.
    for name, values in case.now.training.logged().items():
        finite = np.isfinite(values)
        if len(values) >= _FEWEST_LOGGED and finite[:-3].mean() > 0.9 and not finite[-3:].any():
            yield f"The logged `{name}` is no longer finite."
            return


def _exploding(case: Case) -> Iterator[str]:
    if (weight := case["largest_weight"].value) >= LARGEST_WEIGHT:
        yield f"The largest weight is {number(weight)}."
    if (state := case["largest_state"].value) >= LARGEST_STATE:
        yield f"The agent's state reaches {number(state)}."
    for name, logged in case.now.training.logged().items():
        sizes = np.abs(logged[np.isfinite(logged)])
        if len(sizes) >= _FEWEST_LOGGED:
            before, now = sizes[: len(sizes) // 2], np.median(sizes[-3:])
            if now >= LOSS_RISE * max(np.quantile(before, 0.75), 1.0):
                yield f"The logged `{name}` rose from {number(np.median(before))} to {number(now)}."


RULES = (
    Rule(
        part="numerics",
        kind="not_finite",
        evidence=_not_finite,
        message="Training has diverged: the agent computes with NaN or infinity.",
        remedy="Go back to the last finite checkpoint, and find the first loss in the log that was "
        "not finite. float16 overflows where bfloat16 does not.",
        settings={"precision": "check", "learning_rate": "lower", "gradient_clip": "lower"},
        spoils=downstream("numerics"),
    ),
    Rule(
        part="numerics",
        kind="exploding",
        evidence=_exploding,
        message="Training is diverging: its numbers have grown by orders of magnitude.",
        remedy="Go back to a checkpoint from before the rise, and check the scale of the "
        "observations and the rewards.",
        settings={"learning_rate": "lower", "gradient_clip": "lower", "weight_decay": "raise"},
        spoils=downstream("numerics"),
        hidden_by=("not_finite",),
    ),
)
