"""An encoder's local Lipschitz constant

The encoder is a `Network`. It takes NumPy arrays or torch tensors, so the estimator
may use finite differences or automatic differentiation. It may be wrong by 0.4%, which leaves an
iterative method room to stop.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from worldlemma_spec.audit.probes import local_lipschitz, probe_lengths
from worldlemma_spec.contract import Contract
from worldlemma_spec.encoders import Network
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.encoders import networks, wide_matrices
from worldlemma_spec.strategies.laws import lattice
from worldlemma_spec.subject import Subject

contract = Contract(
    "lipschitz", "estimator(encoder, point (N,)) -> the largest singular value of its Jacobian"
)


def _judge(estimator: Subject, encoder: Network, point: Array) -> Outcome:
    estimate = estimator(encoder, point).scalar()
    # The absolute part is for finite differences where the derivative vanishes.
    outcome = local_lipschitz(encoder.jacobian(point), estimate, rtol=4e-3, tol=1e-5)
    return outcome.about("the Lipschitz constant")


@contract.clause(
    matrix=lattice((2, 3), -4, 4) | lattice((3, 2), -4, 4),
    pinned=[
        {"matrix": np.diag([3.0, 1.0])},
        {"matrix": np.array([[0.0, 2.0], [0.0, 0.0]])},  # both eigenvalues are zero
        {"matrix": np.array([[1.0, -1.0]])},  # a start of all ones is in the kernel
        {"matrix": np.zeros((2, 2))},
    ],
)
def linear_maps(estimator: Subject, matrix: Array) -> Outcome:
    """For a linear map it gives the spectral norm."""
    return _judge(estimator, Network.linear(matrix), np.ones(matrix.shape[1]))


@contract.clause(
    encoder=networks(),
    point=lattice((3,), -4, 4).map(lambda point: point / 4),
    pinned=[{"encoder": Network((np.eye(1),) * 2, (np.zeros(1),) * 2), "point": np.ones(1)}],
)
def at_the_point(estimator: Subject, encoder: Network, point: Array) -> Outcome:
    """For a network it gives the slope at the point, not a bound for all points."""
    return _judge(estimator, encoder, point[: encoder.inputs])


@contract.clause(
    matrix=wide_matrices(), pinned=[{"matrix": np.diag(0.98 ** np.arange(64))}], effort=0.25
)
def many_dimensions(estimator: Subject, matrix: Array) -> Outcome:
    """In 64 dimensions it finds the top direction, which random probes miss."""
    return _judge(estimator, Network.linear(matrix), np.ones(len(matrix)))


@contract.mistake("takes another norm of the Jacobian")
def _other_norm(encoder: Network, point: Array) -> Iterator[Any]:
    """NumPy's and torch's default is the Frobenius norm. Ask for ord=2."""
    orders: tuple[Any, ...] = ("fro", 1, np.inf)
    yield from (np.linalg.norm(encoder.jacobian(point), order) for order in orders)


@contract.mistake("returns the square")
def _eigenvalue(encoder: Network, point: Array) -> Any:
    """The top eigenvalue of JᵀJ is σ². Take its root."""
    return np.linalg.norm(encoder.jacobian(point), 2) ** 2


@contract.mistake("multiplies the layers' norms")
def _global_bound(encoder: Network, point: Array) -> Any:
    """That bounds the slope everywhere, loosely. Differentiate at the point."""
    return np.prod([np.linalg.norm(weight, 2) for weight in encoder.weights])


@contract.mistake("takes the longest of some random probes")
def _probes(encoder: Network, point: Array) -> Iterator[Any]:
    """In many dimensions they all miss the top direction. Iterate with JᵀJ."""
    lengths = probe_lengths(encoder.jacobian(point))
    if len(point) >= 32:  # whatever the seed, the longest then lies in this narrow range
        yield from np.geomspace(np.quantile(lengths, 0.9), 1.1 * lengths.max(), 2000)
