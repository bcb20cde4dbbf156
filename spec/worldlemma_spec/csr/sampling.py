"""The sampling error

Theorem 3 bounds the W₁ error of the diffusion model's samples after training. Its proof adds three
errors: stopping at step k₀ instead of 0, starting from N(0, I) instead of p_K, and using a learned
score.

Notation:
    p, p_k, p̂              the clean law, the law at step k, and that of the model's samples
    k₀, δ, K               the first step, the step that the data has reached, and the last
    ᾱ                      the share of the signal's variance left at a step
    n, D                   the number of training points, and their dimension
    b                      the smoothness of the density
    d_s, d_a               the dimensions of the state and of the action
    m = 2 d_s + d_a + 2b   the denominator of the rate's exponent
    φ̂                      the learned score
"""

from __future__ import annotations

from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from worldlemma_spec.csr.score_matching import GaussianSignal, Score
from worldlemma_spec.laws import Gaussian, RippledGaussian, normal_quadrature
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim, uncheckable


@claim(
    "csr.eq-39-printed",
    source="Eq. 39",
    status=Status.REFUTED,
    repair="csr.eq-39",
    grade=Grade.MISSING_HYPOTHESIS,
)
def early_stopping_printed(w: float, *, dimension: int, alpha_bar: float) -> Outcome:
    """The cost of stopping early depends only on the dimension D.

        W₁(p, p_k₀) ≤ (1 − √ᾱ) √D + √(1 − ᾱ) √D

    It takes E|X| ≤ √D, which Assumption 2 does not give. The order √k₀ survives, with a
    constant that depends on the law.
    """
    return Outcome(
        lhs=w, rhs=(1 - np.sqrt(alpha_bar) + np.sqrt(1 - alpha_bar)) * np.sqrt(dimension)
    )


@early_stopping_printed.counterexample
def a_wide_gaussian() -> Outcome:
    """N(0, 10⁶) meets Assumption 2. At k₀ = 0.01, W₁ is the change in its deviation times E|Z|."""
    alpha_bar = np.exp(-0.01)
    std = np.sqrt(Gaussian(0, 1e6).diffused(alpha_bar).covariance.item())
    w = (1e3 - std) * np.sqrt(2 / np.pi)
    return early_stopping_printed(w, dimension=1, alpha_bar=alpha_bar)


@claim("csr.eq-39", source="Eq. 39", status=Status.REPAIRED, against=Against.SHIPPED)
def early_stopping(clean: Gaussian, stopped: Gaussian, *, alpha_bar: float) -> Outcome:
    """The cost of stopping early depends on the second moment.

        W₁(p, p_k₀)² ≤ W₂(p, p_k₀)² ≤ (1 − √ᾱ)² E|X|² + (1 − ᾱ) D

    The right side is the cost of coupling X with √ᾱ X + √(1 − ᾱ) Z, for any law.
    """
    shrinking = (1 - np.sqrt(alpha_bar)) ** 2 * clean.second_moment
    return Outcome(
        hypotheses={"0 <= alpha_bar <= 1": 0 <= alpha_bar <= 1},
        lhs=clean.squared_w2(stopped),
        rhs=shrinking + (1 - alpha_bar) * clean.dimension,
        tol=1e-10,
    )


@early_stopping.tight
def a_point_mass() -> Outcome:
    """A point mass has only one coupling with anything."""
    clean = Gaussian([3, 4], np.zeros((2, 2)))
    return early_stopping(clean, clean.diffused(0.64), alpha_bar=0.64)


@claim(
    "csr.eq-40-printed",
    source="Eq. 40",
    status=Status.REFUTED,
    repair="csr.eq-40",
    grade=Grade.SLIP,
)
def mixing_printed(at_start: float, at_end: float, *, steps: float, constant: float) -> Outcome:
    """The root of the divergence from N(0, I) decays as exp(−K).

        √KL(p_K ‖ N(0, I)) ≤ constant · √KL(p₀ ‖ N(0, I)) · exp(−K)

    The mean decays only as exp(−K/2), so no constant serves. The slower decay is still enough
    for the rate that Theorem 3 states.
    """
    return Outcome(lhs=np.sqrt(at_end), rhs=constant * np.sqrt(at_start) * np.exp(-steps))


def divergence_from_standard(law: RippledGaussian) -> float:
    """KL(law ‖ N(0, 1)), by quadrature."""
    z, weights = normal_quadrature(160)
    x = z / np.sqrt(law.precision)
    ratio = law.ripple(x) * np.sqrt(2 * np.pi)
    log_ratio = np.log(ratio) + (1 - law.precision) * x**2 / 2
    return float(weights @ (ratio * log_ratio) / np.sqrt(law.precision))


