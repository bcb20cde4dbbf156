"""Probability laws on ℝ^D whose moments, scores and posteriors are known exactly."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.mdp import require_laws
from worldlemma_spec.outcome import Array

__all__ = [
    "DiscreteLaw",
    "Gaussian",
    "GaussianMixture",
    "RippledGaussian",
    "common_support",
    "matrix_root",
    "normal_quadrature",
    "standard_points",
]


@dataclass(init=False, eq=False)
class DiscreteLaw:
    """Masses of shape (N,) on points of shape (N, D). Points on a line may be given as (N,)."""

    points: Array
    masses: Array

    def __init__(self, points: ArrayLike, masses: ArrayLike) -> None:
        self.masses = np.array(masses, dtype=np.float64)
        self.points = np.array(points, dtype=np.float64).reshape(len(self.masses), -1)
        require_laws("masses", self.masses)

    @property
    def second_moment(self) -> float:
        """E|X|²."""
        return float(self.masses @ (self.points**2).sum(axis=1))


def common_support(first: DiscreteLaw, second: DiscreteLaw) -> tuple[Array, Array, Array]:
    """The distinct points of both laws, and the mass that each law puts on them."""
    points, where = np.unique(np.vstack([first.points, second.points]), axis=0, return_inverse=True)
    placed = np.eye(len(points))[where.ravel()]
    split = len(first.masses)
    return points, first.masses @ placed[:split], second.masses @ placed[split:]


@dataclass(init=False, eq=False)
class Gaussian:
    """N(mean, covariance), of shapes (D,) and (D, D). `Gaussian(0, 4)` has variance 4."""

    mean: Array
    covariance: Array

    def __init__(self, mean: ArrayLike, covariance: ArrayLike) -> None:
        self.mean = np.array(mean, dtype=np.float64, ndmin=1)
        self.covariance = np.array(covariance, dtype=np.float64, ndmin=2)
        if self.mean.ndim != 1 or self.covariance.shape != (self.dimension, self.dimension):
            raise ValueError(
                "mean must have shape (D,) and covariance (D, D); "
                f"got {self.mean.shape} and {self.covariance.shape}"
            )
        lowest = np.linalg.eigvalsh(self.covariance)[0] + 1e-12 * np.trace(self.covariance)
        if not (np.allclose(self.covariance, self.covariance.T) and lowest >= 0):
            raise ValueError("covariance must be symmetric and positive semi-definite")

    @classmethod
    def standard(cls, dimension: int) -> Gaussian:
        """N(0, I)."""
        return cls(np.zeros(dimension), np.eye(dimension))

    @classmethod
    def fit(cls, samples: Array) -> Gaussian:
        """The Gaussian with the mean and covariance of the rows of `samples` (no correction)."""
        return cls(samples.mean(axis=0), np.cov(samples, rowvar=False, ddof=0))

    @property
    def dimension(self) -> int:
        return len(self.mean)

    @property
    def moments(self) -> Array:
        """The mean stacked on the covariance, shape (D + 1, D)."""
        return np.vstack([self.mean, self.covariance])

    @property
    def second_moment(self) -> float:
        """E|X|²."""
        return float(self.mean @ self.mean + np.trace(self.covariance))

    def noised(self, scale: float, variance: float) -> Gaussian:
        """The law of scale · X + √variance · Z, for an independent Z ~ N(0, I)."""
        noise = variance * np.eye(self.dimension)
        return Gaussian(scale * self.mean, scale**2 * self.covariance + noise)

    def diffused(self, alpha_bar: float) -> Gaussian:
        """The law of √ᾱ X + √(1 − ᾱ) Z."""
        return self.noised(np.sqrt(alpha_bar), 1 - alpha_bar)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Independent draws, shape (count, D)."""
        return self.transform(rng.standard_normal((count, self.dimension)))

    def transform(self, z: Array) -> Array:
        """mean + covariance^½ z: carries draws from N(0, I), shape (N, D), to this law."""
        return np.asarray(self.mean + z @ matrix_root(self.covariance))

    def score(self, x: Array) -> Array:
        """∇ log p at points of shape (N, D). The covariance must be invertible."""
        return np.asarray(np.linalg.solve(self.covariance, (self.mean - x).T).T, np.float64)

    def log_density(self, x: Array) -> Array:
        """log p at points of shape (N, D)."""
        exponent = ((x - self.mean) * self.score(x)).sum(axis=1)
        return np.asarray((exponent - np.linalg.slogdet(2 * np.pi * self.covariance)[1]) / 2)

    def posterior_mean(self, noisy: Array, noise_std: float) -> Array:
        """E[X | X + noise_std · Z = noisy], by conditioning the joint Gaussian."""
        gain = np.linalg.solve(self.noised(1, noise_std**2).covariance, self.covariance)
        return np.asarray(self.mean + (noisy - self.mean) @ gain, np.float64)

    def kl(self, other: Gaussian) -> float:
        """KL(self ‖ other) in nats. Both covariances must be invertible."""
        ratio = np.linalg.solve(other.covariance, self.covariance)
        shift = self.mean - other.mean
        mahalanobis = shift @ np.linalg.solve(other.covariance, shift)
        spread = np.trace(ratio) - self.dimension - np.linalg.slogdet(ratio)[1]
        return float(mahalanobis + spread) / 2

    def squared_w2(self, other: Gaussian) -> float:
        """W₂² = |m₁ − m₂|² + tr(A + B − 2 (A^½ B A^½)^½), for covariances A and B."""
        product = matrix_root(other.covariance) @ matrix_root(self.covariance)
        cross = np.linalg.norm(product, "nuc")  # tr (A^½ B A^½)^½, without a second square root
        spread = np.trace(self.covariance + other.covariance) - 2 * cross
        return float(((self.mean - other.mean) ** 2).sum() + max(spread, 0))


