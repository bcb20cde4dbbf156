"""Gaussian mixtures, for which the best possible denoiser is known."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from scipy.stats import multivariate_normal

from worldlemma.csr import Denoiser

Array = NDArray[Any]


@dataclass(frozen=True)
class NoisyMixture:
    """Weights (M,), means (M, D) and covariances (M, D, D) of a law, and its sensor's noise."""

    weights: Array
    means: Array
    covariances: Array
    noise_std: Array

    def draw(self, count: int, generator: np.random.Generator) -> tuple[Array, Array]:
        """Clean samples, and the same with noise."""
        picks = generator.choice(len(self.weights), count, p=self.weights)
        spread, noise = generator.standard_normal((2, count, self.means.shape[1]))
        roots = np.linalg.cholesky(self.covariances)[picks]
        clean = self.means[picks] + np.einsum("nde,ne->nd", roots, spread)
        return clean, clean + self.noise_std * noise

    def posterior_mean(self, noisy: Array) -> Array:
        """The Bayes estimate."""
        logits, estimates = [], []
        for weight, mean, clean in zip(self.weights, self.means, self.covariances, strict=True):
            total = clean + np.diag(self.noise_std**2)
            logits.append(np.log(weight) + multivariate_normal(mean, total).logpdf(noisy))
            estimates.append(mean + (noisy - mean) @ np.linalg.solve(total, clean))
        return np.asarray(np.einsum("mn,mnd->nd", softmax(logits, axis=0), estimates))


def _round(means: Any, std: float, noise_std: float, weights: Any = None) -> NoisyMixture:
    count, dim = np.shape(means)
    weights = np.ones(count) if weights is None else np.array(weights)
    covariances = np.tile(std**2 * np.eye(dim), (count, 1, 1))
    return NoisyMixture(
        weights / weights.sum(), np.array(means, float), covariances, np.full(dim, noise_std)
    )


def _correlated(count: int, dim: int) -> NoisyMixture:
    generator = np.random.default_rng(count * dim)
    roots = generator.standard_normal((count, dim, dim)) * 0.5 / np.sqrt(dim)
    return NoisyMixture(
        generator.dirichlet(np.full(count, 3.0)),
        generator.standard_normal((count, dim)) * 2 / dim**0.25,
        roots @ roots.mT + 0.01 * np.eye(dim),
        np.full(dim, 0.5),
    )


def _in_other_units() -> NoisyMixture:
    mixture, scale = _correlated(4, 3), np.array([0.05, 1.0, 300.0])
    return NoisyMixture(
        mixture.weights,
        mixture.means * scale + [5.0, -1e4, 1e7],
        mixture.covariances * np.outer(scale, scale),
        scale * [0.3, 0.5, 0.8],
    )


def _parallel_bars() -> NoisyMixture:
    bars = _round([[0, -1], [0, 1]], 1.0, 0.4)
    return NoisyMixture(bars.weights, bars.means, bars.covariances * [9, 0.02], bars.noise_std)


_ANGLES = np.arange(8) * np.pi / 4
MIXTURES: dict[str, Callable[[], NoisyMixture]] = {
    "two modes, 1-D": lambda: _round([[-1], [1]], 0.2, 0.5),
    "two modes, 2-D": lambda: _round([[-0.7, -0.7], [0.7, 0.7]], 0.2, 0.5),
    "a rare mode": lambda: _round([[-2], [0], [4]], 0.2, 0.5, weights=[0.29, 0.7, 0.01]),
    "ring of 8": lambda: _round(2 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1), 0.1, 0.5),
    "grid of 25": lambda: _round(2 * np.indices((5, 5)).reshape(2, -1).T, 0.15, 0.5),
    "parallel bars": _parallel_bars,
    "5 correlated, 8-D": lambda: _correlated(5, 8),
    "8 modes, 32-D": lambda: _round(np.random.default_rng(0).normal(0, 0.6, (8, 32)), 0.2, 0.5),
    "shifted and scaled": _in_other_units,
}


def sliced_distance(left: Array, right: Array) -> float:
    """W_1 between two samples of one size, averaged over 64 fixed directions."""
    directions = np.random.default_rng(0).standard_normal((left.shape[1], 64))
    directions /= np.linalg.norm(directions, axis=0)
    return float(np.abs(np.sort(left @ directions, 0) - np.sort(right @ directions, 0)).mean())


def measure(
    mixture: NoisyMixture, seed: int, *, samples: int = 20_000, draws: int = 20_000, **options: Any
) -> dict[str, float]:
    """Errors on fresh samples, and distances to the clean law, in units of the noise."""
    generator, unit = np.random.default_rng(seed), mixture.noise_std
    denoiser = Denoiser(unit, seed=seed, **options).fit(mixture.draw(samples, generator)[1])
    clean, noisy = mixture.draw(20_000, generator)
    other = mixture.draw(draws, generator)[0] / unit
    error, best = (
        float(np.mean(((estimate - clean) / unit) ** 2))
        for estimate in (denoiser.denoise(noisy), mixture.posterior_mean(noisy))
    )
    return {
        "error": error,
        "bayes_error": best,
        "ratio": error / best,
        "w1_samples": sliced_distance(denoiser.sample(draws) / unit, other),
        "w1_noisy": sliced_distance(noisy[:draws] / unit, other),
        "w1_clean": sliced_distance(clean[:draws] / unit, other),
    }
