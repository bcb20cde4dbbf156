"""Diffusion and denoising

The paper's idea is that a noisy observation has already gone δ steps along the forward process

    x^k = √ᾱ_k x⁰ + √(1 − ᾱ_k) z

Notation:
    x, o             the clean signal, and a noisy reading of it
    τ, σ             the standard deviations of the signal and of the sensor's noise
    k, δ, K          a step, the step that the data has reached, and the last step
    ᾱ_k              the share of the signal's variance left at step k: exp(−k) in continuous time
    p_k, ∇ log p_k   the density at step k, and its score
    z, ε, w          standard Gaussian draws, and a Wiener process
    x̂⁰               the paper's estimate of the clean signal
"""

from __future__ import annotations

from typing import Any

import numpy as np

from worldlemma_spec.laws import Gaussian, GaussianMixture, standard_points
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim


@claim("csr.eq-2", source="Eq. 2", status=Status.AS_PRINTED, against=Against.SHIPPED)
def forward_marginal(reached: Gaussian, start: Gaussian, *, alpha_bar: float) -> Outcome:
    """The forward process shrinks the signal and adds noise, keeping unit variance unit.

        dx = −½ x dk + dw    takes N(m, C) to N(√ᾱ m, ᾱ C + (1 − ᾱ) I),    ᾱ = exp(−k)

    Any law has its mean and covariance changed in the same way.
    """
    return Outcome(
        hypotheses={"0 <= alpha_bar <= 1": 0 <= alpha_bar <= 1},
        lhs=reached.moments,
        relation="==",
        rhs=start.diffused(alpha_bar).moments,
    )


@forward_marginal.proof("for a Gaussian on the line")
def solves_the_fokker_planck_equation() -> Outcome:
    """With L = log p, the equation ∂p/∂k = ∂(½ x p)/∂x + ½ ∂²p/∂x² holds, divided by p."""
    import sympy as sp

    x, k, log_p = _log_marginal()
    score = log_p.diff(x)
    flow = sp.S.Half + x * score / 2 + (score.diff(x) + score**2) / 2
    return identities({"forward equation": (log_p.diff(k), flow)})


@claim(
    "csr.eq-4",
    source="Eq. 4, 38",
    status=Status.AS_PRINTED,
    uses=("csr.eq-2",),
    against=Against.SHIPPED,
)
def reverse_marginal(samples: Array, law: Gaussian, *, step_error: float = 0) -> Outcome:
    """With the exact score, the reverse process retraces the forward one.

        dx̄ = [ ½ x̄ + ∇ log p_{K−k}(x̄) ] dk + dw̄,   x̄⁰ ~ p_K    gives    x̄^k ~ p_{K−k}

    The score is that of time K − k, which Eq. 4 leaves unsaid. The samples, whitened by `law`,
    must have the moments of N(0, I) within five standard errors (one false alarm in a million
    for each moment), plus `step_error` for a sampler that takes finite steps.
    """
    whitened = np.linalg.solve(np.linalg.cholesky(law.covariance), (samples - law.mean).T).T
    return Outcome(
        lhs=Gaussian.fit(whitened).moments,
        relation="==",
        rhs=Gaussian.standard(law.dimension).moments,
        tol=5 * np.sqrt(2 / len(samples)) + step_error,
    )


@reverse_marginal.proof("for a Gaussian on the line")
def reversed_density_solves_the_reverse_equation() -> Outcome:
    """With drift b = ½ x + ∂L/∂x, running p backwards gives −∂p/∂k = −∂(b p)/∂x + ½ ∂²p/∂x²."""
    x, k, log_p = _log_marginal()
    score = log_p.diff(x)
    drift = x / 2 + score
    flow = -drift.diff(x) - drift * score + (score.diff(x) + score**2) / 2
    return identities({"reverse equation": (-log_p.diff(k), flow)})


def _log_marginal() -> tuple[Any, Any, Any]:
    """The symbols x and k, and log p_k(x) up to a constant, starting from N(m, τ²)."""
    import sympy as sp

    x, m = sp.symbols("x m", real=True)
    k, tau = sp.symbols("k tau", positive=True)
    variance = sp.exp(-k) * tau**2 + 1 - sp.exp(-k)
    return x, k, -((x - sp.exp(-k / 2) * m) ** 2) / (2 * variance) - sp.log(variance) / 2


