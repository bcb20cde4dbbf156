"""A denoiser

The function is given N readings x + noise_std · z, shape (N, D), and no clean sample, and returns
its estimate of each x. Its mean squared error must be within 15% of the posterior mean's, which
knows the clean law and is the least possible. The margin is for learning that law from 4000
readings: a fitted mixture of Gaussians uses up to a tenth of it.

There are only a few fixed cases, because each call may train a network.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from worldlemma_spec.contract import Contract, Fields
from worldlemma_spec.csr.diffusion import near_least_risk
from worldlemma_spec.laws import Gaussian, GaussianMixture
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.subject import Subject

READINGS = 4000
SLACK = 0.15


def _alike(yours: Fields, other: Fields) -> bool:
    """Within 1% of the estimates' variance, which leaves room for a fit that is not exact."""
    return bool(np.mean((yours[""] - other[""]) ** 2) <= 0.01 * other[""].var(axis=0).mean() + 1e-9)


contract = Contract(
    "denoiser",
    "denoise(noisy, noise_std=) -> (N, D) estimates of the clean rows of noisy (N, D)",
    alike=_alike,
)


def _judge(denoise: Subject, clean: Gaussian | GaussianMixture, noise_std: float) -> Outcome:
    rng = np.random.default_rng(0)
    signal = clean.sample(READINGS, rng)
    noisy = signal + noise_std * rng.standard_normal(signal.shape)
    denoised = denoise(noisy, noise_std=noise_std).array(noisy.shape)
    outcome = near_least_risk(denoised, clean.posterior_mean(noisy, noise_std), signal, slack=SLACK)
    return outcome.about("the mean squared distance of the estimates from the posterior means")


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


def _linear(noisy: Array, variance: float, *, jointly: bool = True) -> Array:
    """Tweedie's step for a Gaussian fitted to the readings."""
    spread = np.atleast_2d(np.cov(noisy.T))
    precision = np.linalg.inv(spread if jointly else np.diag(np.diag(spread)))
    return np.asarray(noisy - variance * (noisy - noisy.mean(axis=0)) @ precision)


@contract.mistake("returns the readings")
def _nothing(noisy: Array, noise_std: float) -> Array:
    """Step from each reading along the score of the noisy data, by σ² times it."""
    return noisy


@contract.mistake("returns the mean of the readings")
def _everything(noisy: Array, noise_std: float) -> Array:
    """That is the best estimate only if the readings are all noise."""
    return np.broadcast_to(noisy.mean(axis=0), noisy.shape)


@contract.mistake("uses σ in place of σ²")
def _deviation(noisy: Array, noise_std: float) -> Array:
    """`noise_std` is a standard deviation, and Tweedie's step needs the variance."""
    return _linear(noisy, noise_std)


@contract.mistake("shrinks towards zero")
def _uncentred(noisy: Array, noise_std: float) -> Array:
    """Shrink towards the mean, by a share that the variance about the mean sets."""
    return np.asarray(noisy * (1 - noise_std**2 / np.mean(noisy**2, axis=0)))


@contract.mistake("treats each channel alone")
def _separately(noisy: Array, noise_std: float) -> Iterator[Array]:
    """Use the joint law of the channels."""
    if noisy.shape[1] > 1:
        yield _linear(noisy, noise_std**2, jointly=False)


@contract.mistake("is linear in the readings")
def _gaussian(noisy: Array, noise_std: float) -> Array:
    """That is best only for a Gaussian signal. Fit a law that can have several modes."""
    return _linear(noisy, noise_std**2)
