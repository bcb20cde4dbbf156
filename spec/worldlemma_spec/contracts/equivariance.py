"""The local equivariance error

The LEE of the auditing paper's Definition 2.3. The group acts on inputs by exp(tX) and on latents
by exp(tA). The encoder is a `Network`, which takes NumPy arrays or torch tensors. The measure may
be wrong by 0.3%, which leaves room for finite differences.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.actions import spin
from worldlemma_spec.audit.equivariance import local_equivariance_error
from worldlemma_spec.contract import Contract, within
from worldlemma_spec.encoders import Network
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.actions import fields
from worldlemma_spec.strategies.encoders import injective_matrices, networks
from worldlemma_spec.strategies.laws import lattice
from worldlemma_spec.subject import Subject

contract = Contract(
    "equivariance",
    "measure(encoder, inputs (B, N), X (N, N), A (D, D)) -> the mean of ‖dφ(x) X x − A φ(x)‖",
    alike=within(1e-5, 1e-3),
)


class Case(NamedTuple):
    """The measure's four arguments."""

    encoder: Network
    inputs: Array
    generator: Array
    latent_generator: Array


@st.composite
def _cases(draw: st.DrawFn, *, equivariant: bool = False, invariance: bool = False) -> Case:
    size = draw(st.integers(1, 3))
    encoder = (
        Network.linear(draw(injective_matrices(size, size))) if equivariant else draw(networks())
    )
    inputs = draw(lattice((draw(st.integers(2, 4)), encoder.inputs), -4, 4)) / 4
    generator = draw(fields(encoder.inputs)).matrix
    if equivariant:
        (matrix,) = encoder.weights
        return Case(encoder, inputs, generator, matrix @ generator @ np.linalg.inv(matrix))
    still = np.zeros((encoder.outputs, encoder.outputs))
    return Case(
        encoder, inputs, generator, still if invariance else draw(fields(len(still))).matrix
    )


def _judge(measure: Subject, case: Case) -> Outcome:
    return local_equivariance_error(*case, measure(*case).scalar(), rtol=3e-3).about("LEE")


_PLANE = Network.linear(np.eye(2)), np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 4.0]])


@contract.clause(
    case=_cases(equivariant=True), pinned=[{"case": Case(*_PLANE, spin(1).matrix, spin(1).matrix)}]
)
def zero_if_equivariant(measure: Subject, case: Case) -> Outcome:
    """An exactly equivariant encoder scores 0, however fast its latent moves."""
    return _judge(measure, case)


@contract.clause(
    case=_cases(invariance=True), pinned=[{"case": Case(*_PLANE, spin(1).matrix, spin(0).matrix)}]
)
def trivial_latent_action(measure: Subject, case: Case) -> Outcome:
    """With A = 0 it gives the mean speed of the latent."""
    return _judge(measure, case)


@contract.clause(case=_cases(), pinned=[{"case": Case(*_PLANE, spin(2).matrix, np.eye(2))}])
def any_actions(measure: Subject, case: Case) -> Outcome:
    """For any encoder and any two actions it gives the mean residual."""
    return _judge(measure, case)


def _residuals(encoder: Network, inputs: Array, generator: Array, latent: Array) -> Array:
    derivatives = np.array([encoder.jacobian(x) @ generator @ x for x in inputs])
    return np.asarray(np.linalg.norm(derivatives - encoder(inputs) @ latent.T, axis=1))


@contract.mistake("leaves out the latent action")
def _invariance(encoder: Network, inputs: Array, generator: Array, latent: Array) -> Any:
    """That is the paper's printed estimator, which measures invariance. Subtract A φ(x)."""
    return _residuals(encoder, inputs, generator, 0 * latent).mean()


@contract.mistake("reverses or transposes an action")
def _backwards(encoder: Network, inputs: Array, generator: Array, latent: Array) -> Iterator[Any]:
    """Both act on columns, so on rows they are x @ X.T and z @ A.T, and they run the same way."""
    for pair in ((generator, -latent), (generator, latent.T), (generator.T, latent)):
        yield _residuals(encoder, inputs, *pair).mean()


@contract.mistake("divides a central difference by ε")
def _doubled(*case: Any) -> Any:
    """The two points are 2ε apart."""
    return 2 * _residuals(*case).mean()


@contract.mistake("takes the root mean square or the largest residual")
def _other_average(*case: Any) -> Iterator[Any]:
    """Definition 2.3 is the mean of the norms."""
    yield from (np.sqrt(np.mean(_residuals(*case) ** 2)), _residuals(*case).max())
