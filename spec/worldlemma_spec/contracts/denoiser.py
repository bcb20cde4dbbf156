"""What a denoiser must do.

It is given N readings x + noise_std · z, shape (N, D), and no clean sample, and returns its
estimate of each x. Its mean squared error must be within 15% of the posterior mean's, which
knows the clean law and is the least possible. The margin is for learning that law from 4000
readings: a fitted mixture of Gaussians uses up to a tenth of it.

There are only a few fixed cases, because each call may train a network.
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.contract import Contract
from worldlemma_spec.csr.diffusion import near_least_risk
from worldlemma_spec.laws import Gaussian, GaussianMixture
from worldlemma_spec.outcome import Outcome
from worldlemma_spec.subject import Subject

READINGS = 4000
SLACK = 0.15

contract = Contract(
    "denoiser", "denoise(noisy, noise_std=) -> (N, D) estimates of the clean rows of noisy (N, D)"
)


def _judge(denoise: Subject, clean: Gaussian | GaussianMixture, noise_std: float) -> Outcome:
    rng = np.random.default_rng(0)
    signal = clean.sample(READINGS, rng)
    noisy = signal + noise_std * rng.standard_normal(signal.shape)
    denoised = denoise(noisy, noise_std=noise_std).array(noisy.shape)
    return near_least_risk(denoised, clean.posterior_mean(noisy, noise_std), signal, slack=SLACK)


@contract.clause(
    pinned=[
        {"clean": Gaussian(0, 0.25), "noise_std": 0.5},
        {"clean": Gaussian(200, 16), "noise_std": 3.0},
    ]
)
def shrinks_a_gaussian(denoise: Subject, clean: Gaussian, noise_std: float) -> Outcome:
    """A Gaussian signal is shrunk towards its mean by τ² / (τ² + σ²), in any units."""
    return _judge(denoise, clean, noise_std)


@contract.clause(pinned=[{"clean": Gaussian([1, -1], [[1, 0.95], [0.95, 1]]), "noise_std": 0.5}])
def uses_other_channels(denoise: Subject, clean: Gaussian, noise_std: float) -> Outcome:
    """Correlated channels inform each other."""
    return _judge(denoise, clean, noise_std)


_TWO_MODES = GaussianMixture(Gaussian(-1, 0.04), Gaussian(1, 0.04), weights=[0.7, 0.3])


@contract.clause(pinned=[{"clean": _TWO_MODES, "noise_std": 0.5}])
def finds_the_modes(denoise: Subject, clean: GaussianMixture, noise_std: float) -> Outcome:
    """With two modes the best estimate is neither linear nor the nearer mode."""
    return _judge(denoise, clean, noise_std)
