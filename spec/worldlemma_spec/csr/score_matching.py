"""What the loss learns

With unlimited data and capacity, a score network becomes the minimiser of its loss. For a
Gaussian signal N(0, τ²) on the line that minimiser has a closed form, so each loss can be asked
directly whether it aims at the clean score.

A loss is quadratic in the score φ, so if φ minimises it, the best multiple of φ is 1. That is
how the claims test a loss, which they take as a function of φ.

Notation:
    φ           the score network
    τ, σ        the standard deviations of the signal and of the sensor's noise
    k₀, δ, K    the first step, the step that the data has reached, and the last
    ᾱ_k         the share of the signal's variance left at step k
    x^δ, x̂⁰     the noisy data, and the paper's estimate of the clean signal
    ∇ log p_k   the clean signal's score at step k
    s, o, a     a state, its reading, and the slope of linear dynamics
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from worldlemma_spec.laws import Gaussian, normal_quadrature, standard_points
from worldlemma_spec.outcome import Array, Outcome, identities
from worldlemma_spec.statement import Against, Grade, Status, claim

Score = Callable[[Array, Array], Array]
"""φ(x, ᾱ_k), entry by entry. A step is named by its ᾱ, whatever the schedule."""
Loss = Callable[[Score], float]


@dataclass(frozen=True)
class GaussianSignal:
    """A signal N(0, clean_std²), read with Gaussian noise, and the losses on it.

    Steps run in continuous time, from `early_stop` (k₀) to `horizon` (K).
    """

    clean_std: float = 0.5
    noise_std: float = 0.5
    early_stop: float = 1e-3
    horizon: float = 10

    @property
    def delta(self) -> float:
        """The step that the data has reached."""
        return float(np.log1p(self.noise_std**2))

    @property
    def data_variance(self) -> float:
        """The variance of x^δ."""
        return (self.clean_std**2 + self.noise_std**2) / (1 + self.noise_std**2)

    @property
    def estimate_variance(self) -> float:
        """The variance of Eq. 3's x̂⁰."""
        return self.clean_std**2 + 2 * self.noise_std**2

    def clean_score(self, x: Array, alpha_bar: Array) -> Array:
        """∇ log p_k of the clean signal."""
        return -x / _diffused(self.clean_std**2, alpha_bar)

    def mixture_score(self, x: Array, alpha_bar: Array) -> Array:
        """The score of the mixture of the two laws that Eq. 5 regresses on."""
        second_applies = alpha_bar <= np.exp(-self.delta)
        weights = 1 / (self.horizon - self.early_stop), second_applies / (self.horizon - self.delta)
        slope, density = np.zeros_like(x), np.zeros_like(x)
        for weight, start in zip(
            weights, (self.estimate_variance, self.data_variance), strict=True
        ):
            variance = _diffused(start, alpha_bar)
            part = weight * np.exp(-(x**2) / (2 * variance)) / np.sqrt(variance)
            slope, density = slope - part * x / variance, density + part
        return slope / density

    def printed_loss(self, score: Score) -> float:
        """Eq. 5, which noises both x̂⁰ and x^δ as if they stood at step 0."""
        from_estimate = self._term(score, self.estimate_variance, origin=0, first=self.early_stop)
        return from_estimate + self._term(score, self.data_variance, origin=0, first=self.delta)

    def appendix_loss(self, score: Score) -> float:
        """Eq. 25, whose second term is `corrected_loss`."""
        first = self._term(score, self.estimate_variance, origin=0, first=self.early_stop)
        return first + self.corrected_loss(score)

    def corrected_loss(self, score: Score) -> float:
        """The second term alone, noising x^δ onwards from step δ."""
        return self._term(score, self.data_variance, origin=self.delta, first=self.delta)

    def _term(self, score: Score, variance: float, *, origin: float, first: float) -> float:
        """E|φ(x^k) − ∇ log p(x^k | x^origin)|² for k uniform on [first, K], by quadrature."""
        z, weights = normal_quadrature(24)
        edges = np.linspace(np.sqrt(first), np.sqrt(self.horizon), 201) ** 2  # finer near k = 0
        k = ((edges[1:] + edges[:-1]) / 2)[:, None, None]
        kept = np.exp(origin - k)
        x = np.sqrt(kept * variance) * z[:, None] + np.sqrt(1 - kept) * z
        misses = (score(x, np.exp(-k)) + z / np.sqrt(1 - kept)) ** 2
        return float(np.average(misses @ weights @ weights, weights=np.diff(edges)))


