"""Giving each checkpoint the mean return of the episodes logged around it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from worldlemma.audit.measures import estimate
from worldlemma.audit.measures.estimate import Estimate, Unmeasured
from worldlemma.protocols import Returns

_CURVE_POINTS = 20
PAPER_REACH = 5000
"""The paper averages returns within this many steps of a checkpoint (Table 4)."""


def default_reach(steps: Sequence[int], returns: Returns) -> int:
    """The paper's ±5,000 steps, unless checkpoints are closer than that or episodes rarer.

    Then it is half the usual distance between checkpoints. A lone checkpoint counts as one of
    four.
    """
    gaps = np.diff(np.unique(steps))
    spacing = np.median(gaps) if len(gaps) else max(steps[0], returns.steps.max()) / 4
    half = max(1, int(spacing // 2))
    nearest = np.array([np.abs(returns.steps - step).min() for step in steps])
    left_empty = ((nearest > PAPER_REACH) & (nearest <= half)).any()
    return half if left_empty else min(half, PAPER_REACH)


def return_near(
    step: int, returns: Returns | None, reach: int, rivals: Sequence[int] = ()
) -> tuple[Estimate | Unmeasured, int]:
    """The mean of the returns logged within `reach` of a step, and how many they are.

    Those that lie nearer to one of the steps `rivals` are left out, unless that would be all.
    """
    if returns is None:
        return Unmeasured("The run logs no returns. Give a table with --returns."), 0
    within = np.abs(returns.steps - step) <= reach
    steps, values = returns.steps[within], returns.values[within]
    own = (np.abs(steps - step)[:, None] <= np.abs(steps[:, None] - np.array(rivals))).all(1)
    values = values[own] if own.any() else values
    if len(values) == 0:
        return Unmeasured(f"No return was logged within {reach:,} steps. Widen --return-window."), 0
    return estimate.signed_mean(values), len(values)


def learning_curve(returns: Returns) -> dict[str, list[float]]:
    """The log in a few points, each the mean of consecutive entries."""
    distinct = np.unique(returns.steps)
    starts = [some[0] for some in np.array_split(distinct, min(_CURVE_POINTS, len(distinct)))]
    pieces = np.split(np.arange(len(returns.steps)), np.searchsorted(returns.steps, starts[1:]))
    columns = {"steps": returns.steps, "values": returns.values}
    return {name: [float(x[piece].mean()) for piece in pieces] for name, x in columns.items()}
