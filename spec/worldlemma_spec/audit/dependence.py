"""Measuring total correlation

Section 3.2 estimates the total correlation from a sample of latents. Logarithms are natural.

    printed TC = Σ log S_jj − log det(S + εI)

Notation:
    B, D   the number of latents, and of units in each
    S, R   their sample covariance and correlation matrices
    ε      the paper's ridge, 1e-3
    TC     the total correlation, in nats
    ψ      the digamma function
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.latents import GaussianSample, gaussian_tc, total_correlation
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim

RIDGE = 1e-3


def printed_tc(latents: Array) -> float:
    """The formula of Section 3.2, for latents of shape (B, D)."""
    covariance = np.cov(latents.T)
    with np.errstate(divide="ignore"):
        marginals = np.log(np.diag(covariance)).sum()
    return float(marginals - np.linalg.slogdet(covariance + RIDGE * np.eye(len(covariance)))[1])


def pair(correlation: float) -> Array:
    """The correlation matrix of two units."""
    return np.array([[1.0, correlation], [correlation, 1.0]])


@claim(
    "audit.tc-printed",
    source="Section 3.2",
    status=Status.REFUTED,
    repair="audit.gaussian-tc",
    grade=Grade.SLIP,
)
def printed_formula_is_the_tc(latents: Array, covariance: Array) -> Outcome:
    """The printed formula estimates the total correlation of Gaussian latents.

        Σ log S_jj − log det(S + εI) ≈ TC,    here within 0.1 nats

    It lacks a factor ½, changes with the latent's units, is −∞ for one dead unit, and mostly
    measures ε when B < D.
    """
    return Outcome(lhs=printed_tc(latents), relation="==", rhs=gaussian_tc(covariance), tol=0.1)


@printed_formula_is_the_tc.counterexample
def missing_half() -> Outcome:
    """Two units with correlation 0.8 have TC 0.511. The formula gives twice that."""
    return printed_formula_is_the_tc(GaussianSample(pair(0.8), 100).rows, pair(0.8))


@printed_formula_is_the_tc.counterexample
def small_units() -> Outcome:
    """Two independent units of standard deviation 0.01 score −4.8, though TC is never negative."""
    return printed_formula_is_the_tc(GaussianSample(np.eye(2), 100, scales=0.01).rows, np.eye(2))


@printed_formula_is_the_tc.counterexample
def dead_unit() -> Outcome:
    """A constant unit is independent of everything, and sends the formula to −∞."""
    return printed_formula_is_the_tc(np.array([[0.0, 7.0], [1.0, 7.0], [2.0, 7.0]]), np.eye(2))


@printed_formula_is_the_tc.counterexample
def more_units_than_samples() -> Outcome:
    """32 samples of 64 independent units score about 200."""
    return printed_formula_is_the_tc(np.random.default_rng(0).standard_normal((32, 64)), np.eye(64))


@claim(
    "audit.tc-formula",
    source="Section 3.2",
    status=Status.REPAIRED,
    uses=("audit.gaussian-tc",),
    against=Against.SHIPPED,
)
def what_the_formula_computes(latents: Array, estimate: float) -> Outcome:
    """The printed formula is twice the Gaussian TC, less a term that depends on the units.

        printed TC = −log det R − log det(I + ε S⁻¹)

    The second term vanishes only when every variance is far above ε.
    """
    covariance = np.cov(latents.T)
    invertible = np.linalg.matrix_rank(covariance) == len(covariance)
    ridge_term = np.log1p(RIDGE / np.linalg.eigvalsh(covariance)).sum() if invertible else 0
    return Outcome(
        hypotheses={"S is invertible": invertible},
        lhs=estimate,
        relation="==",
        rhs=2 * gaussian_tc(covariance) - ridge_term if invertible else 0,
        tol=1e-6,  # the smallest eigenvalue of S is known only to 1e-16 of the largest
    )


@what_the_formula_computes.example
def units_near_the_ridge() -> Outcome:
    """With variances of 0.01, the second term is nearly half of the first."""
    latents = GaussianSample(pair(0.8), 100, scales=0.1).rows
    return what_the_formula_computes(latents, printed_tc(latents))


@what_the_formula_computes.proof("for two units")
def determinants() -> Outcome:
    """For two units: the exponentials of both sides agree."""
    import sympy

    a, b, epsilon = sympy.symbols("a b epsilon", positive=True)
    rho = sympy.Symbol("rho", real=True)
    s, eye = sympy.Matrix([[a**2, rho * a * b], [rho * a * b, b**2]]), sympy.eye(2)
    printed = a**2 * b**2 / (s + epsilon * eye).det()
    return identities({"split": (printed, 1 / ((1 - rho**2) * (eye + epsilon * s.inv()).det()))})


@claim(
    "audit.gaussian-tc",
    source="Section 3.2",
    status=Status.REPAIRED,
    uses=("audit.definition-2.2",),
    against=Against.SHIPPED,
)
def gaussian_formula(latents: Array, estimate: float, *, tol: float = 1e-9) -> Outcome:
    """The total correlation of a Gaussian fitted to the latents.

        TC = −½ log det R

    It does not change when a unit is shifted or rescaled. Only linear dependence is seen.
    """
    return Outcome(
        hypotheses={"B > D": latents.shape[0] > latents.shape[1]},
        lhs=estimate,
        relation="==",
        rhs=gaussian_tc(np.cov(latents.T)),
        tol=tol,
    )


@gaussian_formula.example
def correlated_pair() -> Outcome:
    """Correlation 0.8 gives −½ ln 0.36, in any units."""
    sample = GaussianSample(pair(0.8), 100, scales=np.array([0.01, 100]), means=5)
    return gaussian_formula(sample.rows, -np.log(0.36) / 2)


@gaussian_formula.proof("for two units")
def from_the_definition() -> Outcome:
    """Definition 2.2 for two standard units: the mean of log p(x, y) − log p(x) p(y)."""
    import sympy

    x, y, rho = sympy.symbols("x y rho", real=True)
    r, z = sympy.Matrix([[1, rho], [rho, 1]]), sympy.Matrix([x, y])
    log_ratio = -sympy.log(r.det()) / 2 - (z.T * r.inv() * z)[0] / 2 + (x**2 + y**2) / 2
    second_moments = {x**2: 1, y**2: 1, x * y: rho}
    mean = sympy.expand(log_ratio).subs(second_moments)
    return identities({"TC = −½ log(1 − ρ²)": (mean, -sympy.log(1 - rho**2) / 2)})


@claim(
    "audit.tc-bias",
    source="Section 3.2",
    status=Status.REPAIRED,
    uses=("audit.gaussian-tc",),
    against=Against.SHIPPED,
)
def debiased_tc(covariance: Array, estimates: Array) -> Outcome:
    """For independent Gaussian rows, the sample formula's bias is known and can be subtracted.

        E[−½ log det R] − TC = (D ψ((B − 1)/2) − Σ_{j=1..D} ψ((B − j)/2)) / 2,    for B > D

    It is the same for every covariance. Consecutive frames are not independent, and leave more.
    The check: debiased estimates from many samples average to TC within 4.5 standard errors,
    which a right estimator fails about once in 100,000 tries.
    """
    return Outcome(
        hypotheses={"at least 100 estimates": len(estimates) >= 100},
        lhs=estimates.mean(),
        relation="==",
        rhs=gaussian_tc(covariance),
        tol=4.5 * estimates.std(ddof=1) / np.sqrt(len(estimates)),
    )


@debiased_tc.example
def twelve_samples_of_eight_units() -> Outcome:
    """The units are independent, yet the sample formula averages 2 nats. Subtracting leaves 0."""
    from scipy.special import digamma

    bias = (8 * digamma(11 / 2) - digamma((12 - np.arange(1, 9)) / 2).sum()) / 2
    samples = np.random.default_rng(0).standard_normal((1000, 8, 12))
    return debiased_tc(np.eye(8), np.array([gaussian_tc(np.cov(z)) - bias for z in samples]))


@claim(
    "audit.tc-upper-bound",
    source="Section 3.2",
    status=Status.REFUTED,
    repair="audit.gaussian-tc",
    grade=Grade.MISSING_HYPOTHESIS,
    uses=("audit.tc-printed",),
)
def printed_formula_is_conservative(sample: GaussianSample) -> Outcome:
    """For Gaussian latents, the printed formula is an upper bound on the total correlation.

        TC ≤ Σ log S_jj − log det(S + εI)

    It needs variances far above ε. The ridge lowers the formula, to below zero for small units.
    """
    return Outcome(lhs=gaussian_tc(sample.correlation), rhs=printed_tc(sample.rows))


@printed_formula_is_conservative.counterexample
def gaussian_units_of_a_tenth() -> Outcome:
    """Two Gaussian units with deviation 0.1 and correlation ½ have TC 0.14, and score 0.04."""
    return printed_formula_is_conservative(GaussianSample(pair(0.5), 100, scales=0.1))


@claim("audit.gaussian-latents", source="Sections 3.2, 3.5", status=Status.PREMISE)
def gaussian_formula_is_conservative(codes: Array, masses: Array) -> Outcome:
    """The latents are Gaussian enough for the formula to err on the large side.

        TC(Z) ≤ −log det R,    the printed formula with ε = 0

    The paper assumes "a locally Gaussian structure". For other laws, such as Dreamer's one-hot
    latents, the formula can err either way.
    """
    covariance = np.cov(codes.T, aweights=masses, ddof=0)
    return Outcome(lhs=total_correlation(codes, masses), rhs=2 * gaussian_tc(covariance))


@gaussian_formula_is_conservative.example
def correlated_bits() -> Outcome:
    """Two fair bits that agree nine times in ten."""
    codes = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    return gaussian_formula_is_conservative(codes, np.array([0.45, 0.05, 0.05, 0.45]))


@gaussian_formula_is_conservative.counterexample
def exclusive_or() -> Outcome:
    """Two fair bits and their XOR are uncorrelated, and have TC = ln 2."""
    codes = np.array([[0.0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]])
    return gaussian_formula_is_conservative(codes, np.full(4, 0.25))