def _diffused(variance: float, alpha_bar: Array) -> Array:
    return alpha_bar * variance + 1 - alpha_bar


def best_multiple(loss: Loss, score: Score) -> float:
    """The c that minimises loss(c · φ): the vertex of the parabola through c = 0, 1 and 2."""

    def at(c: float) -> float:
        return loss(lambda x, alpha_bar: c * score(x, alpha_bar))

    low, middle, high = at(0), at(1), at(2)
    return 1 - (high - low) / (2 * (high - 2 * middle + low))


@claim(
    "csr.eq-5-printed",
    source="Eq. 5, 6, 22-25, 68",
    status=Status.REFUTED,
    repair="csr.eq-5",
    grade=Grade.FALSE_RESULT,
    uses=("csr.eq-3-printed",),
    against=Against.SHIPPED,
)
def printed_loss_learns_clean_score(loss: Loss, signal: GaussianSignal, *, tol: float) -> Outcome:
    """The two-term loss is minimised by the clean score.

        argmin_φ  E|φ − ∇ log p(x^k | x̂⁰)|² + E|φ − ∇ log p(x^k | x^δ)|²  =  ∇ log p_k

    The two terms regress on different laws, and the first is noisier than the data. The
    minimiser is the score of their mixture, so the model's samples are wider than its data.
    """
    return Outcome(lhs=best_multiple(loss, signal.clean_score), relation="==", rhs=1, tol=tol)


@printed_loss_learns_clean_score.counterexample
def a_flatter_score_does_better() -> Outcome:
    """At τ = σ = ½ and K = 10, scaling the clean score down lowers the loss."""
    signal = GaussianSignal()
    return printed_loss_learns_clean_score(signal.printed_loss, signal, tol=1e-3)


@printed_loss_learns_clean_score.counterexample
def also_in_the_appendix() -> Outcome:
    """The same, with the better second term of Eq. 25."""
    signal = GaussianSignal()
    return printed_loss_learns_clean_score(signal.appendix_loss, signal, tol=1e-3)


@claim(
    "csr.eq-5-minimiser",
    source="Eq. 5, 6",
    status=Status.REPAIRED,
    uses=("csr.eq-87",),
    against=Against.SHIPPED,
)
def printed_loss_learns_mixture(loss: Loss, signal: GaussianSignal, *, tol: float) -> Outcome:
    """The two-term loss is minimised by the score of a mixture.

        argmin_φ = ∇ log ( w₁ N(0, v₁) + w₂ N(0, v₂) )

        w₁ = 1 / (K − k₀)          v₁ = ᾱ_k (τ² + 2σ²) + 1 − ᾱ_k
        w₂ = 1[k ≥ δ] / (K − δ)    v₂ = ᾱ_k Var(x^δ) + 1 − ᾱ_k

    The appendix (Eq. 25) noises x^δ onwards from step δ instead, which puts τ² for Var(x^δ).
    The first component remains either way.
    """
    return Outcome(lhs=best_multiple(loss, signal.mixture_score), relation="==", rhs=1, tol=tol)


@printed_loss_learns_mixture.example
def the_mixture_cannot_be_rescaled() -> Outcome:
    """τ = σ = ½ and K = 10, within the error of the quadrature over k."""
    signal = GaussianSignal()
    return printed_loss_learns_mixture(signal.printed_loss, signal, tol=1e-3)


