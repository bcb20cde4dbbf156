"""The Gaussian mixture behind noisy samples, by penalised maximum likelihood.

The noise is N(0, I), so the noisy law is the clean mixture with I added to each covariance. EM on
the noisy data with eigenvalues held at 1 or more is therefore exact. Components are split and
merged while BIC improves, and each covariance gets the simplest form that BIC allows.

Points are columns. Shape letters: D channels, N points, M components.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from worldlemma._core.progress import Progress, silent
from worldlemma.csr.checks import Array

MAX_COMPONENTS = 96

_SEARCH_POINTS = 20_000
_FINAL_POINTS = 200_000
_SEARCH_CHANNELS = 48
_MAX_ROUNDS = 14
_PATIENCE = 2
_LEAST_POINTS = 3.0


class NoisyMixture(NamedTuple):
    """The law of the noisy points."""

    weights: Array
    """(M,)"""
    means: Array
    """(M, D)"""
    covariances: Array
    """(M, D, D), each with eigenvalues of at least 1."""
    cost: float
    """Half of BIC's penalty, in nats."""


class _Fit(NamedTuple):
    mixture: NoisyMixture
    shares: Array
    """(M, N): the responsibilities."""
    log_density: Array
    merit: float
    """Log-likelihood less cost."""


def deconvolve(
    rows: Array, generator: np.random.Generator, progress: Progress = silent
) -> NoisyMixture:
    """The mixture of centred rows (N, D) whose noise is N(0, I)."""
    points = rows[generator.permutation(len(rows))[:_FINAL_POINTS]].T.copy()
    searched = points[:, :_SEARCH_POINTS].copy()
    reduced = searched
    if len(points) > _SEARCH_CHANNELS:
        reduced = np.linalg.eigh(searched @ searched.T)[1][:, -_SEARCH_CHANNELS:].T @ searched

    best = fit = _em(reduced, np.ones((1, reduced.shape[1])), 1)
    failures = 0
    for round_ in range(_MAX_ROUNDS):
        progress("Fitting the mixture", round_, _MAX_ROUNDS)
        # After a failure, split regardless: a grid of modes may gain nothing from its first cuts.
        shares = _split(reduced, fit, generator, eagerly=failures > 0)
        fit = _em(reduced, shares, 20)
        if (merged := _merge(reduced, fit)).merit > best.merit + 1:
            best, fit, failures = merged, merged, 0
        elif (failures := failures + 1) > _PATIENCE:
            break
    start = _expect(points, _maximise(searched, best.shares))
    final = _em(points, start.shares, 100 if len(points) <= _SEARCH_CHANNELS else 5, 0.02)
    return _maximise(points, final.shares, hedged=True)


def _log_normal(points: Array, mean: Array, covariance: Array) -> Array:
    """The log-density, less its constant."""
    values, axes = np.linalg.eigh(covariance)
    values = np.maximum(values, 1)
    whitened = (axes / np.sqrt(values)).T @ (points - mean[:, None])
    return np.asarray(-(np.einsum("dn,dn->n", whitened, whitened) + np.log(values).sum()) / 2)


def _expect(points: Array, mixture: NoisyMixture) -> _Fit:
    components = zip(mixture.weights, mixture.means, mixture.covariances, strict=True)
    joint = np.stack([np.log(w) + _log_normal(points, mean, c) for w, mean, c in components])
    peak = joint.max(0)
    shares = np.exp(np.maximum(joint - peak, -60))
    total = shares.sum(0)
    log_density = peak + np.log(total)
    return _Fit(mixture, shares / total, log_density, float(log_density.sum()) - mixture.cost)


def _moments(points: Array, share: Array) -> tuple[Array, Array]:
    mean = points @ share / share.sum()
    centred = points - mean[:, None]
    return mean, (centred * share) @ centred.T / share.sum()


def _maximise(points: Array, shares: Array, *, hedged: bool = False) -> NoisyMixture:
    """The M-step. Covariances are separate or shared, whichever has the better BIC.

    With `hedged`, each moves back towards its sample covariance by James and Stein's rule, which
    recovers real structure that was too faint for BIC.
    """
    counts = shares.sum(1)
    kept = counts >= min(_LEAST_POINTS, counts.max())
    counts, dim = counts[kept], len(points)
    means, scatters = map(np.array, zip(*(_moments(points, s) for s in shares[kept]), strict=True))
    price = np.log(max(points.shape[1], 8)) / 2
    covariances, parameters, loss = _simplest(scatters, counts, price)
    pooled = np.average(scatters, 0, counts)[None], counts.sum(keepdims=True)
    shared, shared_parameters, shared_loss = _simplest(*pooled, price)
    if hedged:
        covariances, shared = _hedge(covariances, scatters, counts), _hedge(shared, *pooled)
    if shared_loss < loss:
        covariances, parameters = np.repeat(shared, len(counts), 0), shared_parameters
    cost = price * (parameters + len(counts) * (dim + 1))
    return NoisyMixture(counts / counts.sum(), means, covariances, cost)


