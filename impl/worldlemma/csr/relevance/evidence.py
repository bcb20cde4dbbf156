"""Whether a source has shown enough for a test that finds nothing to mean anything.

Shape letters: N rows, S sources.
"""

from __future__ import annotations

import numpy as np

from worldlemma.csr.checks import Array
from worldlemma.csr.relevance.dependence import BLOCK, distant, statistics
from worldlemma.csr.relevance.series import Series

_FEWEST_DRAWS, _FEWEST_BLOCKS = 25, 15
_MOST_RECURRENCE = 0.6


def is_testable(series: Series, sources: Array) -> Array:
    """(S,): whether each standardised source (N, S) has varied often, and not in a cycle."""
    varied = (draws(series, sources) >= _FEWEST_DRAWS) & is_spread(sources)
    return np.asarray(varied & (recurrence(sources) <= _MOST_RECURRENCE))


def is_spread(values: Array) -> Array:
    """(S,): whether the variance of each centred column of (N, S) comes from many events."""
    return np.asarray(active_blocks(values) >= _FEWEST_BLOCKS)


def draws(series: Series, sources: Array) -> Array:
    """About how many independent values (S,) each standardised source (N, S) has shown.

    One for each episode, and one for each two time constants. Lag 0 is left out of those, since
    noise on a value that never moves would count as change.
    """
    lags = np.arange(1, series.order + 2)
    near, *far = (
        np.mean(np.square(sources - series.earlier(sources, lag))[series.ages > 0], 0) / 2
        for lag in lags.tolist()
    )
    turnover = np.max((far - near) / lags[:-1, None], 0) / (1 - near).clip(0.5)
    turnover = np.where(near > 0.5, 1, turnover.clip(0))
    return np.asarray(np.sum(series.ages == 0) + len(sources) * turnover / 2)


def active_blocks(values: Array) -> Array:
    """Over how many blocks of 25 steps each centred column of (N, S) varies, in effect."""
    energy = np.add.reduceat(values**2, np.arange(0, len(values), BLOCK))
    return np.asarray(energy.sum(0) ** 2 / (np.sum(energy**2, 0) + 1e-12))


def recurrence(sources: Array) -> Array:
    """(S,): the greatest squared correlation of each source (N, S) with itself at a distant lag.

    A clock or a season lines up with its effects again and again as it slides along them, so
    `dependence` takes those effects for chance.
    """
    own = [statistics(each[:, None], each[None, :, None])[0] for each in sources.T]
    return np.asarray(distant(np.array(own)).max(1))
