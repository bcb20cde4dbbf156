"""Probability vectors, discrete laws, pseudometrics and Gaussians.

Everything is built from small integers, so ties, zero masses and repeated points are common,
and a failing case shrinks to a few round numbers.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.laws import DiscreteLaw, Gaussian, GaussianMixture, RippledGaussian
from worldlemma_spec.outcome import Array

__all__ = [
    "discrete_laws",
    "gaussian_mixtures",
    "gaussians",
    "masses",
    "pseudometrics",
    "rippled_gaussians",
]


@cache
def lattice(shape: tuple[int, ...], low: int, high: int) -> st.SearchStrategy[Array]:
    """Arrays of whole numbers from `low` to `high`, each drawn on its own."""
    entries = st.tuples(*[st.integers(low, high)] * int(np.prod(shape)))
    return entries.map(lambda numbers: np.array(numbers, dtype=np.float64).reshape(shape))


@cache
def masses(
    size: int, *, max_support: int | None = None, dyadic: bool = True
) -> st.SearchStrategy[Array]:
    """Probability vectors of shape (size,). They shrink to all mass on the first entry.

    Args:
        size: The number of entries.
        max_support: The most entries that may be positive.
        dyadic: Use sixteenths, which add without rounding; otherwise thirtieths. Keep it on
            for p > 1: the p-th root turns a mass of 1e-16 into a distance of 1e-8 or more.
    """
    parts, entry = 16 if dyadic else 30, st.integers(0, size - 1)

    def cut_up(first: int, cuts: list[tuple[int, int]]) -> Array:
        """Each cut hands the rest of the unit interval to its own entry."""
        owners = np.full(parts, first)
        for position, owner in sorted(cuts):
            owners[position:] = owner
        return np.asarray(np.bincount(owners, minlength=size) / parts, np.float64)

    cut = st.tuples(st.integers(1, parts - 1), entry)
    cuts = st.lists(cut, max_size=min(size, max_support or size) - 1)
    return st.tuples(entry, cuts).map(lambda drawn: cut_up(*drawn))


@st.composite
def discrete_laws(
    draw: st.DrawFn,
    *,
    dimension: int = 1,
    max_points: int = 5,
    heavy_tails: bool = False,
    dyadic: bool = True,
) -> DiscreteLaw:
    """Laws on a few points of a grid in [−4, 4]^D. `heavy_tails` sends some out to ±4096."""
    point = st.tuples(lattice((dimension,), -8, 8), st.integers(0, 5 if heavy_tails else 0))
    drawn = draw(st.lists(point, min_size=1, max_size=max_points))
    points = [place / 2 * 4**reach for place, reach in drawn]
    return DiscreteLaw(points, fold(draw(masses(max_points, dyadic=dyadic)), len(points)))


def fold(laws: Array, size: int) -> Array:
    """Move the mass of entry i to entry i mod `size`, along the last axis.

    Laws are drawn at full size and folded, so that deleting a point or a state while shrinking
    leaves every other choice meaning what it did.
    """
    return np.asarray(laws @ np.eye(size)[np.arange(laws.shape[-1]) % size])


@st.composite
def pseudometrics(draw: st.DrawFn, size: int) -> Array:
    """Shortest-path distances of shape (size, size), up to 4: seldom Euclidean, sometimes zero."""
    distances = np.zeros((size, size))
    distances[np.triu_indices(size, 1)] = draw(lattice((size * (size - 1) // 2,), 0, 16)) / 4
    distances += distances.T
    for via in range(size):
        distances = np.minimum(distances, distances[:, [via]] + distances[via])
    return distances


@st.composite
def gaussians(draw: st.DrawFn, *, dimension: int = 1, singular: bool = False) -> Gaussian:
    """Gaussians with means in [−4, 4] and randomly rotated axes. They shrink to N(0, I).

    The variance along each axis is a power of two from 1/64 to 16, or zero if `singular`.
    """
    variances = 2 ** draw(lattice((dimension,), -6, 4))
    if singular:
        variances[draw(st.integers(0, dimension)) :] = 0
    skew = np.triu(draw(lattice((dimension, dimension), -4, 4)) / 4, 1)
    skew -= skew.T
    rotation = np.linalg.solve(np.eye(dimension) + skew, np.eye(dimension) - skew)  # Cayley
    covariance = rotation * variances @ rotation.T
    return Gaussian(draw(lattice((dimension,), -8, 8)) / 2, (covariance + covariance.T) / 2)


@st.composite
def gaussian_mixtures(
    draw: st.DrawFn, *, dimension: int = 1, max_components: int = 3
) -> GaussianMixture:
    """Mixtures of `gaussians`, no component over four times as likely as another."""
    count = draw(st.integers(1, max_components))
    weights = draw(lattice((count,), 1, 4))
    components = [draw(gaussians(dimension=dimension)) for _ in range(count)]
    return GaussianMixture(*components, weights=weights / weights.sum())


def rippled_gaussians() -> st.SearchStrategy[RippledGaussian]:
    """Laws on the line that meet Assumption 2 of the CSR-ADM paper. They shrink to N(0, 1)."""
    return st.builds(
        RippledGaussian,
        precision=st.integers(-2, 2).map(lambda power: 2.0**power),
        amplitude=st.integers(-7, 7).map(lambda eighths: eighths / 8),
        frequency=st.integers(1, 8).map(lambda halves: halves / 2),
    )
