"""Distortion, and its trade-off with equivariance

An encoder is bi-Lipschitz if it stretches every distance by a factor between L′ and L. Its
condition number is L/L′. It is equivariant if moving a state by g moves its latent by ρ(g).

Notation:
    φ, J                the encoder, and its Jacobian
    d_S, d_Z            the distances between states, and between latents
    L′, L, b            the least and the greatest stretch, and an offset allowed on top
    κ                   the paper's name for the distortion
    g, ρ(g)             an element of the symmetry group, and its action on latents
    D_S(g), D_Z(ρ(g))   the most by which each expands a distance
    cond(J)             a matrix's largest singular value over its smallest
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.abstraction import steepest
from worldlemma_spec.actions import LinearAction, Permutation
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim, uncheckable
from worldlemma_spec.transport import euclidean_distances

QUARTER_TURN = np.array([[0.0, -1.0], [1.0, 0.0]])


@claim(
    "audit.definition-2.1",
    source="Definition 2.1, Eq. 12",
    status=Status.AS_PRINTED,
    against=Against.SHIPPED,
)
def bi_lipschitz(states: Array, latents: Array, *, lower: float, upper: float) -> Outcome:
    """The bi-Lipschitz constants bracket the stretch of every pair of states.

        L′ d_S(x, y) ≤ d_Z(φx, φy) ≤ L d_S(x, y)

    So the largest stretch over sampled pairs, divided by the smallest, is a lower bound on L/L′.
    For a linear encoder L and L′ are its extreme singular values.
    """
    before, after = euclidean_distances(states), euclidean_distances(latents)
    return Outcome(lhs=[lower * before, after], rhs=[after, upper * before], rtol=1e-7)


@bi_lipschitz.tight
def along_the_axes() -> Outcome:
    """φ = diag(1, 4) stretches one axis by L′ and the other by L."""
    states = np.array([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0]])
    return bi_lipschitz(states, states * [1, 4], lower=1, upper=4)


@claim(
    "audit.offset-printed",
    source="Definition 2.1",
    status=Status.REFUTED,
    repair="audit.offset",
    grade=Grade.MISSING_HYPOTHESIS,
)
def offset_is_absorbed(
    states: Array, latents: Array, *, upper: float, offset: float, absorbed: float
) -> Outcome:
    """On a bounded set the offset b can be absorbed into L.

        d_Z ≤ L d_S + b  ⇒  d_Z ≤ L″ d_S,    with L″ set by L, b and the set's size

    The offset matters at small distances, which boundedness does not limit. The states must be
    kept apart.
    """
    before, after = euclidean_distances(states), euclidean_distances(latents)
    return Outcome(
        hypotheses={"d_Z ≤ L d_S + b": np.all(after <= upper * before + offset + 1e-12)},
        lhs=steepest(after, before),
        rhs=absorbed,
    )


@offset_is_absorbed.counterexample
def unit_step() -> Outcome:
    """φ = s plus a unit step, on [0, 1], has L′ = L = b = 1. The jump defeats any L″, here 100."""
    states = np.array([0, 0.5, 0.501, 1])
    return offset_is_absorbed(states, states + (states > 0.5), upper=1, offset=1, absorbed=100)


@claim(
    "audit.offset", source="Definition 2.1", status=Status.REPAIRED, uses=("audit.definition-2.1",)
)
def offset_on_separated_points(
    states: Array, latents: Array, *, upper: float, offset: float
) -> Outcome:
    """On points at least d_min apart, the offset adds b/d_min to L.

        d_Z ≤ L d_S + b  ⇒  d_Z ≤ (L + b/d_min) d_S

    It is the spacing of the points that matters, and not the size of the set.
    """
    before, after = euclidean_distances(states), euclidean_distances(latents)
    return Outcome(
        hypotheses={"d_Z ≤ L d_S + b": np.all(after <= upper * before + offset + 1e-12)},
        lhs=steepest(after, before),
        rhs=upper + offset / before[before > 0].min(initial=np.inf),
    )


@offset_on_separated_points.tight
def step_on_a_slope() -> Outcome:
    """φ = 2s plus a unit step, on a grid of spacing ¼. Both sides are 6."""
    states = np.linspace(0, 1, 5)
    return offset_on_separated_points(states, 2 * states + (states > 0.5), upper=2, offset=1)


@claim(
    "audit.kappa-printed",
    source="Section 2.2.1",
    status=Status.REFUTED,
    repair="audit.condition",
    grade=Grade.MISSING_HYPOTHESIS,
)
def upper_constant_is_conservative(encoder: Array) -> Outcome:
    """κ := L is a conservative proxy for the condition number.

        L / L′ ≤ L

    The paper uses κ for three things: L here, L/L′ in Proposition 1, and a ratio of random probes
    in Section 3.2.

    It needs L′ ≥ 1, which is to assume that nothing collapses. L changes with the latent's
    units, and cannot see a collapse.
    """
    return Outcome(lhs=np.linalg.cond(encoder), rhs=np.linalg.norm(encoder, 2))


@upper_constant_is_conservative.counterexample
def collapsed_axis() -> Outcome:
    """φ = diag(1, 0.001) has L = 1, as the identity has, and condition number 1000."""
    return upper_constant_is_conservative(np.diag([1, 1e-3]))


@claim(
    "audit.proposition-1",
    source="Proposition 1, Section 2.4.2",
    status=Status.AS_PRINTED,
    uses=("audit.definition-2.1", "audit.eq-10"),
    against=Against.SHIPPED,
)
def condition_trade_off(
    action: LinearAction | Permutation, *, condition: float | None = None
) -> Outcome:
    """An equivariant encoder is ill-conditioned if g stretches states more than ρ(g) does latents.

        D_S(g) / D_Z(ρ(g)) ≤ L / L′    for every g in the group

    Proof. L′ d_S(gx, gy) ≤ d_Z(φgx, φgy) = d_Z(ρφx, ρφy) ≤ D_Z d_Z(φx, φy) ≤ D_Z L d_S(x, y).

    It needs exact equivariance and no offset b. Applied to the powers of g, it shows that no
    bi-Lipschitz encoder can turn an unbounded stretch, such as scaling, into an isometry.
    `condition` is a measured L/L′ to use in place of the exact one.
    """
    exact = action.upper / action.lower if action.lower > 0 else np.inf
    return Outcome(
        hypotheses={"φ(gx) = ρ(g) φ(x)": action.equivariant, "L′ > 0": action.lower > 0},
        lhs=action.state_expansion / action.latent_expansion if action.lower > 0 else 0,
        rhs=exact if condition is None else condition,
        trivial_lhs=1,
        rtol=1e-7,  # a singular value is known to 1e-16 of the largest
    )


def elliptic_turn(stretch: float) -> LinearAction:
    """g turns an ellipse by 90°. φ = diag(1, stretch) makes it a circle, and ρ a rotation."""
    encoder = np.diag([1.0, stretch])
    return LinearAction(encoder, np.linalg.inv(encoder) @ QUARTER_TURN @ encoder, QUARTER_TURN)


@condition_trade_off.tight
def ellipse_to_circle() -> Outcome:
    """φ = diag(1, 4) turns an elliptic quarter turn into a rotation. Both sides are 4."""
    return condition_trade_off(elliptic_turn(4))


@condition_trade_off.tight
def uneven_points_to_a_triangle() -> Outcome:
    """g cycles the points 0, 1, 2 of a line, and φ makes them an equilateral triangle: 2."""
    return condition_trade_off(Permutation(np.arange(3.0), np.eye(3), order=(1, 2, 0)))


@condition_trade_off.proof("only that its tight instance is tight")
def tight_for_every_stretch() -> Outcome:
    """For φ = diag(1, c) with c > 1, the elliptic turn has D_S = c, D_Z = 1 and L/L′ = c."""
    import sympy

    c = 1 + sympy.Symbol("excess", positive=True)
    phi, rho = sympy.diag(1, c), sympy.Matrix([[0, -1], [1, 0]])
    g = phi.inv() * rho * phi
    return identities(
        {
            "equivariance": (phi * g, rho * phi),
            "ρ is an isometry": (rho.T * rho, sympy.eye(2)),
            "g has singular values 1/c and c": (g.T * g, sympy.diag(1 / c**2, c**2)),
            "φ has singular values 1 and c": (phi.T * phi, sympy.diag(1, c**2)),
        }
    )


@claim(
    "audit.proposition-1-reciprocal",
    source="Proposition 1",
    status=Status.REPAIRED,
    uses=("audit.definition-2.1", "audit.eq-10"),
    against=Against.SHIPPED,
)
def reciprocal_trade_off(
    action: LinearAction | Permutation, *, condition: float | None = None
) -> Outcome:
    """The trade-off runs both ways.

        D_Z(ρ(g)) / D_S(g) ≤ L / L′,    with D_Z taken on the image of φ

    Off the image, equivariance says nothing about ρ. The paper has only the other direction.
    """
    exact = action.upper / action.lower if action.lower > 0 else np.inf
    return Outcome(
        hypotheses={"φ(gx) = ρ(g) φ(x)": action.equivariant, "L′ > 0": action.lower > 0},
        lhs=action.image_expansion / action.state_expansion,
        rhs=exact if condition is None else condition,
        trivial_lhs=1,
        rtol=1e-7,
    )


@reciprocal_trade_off.tight
def circle_to_ellipse() -> Outcome:
    """φ = diag(1, ¼) turns a rotation into an elliptic quarter turn. Both sides are 4."""
    turn = elliptic_turn(4)
    return reciprocal_trade_off(LinearAction(np.diag([1, 0.25]), turn.rho, turn.g))


@claim(
    "audit.proposition-1-local",
    source="Proposition 1",
    status=Status.REPAIRED,
    uses=("audit.eq-10", "audit.condition"),
    against=Against.SHIPPED,
)
def local_trade_off(moves: Array, latent_moves: Array, *, condition: float) -> Outcome:
    """The trade-off also holds for the condition number that the auditor measures.

        √( cond(Dg) / cond(Dρ) ) ≤ cond(J),    each a geometric mean over states

    The states must be a set that g permutes. `moves` and `latent_moves` hold the Jacobians Dg and
    Dρ at each, and J is the encoder's.

    Proof. Differentiating φ(gx) = ρ(φx) gives J(gx) Dg = Dρ J(x). So cond(Dg) is at most
    cond(J(gx)) cond(Dρ) cond(J(x)), and over the set both factors in J have the same mean.
    """
    ratios = np.linalg.cond(moves) / np.linalg.cond(latent_moves)
    return Outcome(lhs=np.exp(np.log(ratios).mean() / 2), rhs=condition, trivial_lhs=1, rtol=1e-6)


@local_trade_off.tight
def elliptic_turn_at_any_state() -> Outcome:
    """φ = diag(1, 4) again, where Dg has the condition number 16. Both sides are 4."""
    turn = elliptic_turn(4)
    return local_trade_off(turn.g[None], turn.rho[None], condition=4)


@uncheckable("audit.quotient-embedding", source="Section 2.4.1", status=Status.ASYMPTOTIC)
def quotient_embedding() -> None:
    """Equivariance lowers the dimension needed, by Johnson–Lindenstrauss on the quotient.

    No finite check exists, because the paper states no inequality. Two cautions: the dimension
    grows with the logarithm of the covering number, and only an invariant encoder factors
    through the quotient. An equivariant one need not.
    """
