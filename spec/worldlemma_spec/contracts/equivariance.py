"""The contract for a measure of the local equivariance error, Definition 2.3.

The group acts on inputs by exp(tX) and on latents by exp(tA). The encoder is a `Network`, which
takes NumPy arrays or torch tensors. The measure may be wrong by 0.3%, which leaves
room for finite differences.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.actions import spin
from worldlemma_spec.audit.equivariance import local_equivariance_error
from worldlemma_spec.contract import Contract
from worldlemma_spec.encoders import Network
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.actions import fields
from worldlemma_spec.strategies.encoders import injective_matrices, networks
from worldlemma_spec.strategies.laws import lattice
from worldlemma_spec.subject import Subject

contract = Contract(
    "equivariance",
    "measure(encoder, inputs (B, N), X (N, N), A (D, D)) -> the mean of ‖dφ(x) X x − A φ(x)‖",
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
    return local_equivariance_error(*case, measure(*case).scalar(), rtol=3e-3)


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
