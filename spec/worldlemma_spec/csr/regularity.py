"""Smooth densities

The rates assume that the clean density is a Gaussian envelope times a smooth function that is
bounded above and below:

    p(x) = exp(−C₂ |x|² / 2) f(x),    C ≤ f ≤ B

The checks here are on the line, at finitely many points x.

Notation:
    p, p_k    the clean density, and the density at step k
    f, C, B   its smooth factor, and that factor's lower and upper bounds
    C₂, C₃    the precision of the Gaussian envelope, at step 0 and at step k
    b, ‖f‖    the smoothness, and the Hölder norm of that order
    ᾱ         the share of the signal's variance left at step k
    D, Z      the dimension, and a standard Gaussian draw
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from worldlemma_spec.laws import Gaussian, RippledGaussian, normal_quadrature
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Grade, Status, claim

Function = Callable[[Array], Array]

_POINTS = np.linspace(-4, 4, 33)


def holder_quotient(f: Function, x: Array, b: float) -> float:
    """max |f(x) − f(z)| / |x − z|^b over distinct points of x."""
    i, j = np.nonzero(x[:, None] < x)
    return float((np.abs(f(x[i]) - f(x[j])) / (x[j] - x[i]) ** b).max())


@claim(
    "csr.definition-5-printed",
    source="Definition 5",
    status=Status.REFUTED,
    repair="csr.definition-5",
    grade=Grade.SLIP,
)
def holder_norm_printed(f: Function, x: Array, *, b: float) -> Outcome:
    """The Hölder norm bounds the function, as the proofs need.

        sup |f| ≤ ‖f‖ = max_{|s| < ⌊b⌋} sup |∂^s f| + the Hölder quotient of order ⌊b⌋

    For b < 1 the first maximum is empty, so a ball of any radius holds every constant. It should
    run over orders ≤ ⌊b⌋.
    """
    return Outcome(
        hypotheses={"0 < b < 1": 0 < b < 1}, lhs=np.abs(f(x)), rhs=holder_quotient(f, x, b)
    )


@holder_norm_printed.counterexample
def a_constant_has_no_norm() -> Outcome:
    """f = 1 has norm 0."""
    return holder_norm_printed(np.ones_like, _POINTS, b=0.5)


@claim("csr.definition-5", source="Definition 5", status=Status.REPAIRED)
def holder_norm(f: Function, g: Function, x: Array, *, b: float) -> Outcome:
    """With the function's own size included, the Hölder norm also bounds products.

        ‖f‖ = sup |f| + sup |f(x) − f(z)| / |x − z|^b    for b < 1
        ‖f g‖ ≤ ‖f‖ ‖g‖

    The printed norm fails this already at g = 1, to which it gives the norm 0.
    """

    def norm(function: Function) -> float:
        return float(np.abs(function(x)).max()) + holder_quotient(function, x, b)

    return Outcome(
        hypotheses={"0 < b < 1": 0 < b < 1}, lhs=norm(lambda z: f(z) * g(z)), rhs=norm(f) * norm(g)
    )


@holder_norm.tight
def multiplying_by_one() -> Outcome:
    """f = sin and g = 1."""
    return holder_norm(np.sin, np.ones_like, _POINTS, b=0.5)


@claim(
    "csr.assumption-2", source="Assumptions 2, 4", status=Status.PREMISE, uses=("csr.definition-5",)
)
def gaussian_envelope(
    density: Function, x: Array, *, c_2: float, lower: float, upper: float
) -> Outcome:
    """The density stays within constant factors of one centred Gaussian.

        C ≤ p(x) exp(C₂ |x|² / 2) ≤ B    for all x, with C > 0

    The paper calls this mild. It excludes every Gaussian whose mean is not zero, so even linear
    dynamics; and all deterministic dynamics; and every bounded law, so all rewards in [0, 1].
    """
    f = density(x) * np.exp(c_2 * x**2 / 2)
    return Outcome(
        hypotheses={"C > 0": lower > 0, "C_2 > 0": c_2 > 0},
        lhs=[np.full_like(f, lower), f],
        rhs=[f, np.full_like(f, upper)],
    )


@gaussian_envelope.example
def a_rippled_gaussian() -> Outcome:
    """N(0, ½) · (1 + ½ sin 3x)."""
    density = RippledGaussian(precision=2, amplitude=0.5, frequency=3).density
    return gaussian_envelope(density, _POINTS, c_2=2, lower=0.25, upper=1)


@gaussian_envelope.counterexample
def a_shifted_gaussian() -> Outcome:
    """For N(1, 1), f is a multiple of exp(x): 1e-5 at −10, and 5330 at 10."""

    def density(x: Array) -> Array:
        return np.exp(Gaussian(1, 1).log_density(x[:, None]))

    return gaussian_envelope(density, np.array([-10.0, 10.0]), c_2=1, lower=1e-3, upper=1e3)


@gaussian_envelope.counterexample
def a_bounded_reward() -> Outcome:
    """The uniform law on [0, 1] has f = 0 outside it."""

    def density(x: Array) -> Array:
        return ((x >= 0) & (x <= 1)).astype(np.float64)

    return gaussian_envelope(density, _POINTS, c_2=1, lower=1e-3, upper=1e3)


def diffused_density(density: Function, x: Array, alpha_bar: float) -> Array:
    """p_k(x) = ∫ p(u) N(x; √ᾱ u, 1 − ᾱ) du, summed on a fine grid over [−20, 20]."""
    u, step = np.linspace(-20, 20, 2001, retstep=True)
    kernel = np.exp(-((x[:, None] - np.sqrt(alpha_bar) * u) ** 2) / (2 - 2 * alpha_bar))
    return np.asarray(kernel @ density(u) * step / np.sqrt(2 * np.pi * (1 - alpha_bar)))


@claim("csr.eq-89", source="Lemma 13, Eq. 89", status=Status.AS_PRINTED, uses=("csr.assumption-2",))
def envelope_is_kept(f: Function, x: Array, *, c_2: float, alpha_bar: float) -> Outcome:
    """The forward process keeps the form of Assumption 2, with a new envelope.

        p_k(x) = exp(−C₃ |x|² / 2) f_k(x),    C₃ = C₂ / Δ,    Δ = ᾱ + C₂ (1 − ᾱ)
        f_k(x) = Δ^(−D/2) E f( √ᾱ x / Δ + √((1 − ᾱ) / Δ) Z )

    The left side is the convolution, summed directly. C₂ = 1 makes Δ = 1 and tests little.
    """
    spread = alpha_bar + c_2 * (1 - alpha_bar)
    z, weights = normal_quadrature(120)
    centre, width = np.sqrt(alpha_bar) * x[:, None] / spread, np.sqrt((1 - alpha_bar) / spread)
    f_k = f(centre + width * z) @ weights / np.sqrt(spread)
    return Outcome(
        hypotheses={"C_2 > 0": c_2 > 0, "0 < alpha_bar < 1": 0 < alpha_bar < 1},
        lhs=diffused_density(lambda u: np.exp(-c_2 * u**2 / 2) * f(u), x, alpha_bar),
        relation="==",
        rhs=np.exp(-c_2 / spread * x**2 / 2) * f_k,
    )


@envelope_is_kept.proof("only the completing of the square")
def completing_the_square() -> Outcome:
    """The exponent splits into the new envelope and a Gaussian in u, for each coordinate."""
    import sympy as sp

    x, u = sp.symbols("x u", real=True)
    c_2, alpha_bar, noise = sp.symbols("C_2 alpha_bar noise", positive=True)
    spread, root = alpha_bar + c_2 * noise, sp.sqrt(alpha_bar)
    before = c_2 * u**2 + (root * u - x) ** 2 / noise
    after = c_2 / spread * x**2 + (u - root * x / spread) ** 2 / (noise / spread)
    return identities(
        {
            "the exponent": (before, after),
            "the factor": (1 / sp.sqrt(noise), 1 / sp.sqrt(spread) / sp.sqrt(noise / spread)),
        }
    )


@claim("csr.lemma-13", source="Lemma 13", status=Status.AS_PRINTED, uses=("csr.eq-89",))
def bounds_are_rescaled(
    f: Function, x: Array, *, c_2: float, lower: float, upper: float, alpha_bar: float
) -> Outcome:
    """At every step, f_k is again bounded above and below.

        C ≤ f ≤ B    ⇒    C Δ^(−D/2) ≤ f_k ≤ B Δ^(−D/2)

    The lemma reuses the letters B and C; its proof says only that new constants exist. These
    are the constants.
    """
    spread = alpha_bar + c_2 * (1 - alpha_bar)
    p_k = diffused_density(lambda u: np.exp(-c_2 * u**2 / 2) * f(u), x, alpha_bar)
    f_k = p_k * np.exp(c_2 / spread * x**2 / 2)
    values = f(np.linspace(-20, 20, 2001))
    return Outcome(
        hypotheses={
            "C <= f <= B": lower <= values.min() and values.max() <= upper,
            "0 < alpha_bar < 1": 0 < alpha_bar < 1,
        },
        lhs=[lower / np.sqrt(spread), f_k.max()],
        rhs=[f_k.min(), upper / np.sqrt(spread)],
    )


@bounds_are_rescaled.tight
def a_constant_factor() -> Outcome:
    """f = 1 with C₂ = 4 and ᾱ = ½ becomes 1 / √2.5, which is below the old C."""
    return bounds_are_rescaled(np.ones_like, _POINTS, c_2=4, lower=1, upper=1, alpha_bar=0.5)