@dataclass(init=False, eq=False)
class GaussianMixture:
    """Draws from `components[i]` with chance `weights[i]`, which are positive; equal by default."""

    components: tuple[Gaussian, ...]
    weights: Array

    def __init__(self, *components: Gaussian, weights: ArrayLike | None = None) -> None:
        self.components = components
        equal = np.ones(len(components)) / len(components)
        self.weights = equal if weights is None else np.array(weights, dtype=np.float64)
        require_laws("weights", self.weights)

    @property
    def dimension(self) -> int:
        return self.components[0].dimension

    def noised(self, scale: float, variance: float) -> GaussianMixture:
        """The law of scale · X + √variance · Z."""
        parts = (part.noised(scale, variance) for part in self.components)
        return GaussianMixture(*parts, weights=self.weights)

    def diffused(self, alpha_bar: float) -> GaussianMixture:
        """The law of √ᾱ X + √(1 − ᾱ) Z."""
        return self.noised(np.sqrt(alpha_bar), 1 - alpha_bar)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Independent draws, shape (count, D)."""
        draws = np.stack([part.sample(count, rng) for part in self.components])
        return draws[rng.choice(len(self.weights), size=count, p=self.weights), np.arange(count)]

    def score(self, x: Array) -> Array:
        """∇ log p at points of shape (N, D)."""
        return self._blend(x, [part.score(x) for part in self.components])

    def posterior_mean(self, noisy: Array, noise_std: float) -> Array:
        """E[X | X + noise_std · Z = noisy], by Bayes' rule over the components."""
        means = [part.posterior_mean(noisy, noise_std) for part in self.components]
        return self.noised(1, noise_std**2)._blend(noisy, means)

    def _blend(self, x: Array, values: list[Array]) -> Array:
        """Average one value per component by the chance that x came from it."""
        log_densities = np.stack([part.log_density(x) for part in self.components])
        odds = self.weights[:, None] * np.exp(log_densities - log_densities.max(axis=0))
        return np.asarray(np.einsum("kn,knd->nd", odds / odds.sum(axis=0), np.stack(values)))


@dataclass(frozen=True)
class RippledGaussian:
    """The density N(x; 0, 1/precision) · (1 + amplitude · sin(frequency · x)) on the line.

    With |amplitude| < 1 these laws meet Assumption 2 of the CSR-ADM paper, as few others do.
    """

    precision: float
    amplitude: float
    frequency: float

    def ripple(self, x: Array) -> Array:
        """The density divided by exp(−precision · x² / 2): the paper's f."""
        height = np.sqrt(self.precision / (2 * np.pi))
        return np.asarray(height * (1 + self.amplitude * np.sin(self.frequency * x)))

    def density(self, x: Array) -> Array:
        """p(x), entry by entry."""
        return np.asarray(np.exp(-self.precision * x**2 / 2) * self.ripple(x))

    def diffused(self, alpha_bar: float) -> RippledGaussian:
        """The law of √ᾱ X + √(1 − ᾱ) Z. Noise damps the ripple exponentially in frequency²."""
        spread = alpha_bar + self.precision * (1 - alpha_bar)
        damping = np.exp(-(self.frequency**2) * (1 - alpha_bar) / (2 * spread))
        frequency = self.frequency * np.sqrt(alpha_bar) / spread
        return RippledGaussian(self.precision / spread, self.amplitude * damping, frequency)


def standard_points(dimension: int) -> Array:
    """The 2D points ±√D e_i. Their mean is 0 and their covariance I, exactly.

    They stand in for draws from N(0, I) wherever only two moments matter, with no sampling error.
    """
    return np.asarray(np.sqrt(dimension) * np.vstack([np.eye(dimension), -np.eye(dimension)]))


def normal_quadrature(order: int) -> tuple[Array, Array]:
    """Gauss-Hermite nodes z and weights w, with E f(Z) ≈ Σ w f(z) for Z ~ N(0, 1)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    return nodes, weights / weights.sum()


def matrix_root(matrix: Array) -> Array:
    """The positive semi-definite square root. Eigenvalues at round-off level count as zero."""
    values, vectors = np.linalg.eigh(matrix)
    values = np.where(values > 1e-14 * values[-1], values, 0)
    return np.asarray(vectors * np.sqrt(values) @ vectors.T, np.float64)
