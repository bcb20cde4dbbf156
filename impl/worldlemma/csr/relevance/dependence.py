"""A test of dependence between two time series that holds however autocorrelated they are.

For whitened features u_t and v_t, the statistic at lag k is the sum of squared correlations

    T(k) = ‖ (1/N) Σ_t u_t v_{t-k}ᵀ ‖²,      with t - k taken modulo N.

If the series are independent, sliding one along the other changes nothing in law. So the values of
T at distant lags are draws from its null distribution, with each series' own memory, episodes and
tails left in. One Fourier transform gives them all. Too few of them are independent to show a
small p-value, so the tail is that of the gamma law with their mean and variance.

Shape letters: N rows, U and V features, S sources, L lags.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import fft, special

from worldlemma.csr.checks import Array

NEAR = 200  # lags at which real dependence may linger
BLOCK = 25  # steps


class Dependence(NamedTuple):
    """Each field has shape (S, L)."""

    p: Array
    """The chance of so large a statistic, at any of the L lags, if the two are independent."""
    share: Array
    """T above its null mean: for a single feature, the share of its variance that is explained."""

    def least_p(self, floor: float = 0.0) -> Array:
        """(S,), over the lags at which the share is at least `floor`."""
        return np.asarray(np.where(self.share >= floor, self.p, 1).min(1))


def whitened(features: Array) -> Array:
    """Uncorrelated combinations (N, U) of unit variance. Those that do not vary are zero."""
    centred = features - features.mean(0)
    variances, directions = np.linalg.eigh(centred.T @ centred / len(centred))
    varies = variances > 1e-9 * variances.max(initial=1e-9)
    return np.asarray(centred @ (directions * varies / np.sqrt(np.where(varies, variances, 1))))


def statistics(effects: Array, sources: Array) -> Array:
    """T (S, N) at every lag, between `effects` (N, U) and each of the `sources` (S, N, V)."""
    count = len(effects)
    ours = fft.rfft(whitened(effects).T.astype(np.float32) / count)
    found = np.zeros((len(sources), count))
    for source, total in zip(sources, found, strict=True):
        for theirs in fft.rfft(whitened(source).T.astype(np.float32)):
            total += np.square(fft.irfft(ours * theirs.conj(), count)).sum(0)
    return found


def distant(found: Array) -> Array:
    """The statistics (S, N) without the lags near 0, on either side."""
    near = min(NEAR, found.shape[1] // 4)
    return found[:, near:-near]


def dependence(effects: Array, sources: Array, lags: range) -> Dependence:
    """Test `effects` (N, U) against each of the `sources` (S, N, V), `lags` steps earlier."""
    count = fft.prev_fast_len(len(effects), real=True)
    found = statistics(effects[-count:], sources[:, -count:])
    null, found = distant(found), found[:, np.array(lags)]
    mean = null.mean(1, keepdims=True) + 1e-30
    scale = null.var(1, keepdims=True) / mean + 1e-30
    tail = special.gammaincc(mean / scale, found / scale)
    return Dependence(np.minimum(tail * len(lags), 1), found - mean)


def interaction(effects: Array, sources: Array) -> Array:
    """For each standardised source (N, S), the p-value (S,) of acting with another on an effect.

    With b the sums of effect · source · other over blocks of 25 rows, Σ b / √(Σ b²) is at most
    about standard normal if the blocks are independent. Sliding would cost a transform a pair.
    """
    size = sources.shape[1]
    greatest = np.zeros(size)
    for effect in (effects - effects.mean(0)).T:
        total, squares = np.zeros((2, size, size))
        for start in range(0, len(sources), BLOCK):
            rows = slice(start, start + BLOCK)
            block = (sources[rows].T * effect[rows]) @ sources[rows]
            total, squares = total + block, squares + block**2
        scores = np.abs(total) / np.sqrt(squares + 1e-30) * (1 - np.eye(size))
        greatest = np.maximum(greatest, scores.max(1))
    tried = effects.shape[1] * max(size - 1, 1)
    return np.asarray(np.minimum(2 * special.ndtr(-greatest) * tried, 1))


def together(p: Array) -> float:
    """Fisher's combination of independent p-values (S,): -2 Σ log p is χ² with 2 S degrees."""
    return float(special.gammaincc(len(p), -np.log(p).sum())) if len(p) else 1.0
