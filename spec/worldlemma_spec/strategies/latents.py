"""Latent codes: discrete ones with true factors behind them, and Gaussian ones."""

from __future__ import annotations

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.latents import Coding, GaussianSample
from worldlemma_spec.outcome import Array
from worldlemma_spec.strategies.latent_models import distinct_points
from worldlemma_spec.strategies.laws import lattice
from worldlemma_spec.strategies.mdps import state_weights

__all__ = ["codings", "correlation_matrices", "gaussian_samples"]


@st.composite
def codings(draw: st.DrawFn, *, max_states: int = 7) -> Coding:
    """A few states, some of them rare, under a code of up to three bits that often merges them."""
    count = draw(st.integers(2, max_states))
    weights = draw(state_weights(count))
    return Coding(
        masses=weights / weights.sum(),
        factors=draw(distinct_points(count)),
        codes=draw(lattice((count, draw(st.integers(1, 3))), 0, 1)),
        rewards=draw(lattice((count,), -4, 4)) / 4,
    )


@st.composite
def correlation_matrices(draw: st.DrawFn, *, max_units: int = 6) -> Array:
    """Correlations of both signs, from none to about 0.98. They shrink to two independent units."""
    units = draw(st.integers(2, max_units))
    loadings = draw(lattice((units, draw(st.integers(1, 3))), -4, 4))
    covariance = np.eye(units) + loadings @ loadings.T
    deviations = np.sqrt(np.diag(covariance))
    return np.asarray(covariance / np.outer(deviations, deviations), np.float64)


@st.composite
def gaussian_samples(
    draw: st.DrawFn, *, counts: tuple[int, ...] = (2000, 5000), standard: bool = False
) -> GaussianSample:
    """Samples with exactly known moments. Unless `standard`, each unit has its own scale and mean.

    Scales run from 1/64 to 64, and means up to eight scales from zero.
    """
    correlation, count = draw(correlation_matrices()), draw(st.sampled_from(counts))
    if standard:
        return GaussianSample(correlation, count)
    scales = 4 ** draw(lattice((len(correlation),), -3, 3))
    return GaussianSample(correlation, count, scales, scales * draw(lattice(scales.shape, -8, 8)))