def _simplest(scatters: Array, counts: Array, price: float) -> tuple[Array, float, float]:
    """Each scatter (M, D, D) as a diagonal, or as a sphere plus some rank, whichever costs less.

    Returns the covariances, their number of parameters and their penalised loss.
    """
    dim, each = scatters.shape[-1], np.arange(len(counts))
    values, axes = np.linalg.eigh(scatters)
    ranks = np.arange(dim)[::-1]  # choice j pools the j + 1 smallest eigenvalues
    pooled = np.cumsum(values, 1) / (dim - ranks)
    by_rank = np.where(np.tri(dim, dtype=bool), pooled[..., None], values[:, None])
    diagonals = np.diagonal(scatters, axis1=1, axis2=2)
    observed = np.concatenate([by_rank, diagonals[:, None]], 1)
    fitted = np.maximum(observed, 1)
    parameters = np.append(ranks * dim - ranks * (ranks - 1) / 2 + 1, dim)
    losses = counts[:, None] * (np.log(fitted) + observed / fitted).sum(-1) / 2 + price * parameters
    choice = losses.argmin(1)
    axes[choice == dim] = np.eye(dim)
    covariances = (axes * fitted[each, choice][:, None]) @ axes.mT
    return covariances, float(parameters[choice].sum()), float(losses[each, choice].sum())


def _hedge(targets: Array, scatters: Array, counts: Array) -> Array:
    dim = targets.shape[-1]
    departure = np.linalg.solve(targets, scatters - targets)
    chi_square = counts * np.einsum("mij,mji->m", departure, departure) / 2
    trust = np.clip(1 - dim * (dim + 1) / 2 / np.maximum(chi_square, 1e-12), 0, 1)
    values, axes = np.linalg.eigh(targets + trust[:, None, None] * (scatters - targets))
    return np.asarray((axes * np.maximum(values, 1)[:, None]) @ axes.mT)


def _em(points: Array, shares: Array, iterations: int, tolerance: float = 0.3) -> _Fit:
    fit = _expect(points, _maximise(points, shares))
    for _ in range(iterations - 1):
        previous, fit = fit, _expect(points, _maximise(points, fit.shares))
        if fit.merit < previous.merit + tolerance:
            break
    return fit


def _cuts(points: Array) -> list[Array]:
    """Ways to cut a cloud in two: across its longest, flattest and most skewed direction, and
    into core and tails. Two modes make the direction between them flat (low in kurtosis)."""
    centred = points - points.mean(1, keepdims=True)
    values, axes = np.linalg.eigh(centred @ centred.T / points.shape[1])
    whitened = (axes / np.sqrt(np.maximum(values, 1))).T @ centred
    radii = np.square(whitened).sum(0)
    _, by_kurtosis = np.linalg.eigh((whitened * radii) @ whitened.T)
    skewed = (whitened @ radii) @ whitened
    return [
        whitened[-1] > 0,
        by_kurtosis[:, 0] @ whitened > 0,
        skewed > skewed.std(),
        radii > np.quantile(radii, 0.9),
    ]


def _split(points: Array, fit: _Fit, generator: np.random.Generator, *, eagerly: bool) -> Array:
    """Responsibilities with each component split whose own points are better told as two."""
    rows, room = [], MAX_COMPONENTS - len(fit.shares)
    for share in fit.shares:
        own = points[:, generator.random(len(share)) < share]
        if not room or own.shape[1] < 4 * _LEAST_POINTS:
            rows.append(share)
            continue
        whole = _em(own, np.ones((1, own.shape[1])), 1)
        trials = [_em(own, np.stack([cut, ~cut]).astype(float), 4) for cut in _cuts(own)]
        halves = _em(own, max(trials, key=lambda trial: trial.merit).shares, 15)
        if eagerly and halves.merit <= whole.merit:
            halves = trials[0]
        if eagerly or halves.merit > whole.merit:
            rows += list(_expect(points, halves.mixture).shares * share)
            room -= 1
        else:
            rows.append(share)
    return np.array(rows)


def _merge(points: Array, fit: _Fit) -> _Fit:
    """Merge overlapping components for as long as that improves the merit."""
    while (count := len(fit.shares)) > 1:
        norms = np.linalg.norm(fit.shares, axis=1)
        overlaps = fit.shares @ fit.shares.T / np.outer(norms, norms) - 2 * np.eye(count)
        pairs = {(min(m, n), max(m, n)) for m, n in enumerate(overlaps.argmax(1).tolist())}
        ranked = sorted((_merging_loss(points, fit, list(pair)), pair) for pair in pairs)
        # Try every pair that nearly pays for itself, and failing that the cheapest alone.
        likely = [pair for loss, pair in ranked if loss < fit.mixture.cost / count]
        attempts = [likely, likely[:1]] if len(likely) > 1 else [[ranked[0][1]]]
        trials = (_em(points, _joined(fit.shares, attempt), 8) for attempt in attempts)
        better = next((trial for trial in trials if trial.merit > fit.merit), None)
        if better is None:
            break
        fit = better
    return fit


def _merging_loss(points: Array, fit: _Fit, pair: list[int]) -> float:
    """The log-likelihood lost by replacing two components with one of their joint moments."""
    share = fit.shares[pair].sum(0)
    merged = _log_normal(points, *_moments(points, share)) + np.log(share.mean())
    others = np.log(np.maximum(1 - share, 1e-300))
    return -float(np.logaddexp(others, merged - fit.log_density).sum())


def _joined(shares: Array, pairs: list[tuple[int, int]]) -> Array:
    """Responsibilities with each pair summed, skipping those that reuse a component."""
    left = dict(enumerate(shares))
    sums = [left.pop(m) + left.pop(n) for m, n in pairs if m in left and n in left]
    return np.array([*sums, *left.values()])
