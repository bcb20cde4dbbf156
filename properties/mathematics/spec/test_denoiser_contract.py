"""The denoiser contract passes correct denoisers and rejects each planted mistake."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

import worldlemma as wl
import worldlemma_spec as spec

CONTRACT = "denoiser"


def empirical_bayes(noisy, noise_std, components=2):
    """Fit a Gaussian mixture to the readings by EM, and step along its score."""
    ranks = noisy[:, 0].argsort().argsort()
    shares = np.eye(components)[ranks * components // len(noisy)].T
    for _ in range(20):
        means = [np.average(noisy, axis=0, weights=share) for share in shares]
        spreads = [np.atleast_2d(np.cov(noisy.T, aweights=share)) for share in shares]
        parts = list(zip(means, spreads, strict=True))
        logs = [multivariate_normal(mean, spread).logpdf(noisy) for mean, spread in parts]
        shares = softmax(logs + np.log(shares.mean(axis=1))[:, None], axis=0)
    scores = [(mean - noisy) @ np.linalg.inv(spread) for mean, spread in parts]
    return noisy + noise_std**2 * np.einsum("kn,knd->nd", shares, scores)


def fresh_noise(noisy, noise_std):
    return noise_std * np.random.default_rng(1).standard_normal(noisy.shape)


def channel_by_channel(noisy, noise_std):
    return np.hstack([empirical_bayes(column[:, None], noise_std) for column in noisy.T])


def shrinks_towards_zero(noisy, noise_std):
    return noisy * (1 - noise_std**2 / np.mean(noisy**2, axis=0))


WRONG = {
    "1% too large": lambda noisy, noise_std: 1.01 * empirical_bayes(noisy, noise_std),
    "does nothing": lambda noisy, noise_std: noisy,
    "returns the mean": lambda noisy, noise_std: 0 * noisy + noisy.mean(axis=0),
    "Eq. 3 as printed": lambda noisy, noise_std: noisy - fresh_noise(noisy, noise_std),
    "linear": lambda noisy, noise_std: empirical_bayes(noisy, noise_std, components=1),
    "half a step": lambda noisy, noise_std: (noisy + empirical_bayes(noisy, noise_std)) / 2,
    "deviation for variance": lambda noisy, noise_std: empirical_bayes(noisy, noise_std**0.5),
    "noise level ignored": lambda noisy, noise_std: empirical_bayes(noisy, 0.5),
    "rows reversed": lambda noisy, noise_std: empirical_bayes(noisy, noise_std)[::-1],
    "a draw, not the mean": lambda noisy, noise_std: (
        empirical_bayes(noisy, noise_std) + fresh_noise(noisy, noise_std) / np.sqrt(2)
    ),
    "channel by channel": channel_by_channel,
    "shrinks towards zero": shrinks_towards_zero,
}


def project(noisy, noise_std):
    return wl.Denoiser(noise_std=noise_std, seed=0).fit(noisy).denoise(noisy)


@spec.parametrize(project, contract=CONTRACT)
def test_the_project_conforms(clause):
    clause()


def test_a_fitted_mixture_conforms():
    spec.check(empirical_bayes, contract=CONTRACT).assert_passed()


@pytest.mark.parametrize("denoise", WRONG.values(), ids=WRONG)
def test_planted_mistake_is_rejected(denoise):
    result = spec.check(denoise, contract=CONTRACT, fail_fast=True)
    assert not result.passed
    assert result.failures[0].outcome.claim == "csr.eq-3-risk"
