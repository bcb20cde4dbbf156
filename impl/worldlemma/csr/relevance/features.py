"""Functions of sources and of errors, whose correlations reveal one kind of dependence or another.

Shape letters: N rows, S sources.
"""

from __future__ import annotations

import numpy as np

from worldlemma.csr.checks import Array
from worldlemma.csr.relevance.series import Series

_PARTNERS = 8
_BINS = 8


def shapes(sources: Array) -> Array:
    """(S, N, 2): each standardised source (N, S), and its size, which shows even dependence."""
    return np.stack([sources.T, np.abs(sources.T)], -1)


def bins(sources: Array) -> Array:
    """(S, N, 7): whether each source (N, S) is above each of its octiles."""
    edges = np.quantile(sources, np.arange(1, _BINS) / _BINS, 0)
    return np.asarray(1.0 * (sources.T[..., None] > edges.T[:, None]))


def traces(series: Series, sources: Array) -> Array:
    """(S, N, 2): each source (N, S) as its episode began, and its sum since over √steps."""
    starts, sums = np.arange(len(sources)) - series.ages, sources.cumsum(0)
    since = (sums - sums[starts] + sources[starts]) / np.sqrt(series.ages + 1)[:, None]
    return np.stack([sources[starts].T, since.T], -1)


def leading(values: Array, most: int = _PARTNERS) -> Array:
    """Centred values (N, ·), or their `most` principal components, to bound a test's cost."""
    if values.shape[1] <= most:
        return values
    return np.asarray(values @ np.linalg.eigh(values.T @ values)[1][:, -most:])


def products(left: Array, right: Array) -> Array:
    """Each column of `left` (N, ·) times each of `right`."""
    return np.asarray((left[:, :, None] * right[:, None]).reshape(len(left), -1))


def quadratics(values: Array) -> Array:
    """Centred values (N, ·), their sizes and squares, and the products of the leading 16."""
    few = leading(values, 2 * _PARTNERS)
    left, right = np.triu_indices(few.shape[1], 1)
    return np.hstack([values, np.abs(values), values**2, few[:, left] * few[:, right]])


def jointly(errors: Array, *partners: Array) -> Array:
    """Errors (N, 1), alone and times each partner (N, ·): a cue or a goal may act only jointly."""
    return np.column_stack([errors, *(errors * leading(each) for each in partners)])
