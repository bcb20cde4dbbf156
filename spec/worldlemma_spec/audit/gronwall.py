"""From local to global equivariance: the Grönwall bound

A group element carries a state along a path. The latent ought to follow the vector field of the
latent action, and Lemma A.4 adds up the local mismatch along the way. The latent space is
Euclidean. Most bounds take `bound=`, a function to use for G(a, L) · residual, so that an
implementation's own formula can be put to the test.

Notation:
    φ, μ                           the encoder, and the law of the states
    g, L                    a group element, and the length of the path by which it takes s to s + L
    ρ, Z                           the latent action, and its vector field
    L_Z                            the Lipschitz constant of Z
    λ                              the log-norm of Z: the fastest that its flow separates points
    res(s) = dφ(s) − Z(φ(s))       the local residual, the paper's Δ
    LEE = E_μ ‖res‖                the local equivariance error of Definition 2.3
    defect = ‖φ(gs) − ρ(g) φ(s)‖   the global error
    G(a, L) = (exp(aL) − 1)/a      how a unit residual adds up at the rate a. G(0, L) = L
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from worldlemma_spec.abstraction import steepest
from worldlemma_spec.actions import Field, Symmetry, circle, spin
from worldlemma_spec.encoders import Bumps
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim
from worldlemma_spec.transport import euclidean_distances

Bound = Callable[[float, float, float], float]
"""(rate a, length L, residual) to G(a, L) · residual."""

NARROW_BUMP = Symmetry(
    Bumps(np.zeros(1), np.full(1, 0.01), np.ones((1, 1))), Field(np.zeros((1, 1)))
)
"""φ = tanh(s / 0.01), meant to be invariant. It is nearly so, except within 0.05 of s = 0."""

_GRID = 1e-6  # the largest residual is found on a grid, and may be short by this share


def accumulated(rate: float, length: float, residual: float) -> float:
    """G(rate, length) · residual."""
    exponent = rate * length
    return residual * length * (float(np.expm1(exponent)) / exponent if exponent else 1)


def exponential(rate: float) -> Symmetry:
    """φ = (exp(as) − 1)/a under Z(z) = az. The residual is 1 everywhere, and always adds up."""
    return Symmetry(lambda s: np.expm1(rate * s)[:, None] / rate, Field(np.array([[rate]])))


def spiral(frequency: float) -> Symmetry:
    """φ = s (cos ks, sin ks) under rotation. The residual has length 1 and points outwards."""
    return Symmetry(lambda s: s[:, None] * circle(frequency)(s), spin(frequency))


@claim("audit.assumption-a.3", source="Assumptions A.3 and A.5", status=Status.PREMISE)
def field_is_lipschitz(field: Callable[[Array], Array], latents: Array, *, l_z: float) -> Outcome:
    """The latent action's vector field is uniformly Lipschitz.

        ‖Z(x) − Z(y)‖ ≤ L_Z ‖x − y‖

    Every linear action meets it, with L_Z the spectral norm of its generator.
    """
    changes = euclidean_distances(field(latents))
    return Outcome(lhs=steepest(changes, euclidean_distances(latents)), rhs=l_z)


@field_is_lipschitz.example
def rotation_field() -> Outcome:
    """Rotation at frequency 5 has L_Z = 5."""
    return field_is_lipschitz(spin(5), np.eye(2), l_z=5)


@field_is_lipschitz.counterexample
def projective_field() -> Outcome:
    """z ↦ z/(1 − tz) has the field z², which outgrows any L_Z, here 100."""
    return field_is_lipschitz(np.square, np.array([[0.0], [1000.0]]), l_z=100)


@claim("audit.eq-9", source="Eqs. 8 and 9", status=Status.AS_PRINTED)
def drift_is_accumulated_residual(symmetry: Symmetry, start: float, length: float) -> Outcome:
    """The encoded path is the ideal path, pushed off course by the residual.

        dφ(s + t) / dt = Z(φ(s + t)) + res(s + t)

    For a linear field Z(z) = Az this integrates to the form that is checked:

        φ(gs) − ρ(g) φ(s) = ∫₀ᴸ exp(A(L − t)) res(s + t) dt
    """
    from scipy.integrate import simpson

    times, step = np.linspace(0, length, 2001, retstep=True)
    advance = symmetry.field.flow(np.eye(len(symmetry.field.matrix)), float(step))
    carried, flow = [], np.eye(len(advance))
    for residual in symmetry.residual(start + times)[::-1]:
        carried.append(residual @ flow)
        flow = flow @ advance
    return Outcome(
        hypotheses={"the field is linear": symmetry.field.bend == 0},
        lhs=symmetry.drift(np.array([start]), length)[0],
        relation="==",
        rhs=simpson(carried, dx=step, axis=0),
        tol=1e-5,  # Simpson's rule, with ten points across the narrowest bump
        rtol=1e-5,
    )


@drift_is_accumulated_residual.example
def across_the_bump() -> Outcome:
    """Across a narrow bump, the residual integrates to the jump of 2."""
    return drift_is_accumulated_residual(NARROW_BUMP, -0.05, 0.1)


@claim("audit.gronwall", source="Lemma A.4, step 3", status=Status.AS_PRINTED)
def gronwall_solution(
    rate: float, length: float, residual: float, *, bound: Bound = accumulated
) -> Outcome:
    """Grönwall's inequality: a distance with d′ ≤ a d + r and d(0) = 0 stays below r G(a, t).

        ∫₀ᴸ exp(a(L − t)) r dt = r (exp(aL) − 1) / a

    The closed form holds for any real a, and tends to rL as a → 0. It is checked against
    quadrature, which catches the cancellation in exp(aL) − 1 for a tiny rate.
    """
    from scipy.integrate import quad

    integral, _ = quad(lambda t: np.exp(rate * (length - t)), 0, length, epsabs=0, epsrel=1e-12)
    return Outcome(
        hypotheses={"L ≥ 0": length >= 0},
        lhs=bound(rate, length, residual),
        relation="==",
        rhs=residual * integral,
    )


@gronwall_solution.example
def tiny_rate() -> Outcome:
    """a = 1e-12, where the formula as written keeps only four digits."""
    return gronwall_solution(1e-12, 2, 0.3)


@gronwall_solution.proof("in full")
def closed_form() -> Outcome:
    """r G(a, t) solves the equation, dominates every solution of the inequality, and tends to rt.

    If d′ = a d + r − slack with slack ≥ 0, then exp(−at)(r G − d) starts at 0 and never falls.
    """
    import sympy

    a = sympy.Symbol("a", real=True, nonzero=True)
    t, tau, r, slack = sympy.symbols("t tau r slack", positive=True)
    d = sympy.Function("d")(t)
    solution = r * (sympy.exp(a * t) - 1) / a
    margin = sympy.exp(-a * t) * (solution - d)
    return identities(
        {
            "solves d′ = a d + r": (solution.diff(t), a * solution + r),
            "starts at 0": (solution.subs(t, 0), 0),
            "is the integral": (
                sympy.integrate(r * sympy.exp(a * (t - tau)), (tau, 0, t)),
                solution,
            ),
            "dominates": (
                margin.diff(t).subs(d.diff(t), a * d + r - slack),
                slack / sympy.exp(a * t),
            ),
            "tends to rt": (sympy.limit(solution, a, 0), r * t),
        }
    )


@claim(
    "audit.lemma-a.4-printed",
    source="Lemma A.4, Corollaries 1 and 2",
    status=Status.REFUTED,
    repair="audit.lemma-a.4",
    grade=Grade.FALSE_RESULT,
    uses=("audit.assumption-a.3", "audit.definition-2.3", "audit.eq-9", "audit.gronwall"),
)
def defect_by_mean_residual(symmetry: Symmetry, start: float, length: float, mu: Array) -> Outcome:
    """LEE bounds the global defect at every state.

        defect ≤ G(L_Z, L) · LEE

    The proof takes ‖res‖ ≤ LEE "by definition", but Definition 2.3 makes LEE a mean. A narrow bump
    hides in the mean.
    """
    return Outcome(
        hypotheses={"the path lies where μ does": mu.min() <= start <= start + length <= mu.max()},
        lhs=symmetry.defect(start, length),
        rhs=accumulated(symmetry.field.lipschitz, length, symmetry.lee(mu)),
    )


@defect_by_mean_residual.counterexample
def narrow_bump() -> Outcome:
    """φ = tanh(s/0.01) with μ uniform on [−1, 1]. From −0.05 to 0.05: defect 2, bound 0.1."""
    return defect_by_mean_residual(NARROW_BUMP, -0.05, 0.1, mu=np.linspace(-1, 1, 4001))


@claim(
    "audit.lemma-a.4",
    source="Lemma A.4",
    status=Status.REPAIRED,
    uses=("audit.assumption-a.3", "audit.eq-9", "audit.gronwall"),
)
def defect_by_worst_residual(
    symmetry: Symmetry, start: float, length: float, *, bound: Bound = accumulated
) -> Outcome:
    """The largest residual along the path bounds the global defect.

        defect ≤ G(L_Z, L) · sup ‖res‖

    With the supremum in place of LEE, every step of the paper's proof is right.
    """
    return Outcome(
        hypotheses={"L ≥ 0": length >= 0},
        lhs=symmetry.defect(start, length),
        rhs=bound(symmetry.field.lipschitz, length, symmetry.worst_residual(start, length)),
        tol=1e-9,
        rtol=_GRID,
    )


@defect_by_worst_residual.tight
def exponential_growth() -> Outcome:
    """φ = (exp(as) − 1)/a under Z(z) = az, with a = 0.7 and L = 1. Both sides are 1.448."""
    return defect_by_worst_residual(exponential(0.7), 0, 1)


@defect_by_worst_residual.example
def bump_is_covered() -> Outcome:
    """The bump that breaks the printed lemma: defect 2, bound 10."""
    return defect_by_worst_residual(NARROW_BUMP, -0.05, 0.1)


@defect_by_worst_residual.proof("only that its tight instance is tight")
def tight_for_every_rate() -> Outcome:
    """The exponential encoder has residual 1 and defect G(a, L), from every state."""
    import sympy

    a, s, length = sympy.symbols("a s L", positive=True)
    phi = (sympy.exp(a * s) - 1) / a
    defect = phi.subs(s, s + length) - sympy.exp(a * length) * phi
    return identities(
        {
            "residual": (phi.diff(s) - a * phi, 1),
            "defect": (defect, (sympy.exp(a * length) - 1) / a),
        }
    )


@claim(
    "audit.lemma-a.4-log-norm",
    source="Lemma A.4",
    status=Status.REPAIRED,
    uses=("audit.eq-9", "audit.gronwall"),
)
def defect_by_log_norm(
    symmetry: Symmetry,
    start: float,
    length: float,
    *,
    bound: Bound = accumulated,
    log_norm: float | None = None,
) -> Outcome:
    """Only the part of the field that separates points needs to enter the exponent.

        defect ≤ G(λ, L) · sup ‖res‖,    λ = the top eigenvalue of (A + Aᵀ)/2 for Z(z) = Az

    λ ≤ L_Z, so this is never weaker than audit.lemma-a.4. For a contracting action λ < 0, and
    the bound stays finite however long the path. `log_norm` is a computed λ to use.
    """
    rate = symmetry.field.log_norm if log_norm is None else log_norm
    return Outcome(
        hypotheses={"L ≥ 0": length >= 0},
        lhs=symmetry.defect(start, length),
        rhs=bound(rate, length, symmetry.worst_residual(start, length)),
        tol=1e-9,
        rtol=_GRID,
    )


@defect_by_log_norm.tight
def contraction() -> Outcome:
    """The exponential encoder with a = −2 and L = 1.5: 0.475, where L_Z = 2 would give 9.5."""
    return defect_by_log_norm(exponential(-2), 0, 1.5)


@claim(
    "audit.lemma-a.4-mean",
    source="Lemma A.4",
    status=Status.REPAIRED,
    uses=("audit.definition-2.3", "audit.eq-9", "audit.gronwall"),
)
def mean_defect(symmetry: Symmetry, length: float, *, bound: Bound = accumulated) -> Outcome:
    """If the group leaves μ unchanged, the paper's LEE does bound the mean defect.

        E_μ defect ≤ G(λ, L) · LEE

    The check takes μ uniform on the circle, which rotation leaves unchanged.
    """
    mu = np.linspace(0, 2 * np.pi, 8192, endpoint=False)
    periodic = np.allclose(symmetry.encoder(mu + 2 * np.pi), symmetry.encoder(mu))
    return Outcome(
        hypotheses={"L ≥ 0": length >= 0, "φ is a function on the circle": periodic},
        lhs=symmetry.defect(mu, length).mean(),
        rhs=bound(symmetry.field.log_norm, length, symmetry.lee(mu)),
        tol=1e-9,
        rtol=1e-4,  # both means are taken on a grid
    )


@mean_defect.tight
def latent_that_ignores_the_action() -> Outcome:
    """A constant φ = 1, where Z(z) = 0.7z should move it. Both sides are exp(0.7) − 1."""
    constant = Symmetry(lambda s: np.ones((len(s), 1)), Field(np.array([[0.7]])))
    return mean_defect(constant, 1)


@claim(
    "audit.lemma-a.4-path",
    source="Lemma A.4",
    status=Status.REPAIRED,
    uses=("audit.definition-2.3", "audit.eq-9"),
    against=Against.TRAINED,
)
def defect_by_path_mean(symmetry: Symmetry, start: float, length: float, *, lee: float) -> Outcome:
    """LEE does bound the defect, if μ is uniform on the path itself.

        defect ≤ max(1, exp(λL)) · L · LEE

    Each residual on the path grows by at most exp(λL) before the end, and their integral is
    L · LEE. So an audit of frames taken along a motion certifies that motion. `lee` is measured,
    and may be short by 0.1%. The trivial bound is the sum of the two latents' lengths.
    """
    ends = symmetry.encoder(np.array([start, start + length]))
    carried = symmetry.field.flow(ends[:1], length)
    return Outcome(
        hypotheses={"L ≥ 0": length >= 0},
        lhs=symmetry.defect(start, length),
        rhs=max(1, np.exp(symmetry.field.log_norm * length)) * length * lee,
        trivial_rhs=np.linalg.norm(ends[1]) + np.linalg.norm(carried),
        tol=1e-9,
        rtol=1e-3,
    )


@defect_by_path_mean.tight
def bump_on_its_own_path() -> Outcome:
    """The bump that breaks the printed lemma has LEE = 20 on its own path. Both sides are 2."""
    path = np.linspace(-0.05, 0.05, 2001)[1::2]
    return defect_by_path_mean(NARROW_BUMP, -0.05, 0.1, lee=NARROW_BUMP.lee(path))


@claim(
    "audit.corollary-1-printed",
    source="Corollaries 1 and 2",
    status=Status.REFUTED,
    repair="audit.corollary-1",
    grade=Grade.SLIP,
    uses=("audit.lemma-a.4-printed",),
)
def isometries_have_no_rate(field: Field) -> Outcome:
    """An isometric latent action corresponds to L_Z → 0.

        ρ isometric  ⇒  L_Z = 0

    Only translations have L_Z = 0. It is the log-norm λ that vanishes for every isometry, so the
    linear bound survives, with the supremum in place of LEE.
    """
    return Outcome(
        hypotheses={"ρ is isometric": field.isometric}, lhs=field.lipschitz, relation="==", rhs=0
    )


@isometries_have_no_rate.counterexample
def fast_rotation() -> Outcome:
    """Rotation at frequency 5 keeps all distances and has L_Z = 5."""
    return isometries_have_no_rate(spin(5))


@claim(
    "audit.corollary-1",
    source="Corollaries 1 and 2",
    status=Status.REPAIRED,
    uses=("audit.lemma-a.4-log-norm",),
)
def isometric_defect(
    symmetry: Symmetry, start: float, length: float, *, bound: Bound = accumulated
) -> Outcome:
    """Under an isometric latent action the defect grows at most linearly.

        defect ≤ L · sup ‖res‖

    This is audit.lemma-a.4-log-norm at λ = 0. It does not follow from Lemma A.4.
    """
    return Outcome(
        hypotheses={"ρ is isometric": symmetry.field.isometric, "L ≥ 0": length >= 0},
        lhs=symmetry.defect(start, length),
        rhs=bound(0, length, symmetry.worst_residual(start, length)),
        tol=1e-9,
        rtol=_GRID,
    )


@isometric_defect.tight
def outward_spiral() -> Outcome:
    """φ = s (cos 5s, sin 5s) and L = 1. Both sides are 1, where Lemma A.4 gives 29.5."""
    return isometric_defect(spiral(5), 0, 1)
