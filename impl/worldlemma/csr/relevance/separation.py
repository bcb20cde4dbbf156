"""Undoing a linear mixing of processes that are independent of one another.

Shape letters: N rows, D channels, P lags, K kept sources, M other sources, O outputs.
"""

from __future__ import annotations

import numpy as np

from worldlemma.csr.checks import Array
from worldlemma.csr.relevance.series import Regression, Series

_SWEEPS = 60
_LEAST_CURVATURE = 0.1
_REFINEMENTS = 3
_LEAK_PRIOR = 0.1  # the standard deviation of a leak that `separate` leaves


def lagged_covariances(series: Series, values: Array) -> Array:
    """(P, D, P, D): of `values` (N, D) now and at earlier steps.

    What the actions explain is left in: without it, a body that obeys them would hardly show.
    """
    rows, lags = np.flatnonzero(series.ages >= series.order), np.arange(series.order + 1)
    windows = values[rows[:, None] - lags].reshape(len(rows), -1)
    covariance = np.cov(windows, rowvar=False, bias=True) + 1e-7 * np.eye(windows.shape[1])
    return np.asarray(covariance.reshape(len(lags), -1, len(lags), values.shape[1]))


def contrast(unmixing: Array, covariances: Array) -> tuple[float, Array]:
    """Minus the log likelihood of a row, if the sources are independent autoregressions:

        ½ Σ_i log σ_i² - log |det W|,     σ_i² the variance of source i given its own past.

    Also gives (D, D, D): for each i, the sources' covariance behind i's whitening filter.
    """
    lags, size = covariances.shape[:2]
    half = (covariances.reshape(-1, size) @ unmixing.T).reshape(lags, size, lags, size)
    precisions = np.linalg.inv(np.einsum("ic,kcli->ikl", unmixing, half))
    variances = 1 / precisions[:, 0, 0]
    filters = precisions[:, 0] * variances[:, None]
    once = (filters @ covariances.reshape(lags, -1)).reshape(size, size, lags, size)
    filtered = unmixing @ np.einsum("icld,il->icd", once, filters) @ unmixing.T
    return float(np.log(variances).sum() / 2 - np.linalg.slogdet(unmixing)[1]), filtered


def separate(series: Series, values: Array) -> Array:
    """The matrix W (D, D) that minimises `contrast` for white values (N, D), with unit rows.

    Sources are told apart by their spectra. Those that depend on one another, or share a spectrum,
    come out as some basis of their joint space. Each step is Newton's, pair by pair.
    """
    covariances = lagged_covariances(series, values)
    memory = covariances[0, :, 1:4].mean(1)
    unmixing = np.linalg.eigh(memory + memory.T)[1].T
    loss, filtered = contrast(unmixing, covariances)
    own, identity = np.arange(len(unmixing)), np.eye(len(unmixing))
    for _ in range(_SWEEPS):
        variances = filtered[own, own, own][:, None]
        slope = filtered[own, own] / variances - identity
        curvature = filtered.diagonal(0, 1, 2) / variances * (1 + _LEAST_CURVATURE)
        step = (slope.T - curvature.T * slope) / (curvature * curvature.T - 1)
        for length in 0.5 ** np.arange(6):
            tried = unmixing + length * step @ unmixing
            tried /= np.linalg.norm(tried, axis=1, keepdims=True)
            lower, behind = contrast(tried, covariances)
            if lower < loss:
                break
        if lower > loss - 0.1 / len(values):  # a tenth of a nat in all
            break
        unmixing, loss, filtered = tried, lower, behind
    return np.asarray(unmixing)


def forecast(series: Series, kept: Array) -> tuple[Regression, Array]:
    """The next values of `kept` (N, K) and the reward, from the past. Also the rows it fits."""
    rows = np.flatnonzero(series.continues)
    past = [series.history(each)[rows].reshape(len(rows), -1) for each in (kept, series.actions)]
    targets = np.column_stack([kept[rows + 1], series.rewards[rows]])
    return Regression(np.column_stack([past[0], past[1] / 2]), targets), rows


def leaks(series: Series, kept: Array, others: Array) -> Array:
    """The matrix L (K, M) that makes `kept` - L `others` and the rewards most predictable.

    Spectra cannot part a pendulum from a sinusoid of its own frequency, but its nonlinear laws
    can. These are Gauss-Newton steps on the log variances of `forecast`'s errors.
    """
    (_, size), theirs = kept.shape, series.history(others).astype(np.float32)
    found = np.zeros(size * others.shape[1])
    for _ in range(_REFINEMENTS):
        fit, rows = forecast(series, kept - others @ found.reshape(size, -1).T)
        curvature, slope = np.eye(len(found)) / _LEAK_PRIOR**2, found / _LEAK_PRIOR**2
        for output, errors in enumerate(fit.residuals.T):
            slopes = fit.slopes(output)[:, : theirs.shape[1] * size].reshape(len(rows), -1, size)
            change = slopes.swapaxes(1, 2).astype(np.float32) @ theirs[rows]
            if output < size:
                change[:, output] -= others[rows + 1]
            jacobian, variance = change.reshape(len(rows), -1), errors.var() + 1e-6
            curvature += jacobian.T @ jacobian / variance
            slope += errors @ jacobian / variance
        found -= np.linalg.solve(curvature, slope)
    return found.reshape(size, -1)
