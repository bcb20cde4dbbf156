"""Finding cues: readings that are gone by the time the reward depends on them.

A memory that is taught to predict observations has no use for a reading that is new at every step,
and a reward several steps later is a faint teacher. The delay is easier to measure than to learn.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from worldlemma.csr.relevance.dependence import dependence
from worldlemma.csr.relevance.features import jointly, shapes
from worldlemma.csr.relevance.series import Regression, Series, standardised

LONGEST_DELAY = 64
_SURE = 1e-8
_LEAST_SHARE = 0.1  # of the reward's variance, for all the cues at one delay
_NEW = 0.5  # of a channel's variance, which its own past does not predict


class Cue(NamedTuple):
    """Rewards depend on what `channel` read `delay` steps before the action."""

    channel: int
    delay: int


def find_cues(series: Series) -> list[Cue]:
    """The cues among the channels, strongest first."""
    seen, acted = standardised(series.observations), series.acted
    news = series.innovations(seen)[series.ages >= series.order]
    fleeting = np.flatnonzero(news.var(0) > _NEW)
    if not len(fleeting) or not series.rewards.any():
        return []
    errors, present = np.zeros((len(seen), 1)), np.column_stack([seen, series.actions])
    errors[acted] = Regression(present[acted], series.rewards[acted, None]).residuals
    delays = range(1, LONGEST_DELAY + 1)
    p, share = dependence(jointly(errors, seen, series.actions), shapes(seen[:, fleeting]), delays)
    share = share * (p < _SURE) * errors[acted].var()
    share *= share.sum(0) > _LEAST_SHARE
    found = sorted(zip(*share.nonzero(), strict=True), key=lambda place: -share[place])
    return [Cue(int(fleeting[row]), delays[column]) for row, column in found]
