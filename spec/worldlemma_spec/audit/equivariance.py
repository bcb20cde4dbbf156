"""Measuring equivariance

Definition 2.3 compares the encoder's derivative along a symmetry with the latent action's vector
field. Section 3.2 and Eq. 11 estimate it by a finite difference of the encoder alone:

    printed LEE = ‖φ(T_ε x) − φ(T_−ε x)‖ / 2ε

Notation:
    φ, dφ      the encoder, and its derivative
    T_g, T_ε   the symmetry acting on inputs: by g, and by a small step ε
    ρ(g), Z    its action on latents, and that action's vector field
    X, A       the generators of linear actions on inputs and on latents
    z, ż       a latent, and its velocity under the symmetry
    LEE, L_F   the local equivariance error, and the global defect
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.actions import Curve, Field, Symmetry, circle, spin
from worldlemma_spec.encoders import Network
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim

FIVE_DEGREES = float(np.radians(5))
ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


def printed_lee(encoder: Curve, states: Array, epsilon: float = FIVE_DEGREES) -> float:
    """The mean of the printed estimator over states, for the symmetry s ↦ s + t."""
    change = encoder(states + epsilon) - encoder(states - epsilon)
    return float(np.linalg.norm(change, axis=1).mean() / (2 * epsilon))


@claim("audit.eq-10", source="Eq. 10, Section 2.2.3", status=Status.PREMISE)
def is_equivariant(symmetry: Symmetry, states: Array, length: float) -> Outcome:
    """The encoder is equivariant: transforming and encoding commute.

        φ(T_g s) = ρ(g) φ(s)

    The defect L_F is the supremum of the mismatch. It can be infinite unless g is kept to a
    bounded set.
    """
    return Outcome(lhs=symmetry.defect(states, length), relation="==", rhs=0, tol=1e-9)


@is_equivariant.example
def matching_frequencies() -> Outcome:
    """φ = (cos 5s, sin 5s), with the latent turning at frequency 5."""
    return is_equivariant(Symmetry(circle(5), spin(5)), ANGLES, 1)


@is_equivariant.counterexample
def mismatched_frequencies() -> Outcome:
    """The same encoder, with the latent turning at frequency 4."""
    return is_equivariant(Symmetry(circle(5), spin(4)), ANGLES, 1)


@claim(
    "audit.definition-2.3",
    source="Definition 2.3",
    status=Status.AS_PRINTED,
    against=Against.SHIPPED,
)
def local_equivariance_error(
    encoder: Network,
    inputs: Array,
    generator: Array,
    latent_generator: Array,
    estimate: float,
    *,
    rtol: float = 1e-6,
) -> Outcome:
    """LEE is the mean mismatch between the encoder's Lie derivative and the latent action.

        LEE = E ‖dφ(x) X x − A φ(x)‖

    Here the group acts on inputs by exp(tX) and on latents by exp(tA). LEE is zero for an
    equivariant encoder.
    """
    derivatives = np.array([encoder.jacobian(x) @ generator @ x for x in inputs])
    residuals = derivatives - encoder(inputs) @ latent_generator.T
    scale = np.abs(derivatives).max() + np.abs(residuals).max()
    return Outcome(
        lhs=estimate,
        relation="==",
        rhs=np.linalg.norm(residuals, axis=1).mean(),
        rtol=rtol,
        tol=1e-9 + rtol * scale / 10,  # the two terms cancel, and their errors do not
    )


@local_equivariance_error.example
def turning_too_slowly() -> Outcome:
    """The identity on the unit circle, which turns at 5 while the latent is to turn at 3: LEE 2."""
    identity, inputs = Network.linear(np.eye(2)), circle(1)(ANGLES)
    return local_equivariance_error(identity, inputs, spin(5).matrix, spin(3).matrix, estimate=2)


@claim(
    "audit.lee-printed",
    source="Section 3.2, Eq. 11",
    status=Status.REFUTED,
    repair="audit.lee-fitted",
    grade=Grade.FALSE_RESULT,
    uses=("audit.definition-2.3",),
)
def printed_lee_is_the_lee(symmetry: Symmetry, states: Array) -> Outcome:
    """The finite difference estimates the LEE of Definition 2.3.

        ‖φ(T_ε x) − φ(T_−ε x)‖ / 2ε ≈ E ‖dφ − Z(φ)‖,    here within 0.1

    It leaves out the latent action, so it measures invariance. An exactly equivariant encoder
    scores badly, and a constant one scores 0.
    """
    return Outcome(
        lhs=printed_lee(symmetry.encoder, states), relation="==", rhs=symmetry.lee(states), tol=0.1
    )


@printed_lee_is_the_lee.counterexample
def equivariant_scores_badly() -> Outcome:
    """φ = (cos 5s, sin 5s) is exactly equivariant, and scores 4.84."""
    return printed_lee_is_the_lee(Symmetry(circle(5), spin(5)), ANGLES)


@printed_lee_is_the_lee.counterexample
def aliased_scores_perfectly() -> Outcome:
    """φ = (cos 36s, sin 36s) is far from invariant, but turns full circle in 10°, and scores 0."""
    return printed_lee_is_the_lee(Symmetry(circle(36), Field(np.zeros((2, 2)))), ANGLES)


@claim("audit.lee-formula", source="Section 3.2", status=Status.REPAIRED, against=Against.SHIPPED)
def printed_lee_is_a_speed(
    frequency: float, radius: float, epsilon: float, estimate: float
) -> Outcome:
    """The printed estimator measures how fast the latent moves, up to aliasing.

        φ = c (cos ks, sin ks)  ⇒  printed LEE = c |sin kε| / ε

    So it grows with the latent's units, and has other units for each generator: per radian, per
    pixel, per unit of scale.
    """
    return Outcome(
        lhs=estimate,
        relation="==",
        rhs=radius * abs(np.sin(frequency * epsilon)) / epsilon,
        tol=1e-9 * radius,
    )


@printed_lee_is_a_speed.example
def frequency_five() -> Outcome:
    """At k = 5 and ε = 5°."""
    return printed_lee_is_a_speed(5, 1, FIVE_DEGREES, printed_lee(circle(5), ANGLES))


@printed_lee_is_a_speed.proof("in full")
def chord_length() -> Outcome:
    """The chord between the two latents has length 2 |sin kε|, and the score tends to k."""
    import sympy

    k, s, epsilon = sympy.symbols("k s epsilon", positive=True)
    phi = sympy.Matrix([sympy.cos(k * s), sympy.sin(k * s)])
    chord = phi.subs(s, s + epsilon) - phi.subs(s, s - epsilon)
    return identities(
        {
            "chord": (chord.dot(chord), 4 * sympy.sin(k * epsilon) ** 2),
            "limit": (sympy.limit(sympy.sin(k * epsilon) / epsilon, epsilon, 0), k),
        }
    )


@claim(
    "audit.lee-fitted",
    source="Definition 2.3",
    status=Status.REPAIRED,
    uses=("audit.definition-2.3",),
    against=Against.SHIPPED,
)
def fitted_residual(latents: Array, derivatives: Array, estimate: float) -> Outcome:
    """When the latent action is unknown, fit it, and report what it leaves unexplained.

        min over A, b of RMS ‖ż − Az − b‖ / RMS ‖ż‖,    with ż the Lie derivative

    It is 0 for an encoder that is equivariant under some affine action, about 1 for noise, and
    does not change with the latent's units. An estimator must hold rows out, or with D ≥ B it
    scores 0 on anything. With many more rows than units, holding out moves the figure little: the
    check allows 10%.
    """
    design = np.column_stack([latents, np.ones(len(latents))])
    residuals = derivatives - design @ np.linalg.lstsq(design, derivatives)[0]
    speed = np.linalg.norm(derivatives)
    return Outcome(
        hypotheses={
            "the latent moves": speed > 0,
            "B ≥ 40 (D + 1)": len(design) >= 40 * len(design.T),
        },
        lhs=estimate,
        relation="==",
        rhs=np.linalg.norm(residuals) / (speed or 1),
        rtol=0.1,
        tol=1e-4,  # room for a small ridge
    )


@fitted_residual.example
def half_explained() -> Outcome:
    """z = (cos s, sin s, cos 2s). The third unit's motion, 2 of a mean square of 3, has no fit."""
    s = np.linspace(0, 2 * np.pi, 256, endpoint=False)
    latents = np.column_stack([np.cos(s), np.sin(s), np.cos(2 * s)])
    derivatives = np.column_stack([-np.sin(s), np.cos(s), -2 * np.sin(2 * s)])
    return fitted_residual(latents, derivatives, estimate=np.sqrt(2 / 3))


@claim("audit.zero-padding", source="Section 3.2", status=Status.PREMISE)
def padding_adds_nothing(row: Array) -> Outcome:
    """Filling with zeros moves the image as the symmetry would.

        a one-pixel shift with zero fill = the same shift of a scene that continues past the edge

    Otherwise LEE also counts the encoder's response to a black border.
    """
    return Outcome(
        lhs=np.pad(row, (1, 0))[:-1], relation="==", rhs=np.pad(row, (1, 0), mode="edge")[:-1]
    )


@padding_adds_nothing.example
def black_background() -> Outcome:
    """A bright spot on black."""
    return padding_adds_nothing(np.array([0.0, 1.0, 0.0]))


@padding_adds_nothing.counterexample
def flat_grey() -> Outcome:
    """Flat grey should not change at all."""
    return padding_adds_nothing(np.full(3, 0.5))
