"""An MDP seen through an encoder, with a model of the dynamics in the latent space.

Shape letters: S states, A actions, C cells (the distinct latents).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.mdp import (
    FiniteMDP,
    Labels,
    abstract_mdp,
    optimal_policy,
    optimal_values,
    policy_values,
)
from worldlemma_spec.outcome import Array
from worldlemma_spec.transport import euclidean_distances, optimal_couplings

__all__ = ["Abstraction", "steepest", "wasserstein_rows"]


@dataclass(frozen=True, eq=False)
class Abstraction:
    """The encoder φ sends state s to the latent `points[labels[s]]`, where `model` is an MDP.

    Attributes:
        mdp: The true MDP: P, r and γ.
        labels: Shape (S,). The cell of each state.
        points: Shape (C,) or (C, D). The cells' distinct places in a Euclidean latent space.
        model: The latent MDP on the C cells: P̃ and r̃, with the same γ.
    """

    mdp: FiniteMDP
    labels: Labels
    points: Array
    model: FiniteMDP

    @classmethod
    def averaged(
        cls, mdp: FiniteMDP, labels: ArrayLike, points: ArrayLike, weights: ArrayLike = 1
    ) -> Abstraction:
        """The model is the conditional mean given the cell, when states have these weights."""
        labels, points = np.asarray(labels, np.intp), np.asarray(points, np.float64)
        return cls(mdp, labels, points, abstract_mdp(mdp, labels, weights))

    @property
    def gamma(self) -> float:
        return self.mdp.gamma

    @cached_property
    def distances(self) -> Array:
        """d_Z between cells, shape (C, C)."""
        return euclidean_distances(self.points)

    @cached_property
    def latent_values(self) -> Array:
        """Ṽ*, shape (C,)."""
        return optimal_values(self.model)

    @cached_property
    def lipschitz(self) -> float:
        """L̃: the Lipschitz constant of Ṽ*."""
        return steepest(np.abs(self.latent_values[:, None] - self.latent_values), self.distances)

    @cached_property
    def reward_error(self) -> float:
        """δ = max |r(s, a) − r̃(φs, a)|."""
        return float(np.abs(self.mdp.rewards - self.model.rewards[self.labels]).max())

    @cached_property
    def next_latents(self) -> tuple[Array, Array]:
        """The true law of φ(s′), and the model's P̃(· | φs, a). Each has shape (S, A, C)."""
        true = self.mdp.transitions @ np.eye(len(self.points))[self.labels]
        return true, self.model.transitions[self.labels]

    @cached_property
    def transition_errors(self) -> Array:
        """W₁ between the two `next_latents`, shape (S, A)."""
        return wasserstein_rows(*self.next_latents, self.distances)

    @property
    def transition_error(self) -> float:
        """w: the largest of the `transition_errors`."""
        return float(self.transition_errors.max())

    @property
    def error(self) -> float:
        """e = δ + γ L̃ w: the most that one step of the model can be wrong, in units of value."""
        return self.reward_error + self.gamma * self.lipschitz * self.transition_error

    @cached_property
    def value_error(self) -> float:
        """Δ = max |V*(s) − Ṽ*(φs)|."""
        return float(np.abs(optimal_values(self.mdp) - self.latent_values[self.labels]).max())

    def gap(self, policy: Array) -> float:
        """max_s (V* − V^π)(s), for a policy of shape (S, A). It bounds J(π*) − J(π)."""
        return float((optimal_values(self.mdp) - policy_values(self.mdp, policy)).max())

    def optimal_lift(self) -> Array:
        """π(a | s) = π̃*(a | φs), shape (S, A)."""
        return optimal_policy(self.model)[self.labels]

    def is_lift(self, policy: Array) -> bool:
        """Whether the policy acts alike in states that share a latent."""
        return bool(np.allclose(policy, self._latent_policy(policy)[self.labels]))

    def is_optimal_lift(self, policy: Array) -> bool:
        """Whether it lifts a policy that is optimal in the model."""
        values = policy_values(self.model, self._latent_policy(policy))
        return self.is_lift(policy) and np.allclose(values, self.latent_values, rtol=0, atol=1e-9)

    def _latent_policy(self, policy: Array) -> Array:
        latent = optimal_policy(self.model)  # for cells that no state reaches
        latent[self.labels] = policy
        return latent


def steepest(changes: Array, distances: Array) -> float:
    """The largest change over distance, among pairs that are apart: a Lipschitz constant."""
    apart = distances > 0
    return float((changes[apart] / distances[apart]).max(initial=0.0))


def wasserstein_rows(first: Array, second: Array, distances: Array) -> Array:
    """W₁ between the laws along the last axis of two arrays that broadcast."""
    first, second = np.broadcast_arrays(first, second)
    rows = [law.reshape(-1, len(distances)) for law in (first, second)]
    couplings = optimal_couplings(list(zip(*rows, strict=True)), distances)
    return np.asarray((couplings * distances).sum(axis=(1, 2)).reshape(first.shape[:-1]))
