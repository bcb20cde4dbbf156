"""Latent codes whose dependence is known exactly.

Shape letters: N atoms, K factors, D latent units, B samples. Logarithms are natural.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.abstraction import steepest
from worldlemma_spec.mdp import require_laws
from worldlemma_spec.outcome import Array
from worldlemma_spec.transport import euclidean_distances

__all__ = ["Coding", "GaussianSample", "entropy", "gaussian_tc", "total_correlation"]


def entropy(values: Array, masses: Array) -> float:
    """H of a variable that equals `values[i]` with positive chance `masses[i]`."""
    return float(-masses @ np.log(_alike(values) @ masses))


def total_correlation(values: Array, masses: Array) -> float:
    """Definition 2.2: KL(p(Z) ‖ Π p(Z_i)), where Z = `values[i]` with chance `masses[i]`."""
    product = np.prod([_alike(column) @ masses for column in values.T], axis=0)
    return float(masses @ np.log(_alike(values) @ masses / product))


def gaussian_tc(covariance: Array) -> float:
    """The total correlation of a Gaussian: −½ log det R, with R its correlation matrix."""
    deviations = np.sqrt(np.diag(covariance))
    return float(-np.linalg.slogdet(covariance / np.outer(deviations, deviations))[1] / 2)


def _alike(values: Array) -> Array:
    """(N, N): one where two atoms have the same value."""
    rows = values.reshape(len(values), -1)
    return np.asarray((rows[:, None] == rows).all(axis=-1), np.float64)


@dataclass(init=False, eq=False)
class Coding:
    """N states, each with its chance, true factors F, code Z = φ(S) and reward for one action.

    Attributes:
        masses: Shape (N,), all positive.
        factors: Shape (N, K), no two rows alike.
        codes: Shape (N, D).
        rewards: Shape (N,).
    """

    masses: Array
    factors: Array
    codes: Array
    rewards: Array

    def __init__(
        self, masses: ArrayLike, factors: ArrayLike, codes: ArrayLike, rewards: ArrayLike
    ) -> None:
        self.masses, self.rewards = np.array(masses, np.float64), np.array(rewards, np.float64)
        self.factors = np.array(factors, np.float64).reshape(len(self.masses), -1)
        self.codes = np.array(codes, np.float64).reshape(len(self.masses), -1)
        require_laws("masses", self.masses)
        if not self.masses.all() or len(np.unique(self.factors, axis=0)) < len(self.masses):
            raise ValueError("each state needs a positive mass, and factors of its own")

    def unexplained(self, values: Array) -> Array:
        """X − E[X | Z] in each state, for X of shape (N,) or (N, K)."""
        weights = _alike(self.codes) * self.masses
        return np.asarray(values - weights / weights.sum(axis=1, keepdims=True) @ values)

    @property
    def reward_error(self) -> float:
        """δ = max |r − E[r | Z]|."""
        return float(np.abs(self.unexplained(self.rewards)).max())

    @property
    def rms_error(self) -> float:
        """RMMSE(R | Z) = √E[(r − E[r | Z])²]."""
        return float(np.sqrt(self.masses @ self.unexplained(self.rewards) ** 2))

    @property
    def mmse(self) -> float:
        """MMSE(F | Z) = E‖F − E[F | Z]‖²."""
        return float(self.masses @ (self.unexplained(self.factors) ** 2).sum(axis=1))

    @property
    def tc(self) -> float:
        """TC(Z)."""
        return total_correlation(self.codes, self.masses)

    @property
    def information_loss(self) -> float:
        """H(F | Z)."""
        return max(0.0, entropy(self.factors, self.masses) - entropy(self.codes, self.masses))

    @property
    def lipschitz(self) -> float:
        """L_r: the reward's Lipschitz constant in the factors."""
        return steepest(euclidean_distances(self.rewards), euclidean_distances(self.factors))

    @property
    def diameter(self) -> float:
        """d: the largest distance between two states' factors."""
        return float(euclidean_distances(self.factors).max())


@dataclass(frozen=True, eq=False)
class GaussianSample:
    """B Gaussian-looking rows whose sample mean and covariance (ddof = 1) are exactly as given.

    Sampling noise is then no part of the question: every estimator of the Gaussian TC has the
    same number to find.

    Attributes:
        correlation: Shape (D, D), positive definite.
        count: B, which must exceed D.
        scales, means: Each unit's standard deviation and mean; a number or shape (D,).
    """

    correlation: Array
    count: int
    scales: Array | float = 1.0
    means: Array | float = 0.0

    @cached_property
    def rows(self) -> Array:
        """Shape (B, D)."""
        noise = np.random.default_rng(0).standard_normal((self.count, len(self.correlation)))
        white = np.linalg.qr(noise - noise.mean(axis=0)).Q * np.sqrt(self.count - 1)
        standard = white @ np.linalg.cholesky(self.correlation).T
        return np.asarray(self.means + self.scales * standard, np.float64)
