"""Probability vectors, discrete laws, pseudometrics and Gaussians.

Everything is built from small integers, so ties, zero masses and repeated points are common,
and a failing case shrinks to a few round numbers.
"""

from __future__ import annotations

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


@st.composite
def lattice(draw: st.DrawFn, shape: tuple[int, ...], low: int, high: int) -> Array:
    """Arrays of whole numbers from `low` to `high`, each drawn on its own."""
    size = int(np.prod(shape))
    entries = draw(st.tuples(*[st.integers(low, high)] * size))
    return np.array(entries, dtype=np.float64).reshape(shape)


@st.composite
def masses(
    draw: st.DrawFn, size: int, *, max_support: int | None = None, dyadic: bool = True
) -> Array:
    """Probability vectors of shape (size,). They shrink to all mass on the first entry.

    Args:
        size: The number of entries.
        max_support: The most entries that may be positive.
        dyadic: Use sixteenths, which add without rounding; otherwise thirtieths. Keep it on
            for p > 1: the p-th root turns a mass of 1e-16 into a distance of 1e-8 or more.
    """
    parts = 16 if dyadic else 30
    support = min(size, max_support or size)
    places = draw(lattice((support,), 0, size - 1)).astype(int)
    cuts = np.sort(draw(lattice((support - 1,), 0, parts)))
    shares = np.diff(cuts, prepend=0, append=parts)
    return np.asarray(np.bincount(places, shares, minlength=size) / parts, np.float64)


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
    size = draw(st.integers(1, max_points))
    points = draw(lattice((size, dimension), -8, 8)) / 2
    if heavy_tails:
        points *= 4 ** draw(lattice((size, 1), 0, 5))
    return DiscreteLaw(points, draw(masses(size, dyadic=dyadic)))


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
