"""Wasserstein distances

Every bound of the paper is measured in W_p: the least cost of moving one law onto another.
Below, `w` is the distance that an implementation reports, and a and b are masses on finitely
many points.

Notation:
    a, b         masses on finitely many points
    d_ij, diam   the distance between two points, and the largest such
    ω            a coupling: how much mass moves from each point to each
    W_p          the Wasserstein distance of order p
    μ, ν, X, Y   two laws, and variables drawn from them
    N(m, A)      the Gaussian with mean m and covariance A
    TV           the total variation distance
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.laws import DiscreteLaw, Gaussian, common_support, matrix_root, standard_points
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim
from worldlemma_spec.transport import (
    euclidean_distances,
    kantorovich_dual,
    law_distance,
    potential_dual,
    total_variation,
    wasserstein,
)

ROUNDING = 1e-7
"""The relative error allowed in a distance: the default accuracy of LP solvers."""


@claim("csr.definition-3", source="Definition 3", status=Status.AS_PRINTED, against=Against.SHIPPED)
def cheapest_coupling(
    w: float, a: ArrayLike, b: ArrayLike, distances: Array, *, p: float, rtol: float = ROUNDING
) -> Outcome:
    """W_p is the cost of the cheapest coupling.

        W_p(a, b) = ( min over couplings ω of  Σ_ij ω_ij d_ij^p )^(1/p)

    The p-th powers are compared, because the root magnifies rounding: masses of 0.1 + 0.2
    and 0.3 are 7e-9 apart in W₂ and 9e-3 apart in W₈.
    """
    return Outcome(
        hypotheses={"p >= 1": p >= 1},
        lhs=np.copysign(np.abs(w) ** p, w),
        relation="==",
        rhs=wasserstein(a, b, distances, p=p) ** p,
        tol=1e-9 * distances.max() ** p + 1e-15,  # the reference's tolerance scales with the cost
        rtol=p * rtol,
        note="" if p == 1 else f"both sides to the power {p:g}",
    )


@cheapest_coupling.example
def half_the_mass_moves() -> Outcome:
    """Moving half of the mass a distance of 2 costs W₂ = √2."""
    return cheapest_coupling(np.sqrt(2), [1, 0], [0.5, 0.5], euclidean_distances([0, 2]), p=2)


@claim(
    "csr.definition-4",
    source="Definition 4, Eq. 17",
    status=Status.AS_PRINTED,
    uses=("csr.definition-3",),
    against=Against.SHIPPED,
)
def duality(w: float, a: ArrayLike, b: ArrayLike, distances: Array, *, p: float) -> Outcome:
    """The cheapest coupling costs what the best pair of potentials earns.

        W_p(a, b)^p = max { Σ_i f_i a_i + Σ_j g_j b_j : f_i + g_j ≤ d_ij^p }

    Any feasible f and g bound the cost from below, so they can certify a solver's answer.
    """
    return Outcome(
        hypotheses={"p >= 1": p >= 1},
        lhs=np.abs(w) ** p,
        relation="==",
        rhs=potential_dual(a, b, distances**p),
        tol=1e-9,
        rtol=p * ROUNDING,
    )


@duality.example
def potentials_of_a_point_move() -> Outcome:
    """All mass moves from 0 to 2; f = 4 and g = 0 there earn W₂² = 4."""
    return duality(2, [1, 0], [0, 1], euclidean_distances([0, 2]), p=2)


@claim(
    "csr.eq-18",
    source="Definition 4, Eq. 18",
    status=Status.AS_PRINTED,
    uses=("csr.definition-4",),
    against=Against.SHIPPED,
)
def lipschitz_duality(
    w: float, a: ArrayLike, b: ArrayLike, distances: Array, *, rtol: float = ROUNDING
) -> Outcome:
    """W₁ is the most that the means of a 1-Lipschitz function can differ.

        W₁(a, b) = max { Σ_i f_i (a_i − b_i) : |f_i − f_j| ≤ d_ij }

    This is the step from distances to values in Theorem 1. It needs the triangle inequality:
    under squared cost on {0, 1, 2}, moving from 0 to 2 costs 4 and the maximum is 2.
    """
    detours = (distances[:, None] + distances).min(axis=-1)
    return Outcome(
        hypotheses={"d is a pseudometric": np.allclose(distances, detours)},
        lhs=w,
        relation="==",
        rhs=kantorovich_dual(a, b, distances),
        tol=1e-8,
        rtol=rtol,
    )


@lipschitz_duality.example
def mean_shift_on_a_line() -> Outcome:
    """All mass moves from 0 to 2, and f(x) = −x attains the cost."""
    return lipschitz_duality(2, [1, 0, 0], [0, 0, 1], euclidean_distances([0, 1, 2]))


@claim(
    "csr.eq-19-printed",
    source="Eq. 19",
    status=Status.REFUTED,
    repair="csr.eq-19",
    grade=Grade.SLIP,
)
def gaussian_distance_printed(w: float, first: Gaussian, second: Gaussian) -> Outcome:
    """W₂ between Gaussians, with the Frobenius distance of the covariances.

        W₂(N(m₁, A), N(m₂, B))² = |m₁ − m₂|² + ‖A − B‖_F²

    The second term has the units of length⁴. It is too large for wide Gaussians and too small
    for narrow ones, so it is no bound either.
    """
    shift, spread = first.mean - second.mean, first.covariance - second.covariance
    return Outcome(lhs=w**2, relation="==", rhs=(shift**2).sum() + (spread**2).sum())


@gaussian_distance_printed.counterexample
def wide_gaussians() -> Outcome:
    """N(0, 1) and N(0, 4): W₂² is 1, and the formula gives 9."""
    pair = Gaussian(0, 1), Gaussian(0, 4)
    return gaussian_distance_printed(law_distance(*matching_laws(*pair), p=2), *pair)


@gaussian_distance_printed.counterexample
def narrow_gaussians() -> Outcome:
    """N(0, 0.01) and N(0, 0.04): W₂² is 0.01, and the formula gives 0.0009."""
    pair = Gaussian(0, 0.01), Gaussian(0, 0.04)
    return gaussian_distance_printed(law_distance(*matching_laws(*pair), p=2), *pair)


@claim("csr.eq-19", source="Eq. 19", status=Status.REPAIRED, against=Against.SHIPPED)
def gaussian_distance(w: float, first: Gaussian, second: Gaussian) -> Outcome:
    """W₂ between Gaussians, with the Bures distance of the covariances.

        W₂(N(m₁, A), N(m₂, B))² = |m₁ − m₂|² + tr(A + B − 2 (A^½ B A^½)^½)

    The trace is ‖A^½ − B^½‖_F² only when A and B commute, as diagonal covariances do.
    """
    return Outcome(lhs=w**2, relation="==", rhs=first.squared_w2(second), tol=1e-8, rtol=ROUNDING)


def matching_laws(first: Gaussian, second: Gaussian) -> tuple[DiscreteLaw, DiscreteLaw]:
    """Discrete laws with the Gaussians' moments, and exactly their W₂ distance.

    They are m₁ + A^½ Z and m₂ + B^½ U Z, with Z uniform on ±√D e_i and U the rotation that
    aligns them best. No laws with these moments are closer than the Gaussians (Gelbrich's
    bound), and this coupling costs the same whether Z is Gaussian or not.
    """
    z = standard_points(first.dimension)
    left, _, right = np.linalg.svd(matrix_root(first.covariance) @ matrix_root(second.covariance))
    uniform = np.full(len(z), 1 / len(z))
    return (
        DiscreteLaw(first.transform(z), uniform),
        DiscreteLaw(second.transform(z @ left @ right), uniform),
    )


@gaussian_distance.example
def covariances_that_do_not_commute() -> Outcome:
    """diag(1, 4) and [[2, 1], [1, 2]]: W₂² is 0.7712, where ‖A^½ − B^½‖_F² is 0.8038."""
    pair = Gaussian([0, 0], np.diag([1, 4])), Gaussian([0, 0], [[2, 1], [1, 2]])
    return gaussian_distance(law_distance(*matching_laws(*pair), p=2), *pair)


@gaussian_distance.proof("on the line, given that the increasing map is optimal")
def monotone_coupling_on_the_line() -> Outcome:
    """On the line, the increasing map m₁ + s₁z ↦ m₂ + s₂z is optimal; integrate its cost."""
    import sympy as sp

    z, m1, m2 = sp.symbols("z m1 m2", real=True)
    s1, s2 = sp.symbols("s1 s2", positive=True)
    density = sp.exp(-(z**2) / 2) / sp.sqrt(2 * sp.pi)
    moments = [sp.integrate(z**n * density, (z, -sp.oo, sp.oo)) for n in range(3)]
    squared_move = sp.Poly((m1 + s1 * z - m2 - s2 * z) ** 2, z)
    cost = sum(coefficient * moments[n] for (n,), coefficient in squared_move.terms())
    formula = (m1 - m2) ** 2 + s1**2 + s2**2 - 2 * sp.sqrt(s1 * s2**2 * s1)
    return identities({"cost of the increasing map": (cost, formula)})


@claim(
    "csr.lemma-1",
    source="Lemma 1",
    status=Status.AS_PRINTED,
    uses=("csr.definition-3",),
    against=Against.SHIPPED,
)
def increases_with_order(w_p: float, w_q: float, *, p: float, q: float) -> Outcome:
    """W_p grows with p.

        W_p(a, b) ≤ W_q(a, b)    for 1 ≤ p ≤ q

    It is Jensen's inequality, applied to the coupling that is optimal for q.
    """
    return Outcome(hypotheses={"1 <= p <= q": 1 <= p <= q}, lhs=w_p, rhs=w_q, rtol=ROUNDING)


@increases_with_order.tight
def point_masses() -> Outcome:
    """Two point masses are the same distance apart in every W_p."""
    pair = DiscreteLaw([0], [1]), DiscreteLaw([3], [1])
    return increases_with_order(law_distance(*pair), law_distance(*pair, p=3), p=1, q=3)


@claim(
    "csr.lemma-2",
    source="Lemma 2, Eq. 55, 60",
    status=Status.AS_PRINTED,
    uses=("csr.lemma-1",),
    against=Against.SHIPPED,
)
def bounded_by_first_order(w_1: float, w_p: float, *, p: float, diameter: float) -> Outcome:
    """On a bounded space, W₁ controls every W_p.

        W₁ ≤ W_p ≤ diam^(1 − 1/p) W₁^(1/p)

    The lower bound is Lemma 1. As W₁ ≤ diam, the upper bound gives W_p ≤ diam.
    """
    return Outcome(
        hypotheses={"p >= 1": p >= 1},
        lhs=w_p**p,
        rhs=diameter ** (p - 1) * w_1,
        rtol=p * ROUNDING,
    )


@bounded_by_first_order.tight
def mass_across_the_diameter() -> Outcome:
    """A quarter of the mass crosses the whole space, and the rest stays."""
    pair = DiscreteLaw([0], [1]), DiscreteLaw([0, 3], [0.75, 0.25])
    return bounded_by_first_order(law_distance(*pair), law_distance(*pair, p=2), p=2, diameter=3)


@claim(
    "csr.eq-37",
    source="Eq. 37, 56, 57",
    status=Status.AS_PRINTED,
    uses=("csr.definition-3",),
    against=Against.SHIPPED,
)
def triangle_inequality(direct: float, legs: ArrayLike) -> Outcome:
    """W_p obeys the triangle inequality, which splits an error into its causes.

        W_p(a, z) ≤ W_p(a, b) + W_p(b, c) + … + W_p(y, z)

    Theorem 3 has three legs: stopping early, starting from N(0, I), and the learned score.
    """
    return Outcome(lhs=direct, rhs=np.sum(legs), rtol=ROUNDING)


@triangle_inequality.tight
def point_masses_in_a_row() -> Outcome:
    """Point masses at 0, 1 and 3."""
    a, b, c = (DiscreteLaw([x], [1]) for x in (0, 1, 3))
    return triangle_inequality(law_distance(a, c), [law_distance(a, b), law_distance(b, c)])


@claim(
    "csr.eq-42-printed",
    source="Eq. 40, 42",
    status=Status.REFUTED,
    repair="csr.eq-42",
    grade=Grade.MISSING_HYPOTHESIS,
)
def controlled_by_variation_printed(x: Array, ripple: Array, *, constant: float) -> Outcome:
    """Total variation controls W₁.

        W₁(μ, ν) / TV(μ, ν) ≤ constant

    The check takes μ and ν to be N(0, 1) · (1 ± ripple), on an even grid x. Both then meet
    Assumption 2, with constants that do not depend on the ripple.

    It needs bounded support: mass that moves a distance L costs L times as much in W₁ as in TV.
    Under Assumption 2 such mass is very rare, so Theorem 3 loses only a logarithm here.
    """
    step, difference = x[1] - x[0], np.exp(-(x**2) / 2) * ripple  # of the densities, up to a factor
    return Outcome(
        hypotheses={
            "the ripple is odd, so both are laws": np.allclose(ripple, -ripple[::-1]),
            "|ripple| ≤ ½": np.abs(ripple).max() <= 0.5,
            "the ripple is 1-Lipschitz": np.abs(np.diff(ripple)).max() <= step * (1 + 1e-9),
        },
        lhs=step * np.abs(np.cumsum(difference)).sum() / (np.abs(difference).sum() / 2),
        rhs=constant,
    )


@controlled_by_variation_printed.counterexample
def only_the_tails_differ() -> Outcome:
    """Laws that differ only beyond ±L have a ratio over 2L. L = 20 defeats a constant of 30."""
    x = np.linspace(-24, 24, 4801)
    ripple = np.sign(x) * np.clip(np.abs(x) - 20, 0, 0.5)
    return controlled_by_variation_printed(x, ripple, constant=30)


@claim("csr.eq-42", source="Eq. 40, 42", status=Status.REPAIRED, against=Against.SHIPPED)
def controlled_by_variation(w: float, first: DiscreteLaw, second: DiscreteLaw) -> Outcome:
    """The square root of total variation controls W₁, given second moments.

        W₁(μ, ν) ≤ √( 2 TV(μ, ν) (E|X|² + E|Y|²) )

    Leave the shared mass in place, and apply Cauchy-Schwarz to the rest. The root halves any
    exponent that is obtained through Pinsker's inequality.
    """
    _, a, b = common_support(first, second)
    moments = first.second_moment + second.second_moment
    return Outcome(lhs=w**2, rhs=2 * total_variation(a, b) * moments, rtol=ROUNDING)


@controlled_by_variation.tight
def mass_jumps_over_the_origin() -> Outcome:
    """A quarter of the mass jumps from −2 to 2, and the rest stays at 0."""
    pair = DiscreteLaw([0, -2], [0.75, 0.25]), DiscreteLaw([0, 2], [0.75, 0.25])
    return controlled_by_variation(law_distance(*pair), *pair)


@claim("csr.eq-42-bounded", source="Eq. 40, 42", status=Status.REPAIRED, against=Against.SHIPPED)
def controlled_on_bounded_support(w: float, first: DiscreteLaw, second: DiscreteLaw) -> Outcome:
    """On bounded support, total variation itself controls W₁.

        W₁(μ, ν) ≤ diam · TV(μ, ν)

    The laws of the paper have full support (Assumption 2), so this form is not open to it.
    """
    points, a, b = common_support(first, second)
    diameter = euclidean_distances(points).max()
    return Outcome(lhs=w, rhs=diameter * total_variation(a, b), rtol=ROUNDING)


@controlled_on_bounded_support.tight
def two_points() -> Outcome:
    """Any two laws on the same two points."""
    pair = DiscreteLaw([0, 3], [0.5, 0.5]), DiscreteLaw([0, 3], [0.75, 0.25])
    return controlled_on_bounded_support(law_distance(*pair), *pair)
