"""Group actions, with encoders that are exactly equivariant and encoders that are not."""

from __future__ import annotations

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.actions import Field, LinearAction, Permutation, Symmetry
from worldlemma_spec.strategies.encoders import bump_encoders, injective_matrices, rotations
from worldlemma_spec.strategies.latent_models import distinct_points
from worldlemma_spec.strategies.laws import lattice

__all__ = ["fields", "linear_actions", "permutation_actions", "symmetries"]


@st.composite
def linear_actions(draw: st.DrawFn, *, max_dimension: int = 3) -> LinearAction:
    """Injective linear encoders, each with a g and a ρ that it is exactly equivariant for.

    Either g is arbitrary, or ρ is an isometry of the image, where Proposition 1 bites hardest.
    Off the image, ρ is the identity.
    """
    size = draw(st.integers(1, max_dimension))
    encoder = draw(injective_matrices(size + draw(st.integers(0, 1)), size))
    inverse = np.linalg.pinv(encoder)
    if draw(st.booleans()):
        g = draw(injective_matrices(size, size))
    else:
        on_image = np.linalg.qr(encoder).R
        g = np.linalg.solve(on_image, draw(rotations(size)) @ on_image)
    off_image = np.eye(len(encoder)) - encoder @ inverse
    return LinearAction(encoder, g, encoder @ g @ inverse + off_image)


@st.composite
def permutation_actions(draw: st.DrawFn, *, max_points: int = 5) -> Permutation:
    """Arbitrary injective encoders of a few points, and a g that shuffles the points."""
    count = draw(st.integers(2, max_points))
    order = tuple(draw(st.permutations(range(count))))
    return Permutation(draw(distinct_points(count)), draw(distinct_points(count)), order)


@st.composite
def fields(
    draw: st.DrawFn, dimension: int, *, isometric: bool = False, linear: bool = True
) -> Field:
    """Latent vector fields that expand, contract, shear or rotate. They shrink to no motion."""
    matrix = draw(lattice((dimension, dimension), -4, 4)) / 2
    if isometric:
        return Field(matrix - matrix.T)
    return Field(matrix, bend=0.0 if linear else draw(st.integers(-2, 2)) / 2)


@st.composite
def symmetries(
    draw: st.DrawFn, *, isometric: bool = False, linear: bool = True, periodic: bool = False
) -> Symmetry:
    """`bump_encoders` into one to three dimensions, with `fields` that they do not follow."""
    dimension = draw(st.integers(1, 3))
    encoder = draw(bump_encoders(dimension, periodic=periodic))
    return Symmetry(encoder, draw(fields(dimension, isometric=isometric, linear=linear)))