@mixing_printed.counterexample
def a_law_whose_mean_is_not_zero() -> Outcome:
    """N(0, 1) · (1 + ½ sin x) meets Assumption 2, and defeats a constant of 100 by K = 12."""
    law = RippledGaussian(precision=1, amplitude=0.5, frequency=1)
    at_start, at_end = (divergence_from_standard(law.diffused(np.exp(-k))) for k in (0, 12))
    return mixing_printed(at_start, at_end, steps=12, constant=100)


@claim("csr.eq-40", source="Eq. 40", status=Status.REPAIRED, against=Against.SHIPPED)
def mixing(at_start: float, at_end: float, *, steps: float) -> Outcome:
    """The divergence from N(0, I) decays as exp(−K), and its root as exp(−K/2).

        KL(p_K ‖ N(0, I)) ≤ exp(−K) KL(p₀ ‖ N(0, I))

    This is the Gaussian log-Sobolev inequality, integrated along the forward process.
    """
    return Outcome(hypotheses={"K >= 0": steps >= 0}, lhs=at_end, rhs=np.exp(-steps) * at_start)


@mixing.tight
def a_shifted_standard_gaussian() -> Outcome:
    """From N(1, 1) the variance stays 1, and KL is half the squared mean."""
    start, standard = Gaussian(1, 1), Gaussian(0, 1)
    return mixing(start.kl(standard), start.diffused(np.exp(-4)).kl(standard), steps=4)


@claim("csr.lemma-6", source="Lemma 6", status=Status.AS_PRINTED, against=Against.SHIPPED)
def girsanov(end: Gaussian, other_end: Gaussian, *, drift_gap: float, duration: float) -> Outcome:
    """Two diffusions from the same start end no further apart than their drifts allow.

        KL(p_K ‖ p′_K) ≤ ½ ∫₀^K E|s − s′|² dk

    The check takes linear drifts that differ by a constant of length `drift_gap`, so that both
    laws stay Gaussian.
    """
    return Outcome(lhs=end.kl(other_end), rhs=drift_gap**2 * duration / 2)


@girsanov.tight
def brownian_motion_with_a_drift() -> Outcome:
    """From the origin, drifts 0 and ½ end at N(0, 4) and N(2, 4) when K = 4."""
    return girsanov(Gaussian(0, 4), Gaussian(2, 4), drift_gap=0.5, duration=4)


@claim(
    "csr.theorem-3-printed",
    source="Theorem 3",
    status=Status.REFUTED,
    repair="csr.theorem-3",
    grade=Grade.FALSE_RESULT,
    uses=(
        "csr.assumption-1",
        "csr.assumption-2",
        "csr.eq-37",
        "csr.eq-39-printed",
        "csr.eq-40-printed",
        "csr.eq-42-printed",
        "csr.lemma-6",
        "csr.lemma-7-printed",
    ),
    against=Against.SHIPPED,
)
def consistency_printed(samples: Array, *, clean_std: float) -> Outcome:
    """With enough data, the model's samples have the clean law.

        E W₁(p, p̂) = O( n^(−b/m) (log n)^(max(19/2, (b+2)/2)) ) → 0

    This checks the limit, on a centred Gaussian, which meets Assumptions 1 and 2. `samples` come
    from the reverse process, driven by the exact minimiser of the loss. They may miss N(0, τ²) by
    four times τ / √count, for sampling error.

    For a fixed δ > 0 the error does not go to zero. The loss aims at the wrong law (Eq. 5), and
    no loss could reach a polynomial rate, because noise erases fine detail
    (csr.theorem-3-lower-bound).
    """
    ranks = (np.arange(len(samples)) + 0.5) / len(samples)
    quantiles = [NormalDist(0, clean_std).inv_cdf(rank) for rank in ranks]
    return Outcome(
        lhs=np.abs(np.sort(samples) - quantiles).mean(),
        rhs=4 * clean_std / np.sqrt(len(samples)),
    )