@claim("csr.assumption-1", source="Assumption 1", status=Status.PREMISE, against=Against.SHIPPED)
def data_is_diffused(data: Gaussian, clean: Gaussian, *, alpha_bar: float) -> Outcome:
    """The data is the clean law after δ steps of the forward process.

        x^δ = √ᾱ_δ x + √(1 − ᾱ_δ) z

    Eq. 11 prints α_δ for ᾱ_δ. An additive sensor does not shrink its signal, so its readings
    meet this only after rescaling (csr.assumption-1-sensor).
    """
    return Outcome(lhs=data.moments, relation="==", rhs=clean.diffused(alpha_bar).moments)


@data_is_diffused.example
def rescaled_sensor() -> Outcome:
    """x + ½ z, multiplied by √0.8."""
    clean = Gaussian(1, 1)
    return data_is_diffused(clean.noised(1, 0.25).noised(np.sqrt(0.8), 0), clean, alpha_bar=0.8)


@data_is_diffused.counterexample
def raw_sensor() -> Outcome:
    """x + ½ z as it is read. From N(1, 1), diffusion never changes the variance."""
    clean = Gaussian(1, 1)
    return data_is_diffused(clean.noised(1, 0.25), clean, alpha_bar=0.8)


@claim(
    "csr.assumption-1-sensor",
    source="Assumption 1",
    status=Status.REPAIRED,
    uses=("csr.eq-2",),
    against=Against.SHIPPED,
)
def sensor_level(alpha_bar: float, noise_std: float) -> Outcome:
    """A rescaled additive sensor is one step of the forward process, set by its noise.

        o = x + σ z    gives    x^δ = √ᾱ_δ o    with    ᾱ_δ = 1 / (1 + σ²)

    In continuous time, δ = log(1 + σ²).
    """
    return Outcome(lhs=alpha_bar, relation="==", rhs=1 / (1 + noise_std**2))


@sensor_level.proof("in full")
def rescaled_noise_has_the_forward_variance() -> Outcome:
    """√ᾱ σ z must have variance 1 − ᾱ."""
    import sympy as sp

    sigma, alpha_bar = sp.symbols("sigma alpha_bar", positive=True)
    (level,) = sp.solve(alpha_bar * sigma**2 - (1 - alpha_bar), alpha_bar)
    return identities({"the only solution": (level, 1 / (1 + sigma**2))})


@claim(
    "csr.assumption-1-intensity",
    source="Section 5, Table 1",
    status=Status.PREMISE,
    against=Against.SHIPPED,
)
def intensity_matches_noise(delta: int, noise_std: float) -> Outcome:
    """The chosen δ is the step whose noise is nearest to the sensor's.

        δ = argmin_k |√((1 − ᾱ_k) / ᾱ_k) − σ|

    The paper gives 500 steps and linear β but no endpoints; this takes the usual 1e-4 and 0.02.
    Its δ = 1, 2, 3 then mean σ = 0.010, 0.015, 0.020, while its noise scales 0.1, 0.5, 1, 2 need
    δ = 20, 104, 184, 282. Read as continuous time, δ = 1, 2, 3 mean σ = 1.3, 2.5, 4.4.
    """
    alpha_bar = np.cumprod([1, *(1 - np.linspace(1e-4, 0.02, 500))])
    return Outcome(
        lhs=delta,
        relation="==",
        rhs=np.abs(np.sqrt(1 / alpha_bar - 1) - noise_std).argmin(),
    )


@intensity_matches_noise.example
def step_104_for_noise_one_half() -> Outcome:
    """σ = ½ is reached at step 104."""
    return intensity_matches_noise(104, 0.5)


@intensity_matches_noise.counterexample
def the_setting_of_the_experiments() -> Outcome:
    """The experiments use δ = 2, and Table 1 pairs it with σ = ½."""
    return intensity_matches_noise(2, 0.5)


@claim(
    "csr.eq-3-printed",
    source="Eq. 3",
    status=Status.REFUTED,
    repair="csr.eq-3",
    grade=Grade.FALSE_RESULT,
    uses=("csr.assumption-1",),
    against=Against.SHIPPED,
)
def clean_estimate_printed(estimate: Gaussian, clean: Gaussian) -> Outcome:
    """Subtracting Gaussian noise from the data recovers the clean law.

        x̂⁰ = (x^δ − √(1 − ᾱ_δ) ε) / √ᾱ_δ,   ε ~ N(0, I)    has the law of x

    A fresh ε is not the noise that was added. Subtracting it doubles the squared error instead
    of removing it.
    """
    return Outcome(lhs=estimate.moments, relation="==", rhs=clean.moments)


def _subtract_fresh_noise(clean_std: float, noise_std: float) -> Gaussian:
    """The moments of Eq. 3's estimate on the line, for a clean mean of zero."""
    alpha_bar = 1 / (1 + noise_std**2)
    x, z, epsilon = standard_points(3).T
    x_delta = np.sqrt(alpha_bar) * (clean_std * x + noise_std * z)
    return Gaussian.fit((x_delta - np.sqrt(1 - alpha_bar) * epsilon) / np.sqrt(alpha_bar))