@claim(
    "csr.eq-5",
    source="Eq. 5, 25",
    status=Status.REPAIRED,
    uses=("csr.assumption-1", "csr.eq-2"),
    against=Against.SHIPPED,
)
def corrected_loss_learns_clean_score(loss: Loss, signal: GaussianSignal, *, tol: float) -> Outcome:
    """Noising the data onwards from step δ learns the clean score at every later step.

        argmin_φ E|φ(x^k) − ∇ log p(x^k | x^δ)|² = ∇ log p_k    for k > δ
        x^k | x^δ ~ N( √(ᾱ_k / ᾱ_δ) x^δ, 1 − ᾱ_k / ᾱ_δ )

    This is the second term of Eq. 25, alone. It says nothing of steps below δ: cross those with
    Tweedie's formula (csr.eq-3), or assume more about the clean law.
    """
    return Outcome(lhs=best_multiple(loss, signal.clean_score), relation="==", rhs=1, tol=tol)


@corrected_loss_learns_clean_score.example
def the_clean_score_cannot_be_rescaled() -> Outcome:
    """τ = σ = ½ and K = 10. The quadrature is exact for a linear score."""
    signal = GaussianSignal()
    return corrected_loss_learns_clean_score(signal.corrected_loss, signal, tol=1e-9)


@corrected_loss_learns_clean_score.proof("for a Gaussian on the line")
def least_squares_slope_is_the_clean_score() -> Outcome:
    """Target and input are jointly Gaussian, so the best φ is the least-squares line."""
    import sympy as sp

    tau, at_delta, at_k = sp.symbols("tau alpha_bar_delta alpha_bar_k", positive=True)
    kept = at_k / at_delta
    variance = kept * (at_delta * tau**2 + 1 - at_delta) + 1 - kept
    covariance = sp.sqrt(1 - kept) * (-1 / sp.sqrt(1 - kept))  # of x^k and the target
    return identities({"slope": (covariance / variance, -1 / (at_k * tau**2 + 1 - at_k))})


@claim("csr.eq-7-printed", source="Eq. 7, 8", status=Status.PREMISE, against=Against.SHIPPED)
def dynamics_from_noisy_states(noisy: Array, following: Array, *, decay: float) -> Outcome:
    """The code that the losses condition on is free enough of noise to learn the true dynamics.

        s′ = a s + noise    ⇒    E[o′ | o] = a o

    Eqs. 7 and 8 condition on ζ(o), which the paper takes to be denoised. They do not make it so.
    Noise that is left in it flattens the slope by τ² / (τ² + σ²).
    """
    return Outcome(lhs=noisy @ following / (noisy @ noisy), relation="==", rhs=decay)


def _noisy_transitions() -> tuple[Array, Array]:
    """Successive readings of s′ = 0.8 s + 0.6 w, with τ = 1 and σ = ½."""
    s, w, z, z_next = standard_points(4).T
    return s + z / 2, 0.8 * s + 0.6 * w + z_next / 2


@dynamics_from_noisy_states.example
def a_clean_condition() -> Outcome:
    """Only the next reading is noisy."""
    return dynamics_from_noisy_states(standard_points(4)[:, 0], _noisy_transitions()[1], decay=0.8)


@dynamics_from_noisy_states.counterexample
def the_slope_is_flattened() -> Outcome:
    """A true coefficient of 0.8 is fitted as 0.64."""
    return dynamics_from_noisy_states(*_noisy_transitions(), decay=0.8)


@claim(
    "csr.eq-7",
    source="Eq. 7, 8",
    status=Status.REPAIRED,
    uses=("csr.eq-3",),
    against=Against.SHIPPED,
)
def dynamics_from_denoised_states(denoised: Array, following: Array, *, decay: float) -> Outcome:
    """Predicting from the posterior mean of the state learns linear dynamics.

        s′ = a s + noise    ⇒    E[o′ | o] = a E[s | o]

    The same holds with the whole history in place of o, which is what a filter conditions on.
    """
    return Outcome(lhs=denoised @ following / (denoised @ denoised), relation="==", rhs=decay)


@dynamics_from_denoised_states.example
def the_slope_is_recovered() -> Outcome:
    """The same readings, denoised first, give 0.8."""
    noisy, following = _noisy_transitions()
    denoised = Gaussian(0, 1).posterior_mean(noisy[:, None], 0.5)[:, 0]
    return dynamics_from_denoised_states(denoised, following, decay=0.8)