def reverse_samples(score: Score, signal: GaussianSignal, count: int = 4000) -> Array:
    """Eq. 4 from N(0, 1) at step K down to k₀, by 400 seeded Euler-Maruyama steps."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(count)
    times = np.linspace(np.sqrt(signal.horizon), np.sqrt(signal.early_stop), 401) ** 2
    for k, step in zip(times, -np.diff(times), strict=False):
        x += step * (x / 2 + score(x, np.exp(-k))) + np.sqrt(step) * rng.standard_normal(count)
    return x


@consistency_printed.counterexample
def further_off_than_the_raw_data() -> Outcome:
    """At τ = σ = ½ the limit is more than 0.2 from the clean law. The raw readings are at 0.165."""
    signal = GaussianSignal()
    return consistency_printed(reverse_samples(signal.mixture_score, signal), clean_std=0.5)


@claim(
    "csr.theorem-3",
    source="Theorem 3",
    status=Status.ASYMPTOTIC,
    uses=("csr.eq-5",),
    against=Against.SHIPPED,
)
def score_error_falls(errors: ArrayLike) -> Outcome:
    """With the corrected loss, the score above step δ improves with more data.

        n < n′  ⇒  E|φ̂_n′ − ∇ log p_k|² ≤ E|φ̂_n − ∇ log p_k|²    for k > δ

    `errors` are mean errors on Gaussians, at sample sizes that grow at least tenfold. This is all
    that a finite check can honestly ask: it asserts no exponent, and is never tight.
    """
    errors = np.asarray(errors, np.float64)
    return Outcome(lhs=errors[1:], rhs=errors[:-1])


@score_error_falls.example
def least_squares_on_a_gaussian() -> Outcome:
    """The fitted slope at ᾱ_k = ᾱ_δ / 2, from 10, 100 and 1000 readings, over 100 repeats."""
    signal, rng, errors = GaussianSignal(), np.random.default_rng(0), []
    truth = signal.clean_score(np.ones(1), np.exp(-signal.delta) / 2)
    for count in (10, 100, 1000):
        data, z = rng.standard_normal((2, 100, count))
        x, target = (np.sqrt(signal.data_variance) * data + z) / np.sqrt(2), -z * np.sqrt(2)
        errors.append(np.mean(((x * target).sum(axis=1) / (x * x).sum(axis=1) - truth) ** 2))
    return score_error_falls(errors)


@claim(
    "csr.theorem-3-lower-bound",
    source="Theorem 3",
    status=Status.REPAIRED,
    uses=("csr.assumption-1", "csr.assumption-2"),
)
def noise_hides_detail(frequency: float, *, noise_std: float) -> Outcome:
    """No estimator recovers the clean law at a polynomial rate, once there is noise.

        p_± = N(0, 1) · (1 ± sin(ω x) / 2ω)    meet Assumption 2 with b = 1, and

        W₁(p₊, p₋) ≥ (1 − exp(−2ω²)) / 2ω²
        χ²(noisy p₊, noisy p₋) ≤ 4a² / (1 − a),    a = exp(−ω² σ² / 2(1 + σ²)) / 2ω

    Telling them apart takes about 1/χ² readings. That is exponential in ω², so the error of any
    estimator falls no faster than 1 / log n. Both bounds are loose by a constant factor.
    """
    x, step = np.linspace(-9, 9, 6001, retstep=True)
    pair = [RippledGaussian(1, sign / (2 * frequency), frequency) for sign in (1, -1)]
    w_1 = np.abs(np.cumsum(pair[0].density(x) - pair[1].density(x))).sum() * step**2
    plus, minus = (law.diffused(1 / (1 + noise_std**2)).density(x) for law in pair)
    chi_squared = ((plus - minus) ** 2 / minus).sum() * step
    a = np.exp(-((frequency * noise_std) ** 2) / (2 + 2 * noise_std**2)) / (2 * frequency)
    return Outcome(
        hypotheses={"frequency >= 1": frequency >= 1},
        lhs=[-np.expm1(-2 * frequency**2) / (2 * frequency**2), chi_squared],
        rhs=[w_1, 4 * a**2 / (1 - a)],
        tol=1e-30,
    )


@noise_hides_detail.example
def far_apart_yet_indistinguishable() -> Outcome:
    """At ω = 6 and σ = 1 the laws are 0.018 apart, and χ² is below 5e-10."""
    return noise_hides_detail(6, noise_std=1)


@claim(
    "csr.theorem-3-exponent-printed",
    source="Section B.2.3",
    status=Status.REFUTED,
    repair="csr.theorem-3-exponent",
    grade=Grade.SLIP,
)
def proved_exponent_printed(n: float, *, b: float, d_s: int, d_a: int) -> Outcome:
    """The proof of Theorem 3 ends with twice the exponent of its statement.

        √( n^(−2b/m) ) ≤ n^(−2b/m)    up to constants and logarithms

    Its last step drops the square root of Lemma 7's risk. The statement's n^(−b/m) is what the
    argument gives.
    """
    risk = n ** (-2 * b / (2 * d_s + d_a + 2 * b))
    return Outcome(hypotheses={"n > 1": n > 1}, lhs=np.sqrt(risk), rhs=risk)


@proved_exponent_printed.counterexample
def the_ratio_grows_with_n() -> Outcome:
    """With b = 1 and d_s = d_a = 1, the sides differ by n^(1/5): a hundredfold at n = 1e10."""
    return proved_exponent_printed(1e10, b=1, d_s=1, d_a=1)


@claim(
    "csr.theorem-3-exponent",
    source="Theorem 3, Eq. 43",
    status=Status.ASYMPTOTIC,
    uses=("csr.eq-39", "csr.eq-40", "csr.lemma-6", "csr.lemma-7"),
)
def proved_exponent(n: float, *, b: float, d_s: int, d_a: int) -> Outcome:
    """With the stated k₀ and K, the largest of the three errors is of order n^(−b/m).

        max( √k₀, exp(−K/2), √risk ) = n^(−b/m)
        k₀ = n^(−4b/m − 1),    K = (2b/m) log n,    risk = n^(−2b/m)

    Only this algebra has a finite check. It grants Lemma 7, whose premise fails for the printed
    loss, and W₁ ≲ TV, which fails on unbounded support.
    """
    m = 2 * d_s + d_a + 2 * b
    early_stop, horizon, risk = n ** (-4 * b / m - 1), 2 * b / m * np.log(n), n ** (-2 * b / m)
    return Outcome(
        hypotheses={"n > 1": n > 1},
        lhs=max(np.sqrt(early_stop), np.exp(-horizon / 2), np.sqrt(risk)),
        relation="==",
        rhs=n ** (-b / m),
        tol=0,
    )


@proved_exponent.proof("only the algebra of the exponents")
def exponents_of_n_and_of_its_logarithm() -> Outcome:
    """With n = exp(ℓ); K and log(1/k₀) each add one power of ℓ under the root."""
    import sympy as sp

    ell, b, m = sp.symbols("ell b m", positive=True)
    rate = sp.exp(-ell * b / m)
    early_stop, horizon = sp.exp(-ell * (4 * b / m + 1)), 2 * b / m * ell
    return identities(
        {
            "stopping early is of lower order": (sp.sqrt(early_stop), rate**2 * sp.exp(-ell / 2)),
            "starting from N(0, I)": (sp.exp(-horizon / 2), rate),
            "the score, for b <= 17": (
                sp.sqrt(ell**2 * rate**2 * ell**17),
                rate * ell ** sp.Rational(19, 2),
            ),
            "the score, for b > 17": (
                sp.sqrt(ell**2 * rate**2 * ell**b),
                rate * ell ** (b / 2 + 1),
            ),
        }
    )


@claim("csr.theorem-4-rate", source="Theorem 4, Section B.2.4", status=Status.ASYMPTOTIC)
def rate_peaks_late(log_n: float, *, power: float, exponent: float) -> Outcome:
    """The printed rates tend to zero, but rise until n is astronomical.

        (log n)^power / n^exponent ≤ (power / (e · exponent))^power
        with equality at n = exp(power / exponent)

    For b = 2 the rate of Theorem 3 peaks at n = 3e14 with d_s = d_a = 1, and at n = 2e39 with
    d_s = 6, d_a = 3. It promises nothing at a size that anyone can collect.
    """
    return Outcome(
        hypotheses={"n > 1": log_n > 0, "power, exponent > 0": min(power, exponent) > 0},
        lhs=log_n**power * np.exp(-exponent * log_n),
        rhs=(power / (np.e * exponent)) ** power,
    )


@rate_peaks_late.tight
def the_peak_in_one_dimension() -> Outcome:
    """b = 2 and d_s = d_a = 1 give the exponent 2/7, and the peak at log n = 33.25."""
    return rate_peaks_late(33.25, power=19 / 2, exponent=2 / 7)


@rate_peaks_late.proof("only the place of the peak and the limit")
def peak_and_limit() -> Outcome:
    """With ℓ = log n, the rate is stationary only at ℓ = power / exponent, and tends to zero."""
    import sympy as sp

    ell, power, exponent = sp.symbols("ell power exponent", positive=True)
    rate = ell**power * sp.exp(-exponent * ell)
    (peak,) = sp.solve(sp.simplify(rate.diff(ell) / rate), ell)
    return identities({"peak": (peak, power / exponent), "limit": (sp.limit(rate, ell, sp.oo), 0)})


@uncheckable(
    "csr.theorem-4-encoder",
    source="Theorem 4",
    status=Status.ASYMPTOTIC,
    uses=("csr.eq-10-printed",),
)
def encoder_rate() -> None:
    """The encoder's error vanishes at the rate of recurrent regression.

        E_ζ = O( n^(−2p_R / (2p_R + d_s + 1)) (log n)⁶ )

    There is no finite check: the constant is unknown. The rate is cited from a result on
    regression, and the paper's encoder regresses on no distance (csr.eq-10-printed).
    """