@clean_estimate_printed.counterexample
def noisier_than_the_data() -> Outcome:
    """At τ = σ = ½ the clean variance is 0.25, the data's 0.5, and the estimate's 0.75."""
    return clean_estimate_printed(_subtract_fresh_noise(0.5, 0.5), Gaussian(0, 0.25))


@claim("csr.eq-87", source="Eq. 83-87", status=Status.AS_PRINTED, against=Against.SHIPPED)
def law_of_the_printed_estimate(
    estimate: Gaussian, clean: Gaussian, *, noise_std: float
) -> Outcome:
    """The estimate of Eq. 3 is the data with a second dose of noise.

        x̂⁰ = x + σ (z − ε)    has covariance    Cov(x) + 2σ² I

    The appendix derives this convolution itself, and then treats it as the clean law.
    """
    return Outcome(
        lhs=estimate.moments, relation="==", rhs=clean.noised(1, 2 * noise_std**2).moments
    )


@law_of_the_printed_estimate.example
def two_doses_of_noise() -> Outcome:
    """τ = σ = ½ gives 0.25 + 2 · 0.25."""
    estimate = _subtract_fresh_noise(0.5, 0.5)
    return law_of_the_printed_estimate(estimate, Gaussian(0, 0.25), noise_std=0.5)


@claim(
    "csr.eq-3",
    source="Eq. 3",
    status=Status.REPAIRED,
    uses=("csr.assumption-1-sensor",),
    against=Against.SHIPPED,
)
def tweedie(denoised: Array, noisy: Array, clean: GaussianMixture, *, noise_std: float) -> Outcome:
    """Subtracting the expected noise gives the posterior mean (Tweedie's formula).

        E[x | x^δ] = (x^δ + (1 − ᾱ_δ) ∇ log p_δ(x^δ)) / √ᾱ_δ

    It needs only the score of the noisy data. It is a point estimate, so it varies less than
    the clean signal does: τ⁴ / (τ² + σ²) for a Gaussian.
    """
    return Outcome(
        lhs=denoised, relation="==", rhs=clean.posterior_mean(noisy, noise_std), tol=1e-9
    )


@tweedie.proof("for a Gaussian on the line")
def gaussian_posterior() -> Outcome:
    """For N(m, τ²): the formula gives the posterior's mean, with error τ²σ² / (τ² + σ²)."""
    import sympy as sp

    x, o, m = sp.symbols("x o m", real=True)
    tau, sigma = sp.symbols("tau sigma", positive=True)
    log_posterior = -((x - m) ** 2) / (2 * tau**2) - (o - x) ** 2 / (2 * sigma**2)
    (mean,) = sp.solve(log_posterior.diff(x), x)
    alpha_bar = 1 / (1 + sigma**2)
    root = sp.sqrt(alpha_bar)
    score = -(root * o - root * m) / (alpha_bar * tau**2 + 1 - alpha_bar)
    total = tau**2 + sigma**2
    return identities(
        {
            "Tweedie's formula": ((root * o + (1 - alpha_bar) * score) / root, mean),
            "its squared error": (-1 / log_posterior.diff(x, 2), tau**2 * sigma**2 / total),
            "its variance": (mean.diff(o) ** 2 * total, tau**4 / total),
        }
    )


@claim(
    "csr.eq-3-risk",
    source="Eq. 3",
    status=Status.REPAIRED,
    uses=("csr.eq-3",),
    against=Against.TRAINED,
)
def near_least_risk(denoised: Array, best: Array, signal: Array, *, slack: float) -> Outcome:
    """A denoiser is as good as it is close to the posterior mean.

        E|x̂ − x|² = E|m − x|² + E|x̂ − m|²    for m = E[x | o] and any x̂(o)

    So its squared error is within a factor 1 + slack of the least possible exactly when

        E|x̂ − m|² ≤ slack · E|m − x|²

    This is the test for a learned denoiser. Rows are samples; `best` is m and `signal` is x.
    """
    return Outcome(lhs=np.mean((denoised - best) ** 2), rhs=slack * np.mean((best - signal) ** 2))


@near_least_risk.tight
def doing_nothing_doubles_the_error() -> Outcome:
    """At τ = σ = ½ the reading itself has error 0.25, and the posterior mean 0.125."""
    signal, noise = np.hsplit(standard_points(2) / 2, 2)
    best = Gaussian(0, 0.25).posterior_mean(signal + noise, 0.5)
    return near_least_risk(signal + noise, best, signal, slack=1)
