"""Matrices, small networks, and encoders with narrow bumps."""

from __future__ import annotations

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.encoders import Bumps, Network
from worldlemma_spec.outcome import Array
from worldlemma_spec.strategies.laws import lattice

__all__ = ["bump_encoders", "injective_matrices", "networks", "rotations", "wide_matrices"]


@st.composite
def rotations(draw: st.DrawFn, size: int) -> Array:
    """Rotations of shape (size, size), by the Cayley transform. They shrink to the identity."""
    skew = np.zeros((size, size))
    skew[np.triu_indices(size, 1)] = draw(lattice((size * (size - 1) // 2,), -4, 4)) / 2
    skew -= skew.T
    return np.asarray(np.linalg.solve(np.eye(size) + skew, np.eye(size) - skew), np.float64)


@st.composite
def injective_matrices(draw: st.DrawFn, rows: int, columns: int) -> Array:
    """Matrices with rows ≥ columns, whose singular values are powers of two from ⅛ to 8."""
    singular_values = 2 ** draw(lattice((columns,), -3, 3))
    return draw(rotations(rows))[:, :columns] * singular_values @ draw(rotations(columns))


@st.composite
def wide_matrices(draw: st.DrawFn, *, size: int = 64) -> Array:
    """Dense (size, size) matrices with a chosen spectrum: geometric decay, cut off at some rank.

    In this many dimensions random probes miss the top singular value, and slow decay makes
    iterative methods take their time.
    """
    decay = draw(st.sampled_from([0.5, 0.9, 0.98, 1.0]))
    spectrum = 2.0 ** draw(st.integers(-3, 3)) * decay ** np.arange(size)
    spectrum[draw(st.integers(1, size)) :] = 0
    left, right = np.linalg.qr(np.random.default_rng(0).standard_normal((2, size, size))).Q
    return np.asarray(left * spectrum @ right, np.float64)


@st.composite
def networks(draw: st.DrawFn, *, max_width: int = 3, max_layers: int = 2) -> Network:
    """tanh networks with weights in [−2, 2]. They shrink to an affine map of the line."""
    widths = draw(st.lists(st.integers(1, max_width), min_size=2, max_size=max_layers + 1))
    shapes = list(zip(widths[1:], widths[:-1], strict=True))
    weights = tuple(draw(lattice(shape, -4, 4)) / 2 for shape in shapes)
    return Network(weights, tuple(draw(lattice((rows,), -2, 2)) / 2 for rows, _ in shapes))


@st.composite
def bump_encoders(draw: st.DrawFn, dimension: int, *, periodic: bool = False) -> Bumps:
    """Sums of up to three tanh steps centred in [−1, 1], of widths from 1 down to 0.01."""
    count = draw(st.integers(1, 3))
    return Bumps(
        centres=draw(lattice((count,), -4, 4)) / 4,
        widths=np.array([draw(st.sampled_from([1.0, 0.1, 0.01])) for _ in range(count)]),
        heights=draw(lattice((count, dimension), -2, 2).filter(np.any)),
        periodic=periodic,
    )
