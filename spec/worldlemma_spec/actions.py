"""Groups that act on states and on latents, and encoders between the two.

Shape letters: B batch, N state coordinates, D latent coordinates, S points.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from worldlemma_spec.abstraction import steepest
from worldlemma_spec.outcome import Array
from worldlemma_spec.transport import euclidean_distances

__all__ = ["Curve", "Field", "LinearAction", "Permutation", "Symmetry", "circle", "spin"]

Curve = Callable[[Array], Array]
"""An encoder of the line: states (B,) to latents (B, D). It must accept complex states."""


@dataclass(frozen=True, eq=False)
class LinearAction:
    """A linear encoder φ (D, N), and one group element: g (N, N) on states, ρ (D, D) on latents."""

    encoder: Array
    g: Array
    rho: Array

    @property
    def equivariant(self) -> bool:
        """φ g = ρ φ."""
        return np.allclose(self.encoder @ self.g, self.rho @ self.encoder, rtol=1e-10, atol=1e-10)

    @property
    def upper(self) -> float:
        """L: the most that φ stretches."""
        return float(np.linalg.norm(self.encoder, 2))

    @property
    def lower(self) -> float:
        """L′: the least that φ stretches. Zero if it is not injective."""
        injective = np.linalg.matrix_rank(self.encoder) == len(self.g)
        return float(np.linalg.norm(self.encoder, -2)) if injective else 0.0

    @property
    def state_expansion(self) -> float:
        """D_S(g)."""
        return float(np.linalg.norm(self.g, 2))

    @property
    def latent_expansion(self) -> float:
        """D_Z(ρ), over the whole latent space."""
        return float(np.linalg.norm(self.rho, 2))

    @property
    def image_expansion(self) -> float:
        """D_Z(ρ), over the image of φ."""
        return float(np.linalg.norm(self.rho @ np.linalg.qr(self.encoder).Q, 2))


@dataclass(frozen=True, eq=False)
class Permutation:
    """Any encoder of S points, and a g that shuffles them. It has `LinearAction`'s measures.

    State i is encoded as latent i. g sends it to state `order[i]`, and ρ moves the latents in
    the same way, so the encoder is equivariant however crooked it is.
    """

    states: Array
    latents: Array
    order: tuple[int, ...]

    @property
    def equivariant(self) -> bool:
        return True

    @property
    def upper(self) -> float:
        return steepest(euclidean_distances(self.latents), euclidean_distances(self.states))

    @property
    def lower(self) -> float:
        before, after = euclidean_distances(self.states), euclidean_distances(self.latents)
        return float((after[before > 0] / before[before > 0]).min())

    @property
    def state_expansion(self) -> float:
        return self._expansion(self.states)

    @property
    def latent_expansion(self) -> float:
        return self._expansion(self.latents)

    @property
    def image_expansion(self) -> float:
        return self.latent_expansion

    def _expansion(self, points: Array) -> float:
        return steepest(euclidean_distances(points[list(self.order)]), euclidean_distances(points))


@dataclass(frozen=True, eq=False)
class Field:
    """The latent vector field Z(z) = A z + bend · tanh(z), with A = `matrix` of shape (D, D)."""

    matrix: Array
    bend: float = 0.0

    def __call__(self, z: Array) -> Array:
        return np.asarray(z @ self.matrix.T + self.bend * np.tanh(z), np.float64)

    @property
    def lipschitz(self) -> float:
        """L_Z, with ‖Z(x) − Z(y)‖ ≤ L_Z ‖x − y‖. The least such constant if Z is linear."""
        return float(np.linalg.norm(self.matrix, 2)) + abs(self.bend)

    @property
    def log_norm(self) -> float:
        """λ, with ⟨Z(x) − Z(y), x − y⟩ ≤ λ ‖x − y‖². At most L_Z, and it may be negative."""
        return float(np.linalg.eigvalsh(self.matrix + self.matrix.T)[-1]) / 2 + max(self.bend, 0)

    @property
    def isometric(self) -> bool:
        """Whether its flow keeps distances."""
        return self.bend == 0 and np.array_equal(self.matrix, -self.matrix.T)

    def flow(self, latents: Array, time: float) -> Array:
        """ρ(exp(time · ξ)) applied to latents (B, D): the solution of ż = Z(z)."""
        if self.bend == 0:
            from scipy.linalg import expm

            return np.asarray(latents @ expm(time * self.matrix).T, np.float64)
        from scipy.integrate import solve_ivp

        def velocity(_: float, flat: Array) -> Array:
            return self(flat.reshape(latents.shape)).ravel()

        path = solve_ivp(velocity, (0, time), latents.ravel(), "DOP853", rtol=1e-11, atol=1e-12)
        return np.asarray(path.y[:, -1].reshape(latents.shape), np.float64)


@dataclass(frozen=True, eq=False)
class Symmetry:
    """An encoder along one orbit of a one-parameter group, and the action meant for its latents.

    States are labelled by the group's own parameter, so g = exp(Lξ) sends s to s + L. Every orbit
    of every flow can be written in this way.
    """

    encoder: Curve
    field: Field

    def residual(self, states: Array) -> Array:
        """res(s) = dφ(s) − Z(φ(s)), shape (B, D). A complex step gives dφ to round-off."""
        step = 1e-30
        derivative = np.imag(self.encoder(states + step * 1j)) / step  # type: ignore[arg-type]
        return np.asarray(derivative - self.field(self.encoder(states)), np.float64)

    def lee(self, states: Array) -> float:
        """Definition 2.3: the mean of ‖res‖ under μ, which is uniform on `states`."""
        return float(np.linalg.norm(self.residual(states), axis=1).mean())

    def worst_residual(self, start: float, length: float) -> float:
        """The largest ‖res‖ on the path from `start` to `start + length`, on a fine grid."""
        path = np.linspace(start, start + length, 4001)
        return float(np.linalg.norm(self.residual(path), axis=1).max())

    def drift(self, states: Array, length: float) -> Array:
        """φ(g s) − ρ(g) φ(s) for g = exp(length · ξ), shape (B, D)."""
        return self.encoder(states + length) - self.field.flow(self.encoder(states), length)

    def defect(self, states: Array | float, length: float) -> Array:
        """The length of the `drift` from each state: the global equivariance error."""
        return np.asarray(np.linalg.norm(self.drift(np.atleast_1d(states), length), axis=1))


def circle(frequency: float) -> Curve:
    """The encoder s ↦ (cos ks, sin ks). It is exactly equivariant under `spin(k)`."""
    return lambda s: np.stack([np.cos(frequency * s), np.sin(frequency * s)], axis=1)


def spin(frequency: float) -> Field:
    """Rotation of the plane at this angular speed."""
    return Field(np.array([[0.0, -frequency], [frequency, 0.0]]))
