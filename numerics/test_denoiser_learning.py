"""The denoiser against the Bayes optimum. `python -m experiments.denoising` has the full sizes."""

import numpy as np
import pytest

from experiments.denoising.mixtures import MIXTURES, measure
from worldlemma import Denoiser


@pytest.mark.parametrize(
    "name",
    ["two modes, 1-D", "a rare mode", "ring of 8", "5 correlated, 8-D", "shifted and scaled"],
)
def test_mixtures_are_denoised_within_three_percent_of_bayes(name):
    result = measure(MIXTURES[name](), seed=1, samples=10_000)
    assert result["ratio"] < 1.03
    assert result["w1_samples"] < result["w1_noisy"] / 2.5


def test_the_two_term_loss_keeps_the_clean_mixture():
    result = measure(MIXTURES["two modes, 2-D"](), 1, samples=5000, loss="two-term", updates=150)
    assert result["ratio"] < 1.03
    assert result["w1_samples"] < result["w1_noisy"] / 2.5


@pytest.mark.parametrize(("score", "updates"), [("mlp", 800), ("unet", 250)])
def test_free_form_scores_learn_the_modes(score, updates, device):
    mixture = MIXTURES["two modes, 1-D"]()
    result = measure(
        mixture, 1, draws=500, score=score, updates=updates, device=device, early_stop=20
    )
    # The best linear denoiser, which the networks start near, has a ratio of 1.9.
    assert result["ratio"] < 1.35
    assert result["w1_samples"] < result["w1_noisy"]


def test_guidance_moves_from_the_marginal_law_to_beyond_the_conditional(device):
    generator = np.random.default_rng(0)
    labels = generator.choice([-1.0, 1.0], (4000, 1))
    noisy = generator.normal(0.5 * labels, np.hypot(0.5, 0.3))
    denoiser = Denoiser(0.3, updates=300, device=device).fit(noisy, labels)
    ignoring, obeying, exaggerating = (denoiser.sample(1500, [1], guidance=w) for w in (0, 1, 3))
    assert (ignoring.mean(), ignoring.std()) == pytest.approx((0, 0.5**0.5), abs=0.08)
    assert (obeying.mean(), obeying.std()) == pytest.approx((0.5, 0.5), abs=0.08)
    assert exaggerating.mean() > 0.75
    assert denoiser.denoise([0.0], [1])[0] == pytest.approx(0.5 * 0.09 / 0.34, abs=0.04)
