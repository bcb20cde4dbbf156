"""The project's diffusion and its losses do what the claims say, as printed and corrected.

Where only two moments matter, `standard_points` stand in for random draws and the checks are exact.
"""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from worldlemma.csr.diffusion import losses, process
from worldlemma_spec import for_all
from worldlemma_spec.csr import diffusion, sampling, score_matching
from worldlemma_spec.csr.score_matching import GaussianSignal
from worldlemma_spec.laws import Gaussian, standard_points
from worldlemma_spec.strategies import gaussian_mixtures, gaussians

SCHEDULE = process.Schedule()
ALPHA_BAR = SCHEDULE.alpha_bar.numpy()
steps = st.integers(1, SCHEDULE.steps)
planar = gaussians(dimension=2)


def on_arrays(function, *arguments):
    tensors = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in arguments]
    return function(*tensors).numpy()


def independent(count, dimension):
    """`count` blocks of points that are exactly standard and exactly uncorrelated."""
    return np.hsplit(standard_points(count * dimension), count)


def forward(law, alpha_bar):
    z, noise = independent(2, law.dimension)
    return Gaussian.fit(on_arrays(process.forward_process, law.transform(z), alpha_bar, noise))


def by_step(score):
    """A score of the spec, as the project calls it."""
    return lambda x, k: torch.tensor(score(x.numpy(), ALPHA_BAR[k.numpy()][:, None]))


@for_all(clean=gaussians(dimension=2, singular=True), k=steps)
def test_forward_process_has_the_stated_marginals(clean, k):
    reached = forward(clean, ALPHA_BAR[k])
    yield diffusion.forward_marginal(reached, clean, alpha_bar=ALPHA_BAR[k])
    yield sampling.early_stopping(clean, reached, alpha_bar=ALPHA_BAR[k])


@for_all(clean=planar, k=steps)
def test_forward_process_mixes_at_the_repaired_rate(clean, k):
    at_start, at_end = (
        law.kl(Gaussian.standard(2)) for law in (clean, forward(clean, ALPHA_BAR[k]))
    )
    return sampling.mixing(at_start, at_end, steps=-np.log(ALPHA_BAR[k]))


@for_all(clean=planar, k=steps, noise_std=st.integers(1, 400).map(lambda n: n / 100))
def test_schedule_places_a_sensor_on_the_forward_process(clean, k, noise_std):
    rescaled = clean.noised(1, SCHEDULE.std(k) ** 2).noised(np.sqrt(ALPHA_BAR[k]), 0)
    yield diffusion.sensor_level(ALPHA_BAR[k], SCHEDULE.std(k))
    yield diffusion.data_is_diffused(rescaled, clean, alpha_bar=ALPHA_BAR[k])
    yield diffusion.intensity_matches_noise(SCHEDULE.delta(noise_std), noise_std)


@for_all(clean=planar, stop=st.sampled_from([0, 104, 282]), effort=0.15)
def test_reverse_process_retraces_the_forward_one(clean, stop):
    def score(x, k):
        return torch.tensor(clean.diffused(ALPHA_BAR[k[0]]).score(x.numpy()))

    start = clean.diffused(ALPHA_BAR[-1]).sample(5000, np.random.default_rng(0))
    samples = process.reverse_process(
        score,
        torch.tensor(start),
        SCHEDULE,
        start=SCHEDULE.steps,
        stop=stop,
        steps=200,
        generator=torch.Generator().manual_seed(0),
    )
    return diffusion.reverse_marginal(samples.numpy(), clean.diffused(ALPHA_BAR[stop]))


@for_all(
    clean=gaussians(), offset=st.integers(-8, 8).map(lambda n: n / 4), count=st.integers(1, 20)
)
def test_a_wrong_score_moves_the_samples_no_more_than_girsanov_allows(clean, offset, count):
    beta = 0.02
    z, noise = independent(2, 1)

    def run(error):
        law = Gaussian.standard(1)
        for _ in range(count):
            x = law.transform(z)
            score = clean.diffused(0.5).score(x) + error
            law = Gaussian.fit(on_arrays(process.reverse_step, x, score, beta, noise))
        return law

    return sampling.girsanov(run(0), run(offset), drift_gap=abs(offset), duration=count * beta)


@for_all(clean=gaussian_mixtures(dimension=2), k=steps)
def test_tweedie_gives_the_posterior_mean(clean, k):
    alpha_bar, noise_std = ALPHA_BAR[k], SCHEDULE.std(k)
    noisy = clean.noised(1, noise_std**2).sample(16, np.random.default_rng(0))
    x_delta = np.sqrt(alpha_bar) * noisy
    score = clean.diffused(alpha_bar).score(x_delta)
    denoised = on_arrays(process.tweedie, x_delta, score, alpha_bar)
    return diffusion.tweedie(denoised, noisy, clean, noise_std=noise_std)


@for_all(clean=planar, k=steps)
def test_printed_estimate_adds_noise_instead_of_removing_it(clean, k):
    z, epsilon = independent(2, 2)
    x_delta = clean.diffused(ALPHA_BAR[k]).transform(z)
    law = Gaussian.fit(on_arrays(process.printed_clean_estimate, x_delta, ALPHA_BAR[k], epsilon))
    assert diffusion.clean_estimate_printed(law, clean).violated
    return diffusion.law_of_the_printed_estimate(law, clean, noise_std=SCHEDULE.std(k))


@for_all(decay=st.integers(1, 9).map(lambda n: n / 10), k=steps, effort=0.5)
def test_dynamics_are_learned_from_denoised_states_only(decay, k):
    state, shock, noise, next_noise = standard_points(4).T
    noisy = state + SCHEDULE.std(k) * noise
    following = decay * state + shock + SCHEDULE.std(k) * next_noise
    x_delta = np.sqrt(ALPHA_BAR[k]) * noisy  # N(0, 1) again, so its score is -x
    denoised = on_arrays(process.tweedie, x_delta, -x_delta, ALPHA_BAR[k])
    assert score_matching.dynamics_from_noisy_states(noisy, following, decay=decay).violated
    return score_matching.dynamics_from_denoised_states(denoised, following, decay=decay)


def sampled_loss(loss, signal, *, count=40_000, seed=0):
    """One of the project's losses on fixed data and fixed noise, as a function of the score."""
    delta = SCHEDULE.delta(signal.noise_std)
    draws = np.random.default_rng(seed).standard_normal((2, count, 1))
    data = [torch.tensor(np.sqrt(signal.data_variance) * draws[0])]
    if loss is losses.two_term_loss:
        data.append(torch.tensor(signal.clean_std * draws[1]))

    def evaluate(score):
        generator = torch.Generator().manual_seed(seed)
        return float(loss(by_step(score), *data, SCHEDULE, delta=delta, generator=generator))

    return evaluate


# On 40,000 readings the best multiple has a standard error below 0.005: this is four of them.
SAMPLING_ERROR = 0.02
signals = st.builds(
    GaussianSignal,
    clean_std=st.sampled_from([0.5, 0.25, 1.0]),
    noise_std=st.sampled_from([SCHEDULE.std(k) for k in (104, 184)]),
    horizon=st.just(float(-np.log(ALPHA_BAR[-1]))),
)


@pytest.mark.parametrize("loss", [losses.ambient_loss, losses.two_term_loss])
@for_all(signal=signals, effort=0.15)
def test_corrected_losses_aim_at_the_clean_score(loss, signal):
    return score_matching.corrected_loss_learns_clean_score(
        sampled_loss(loss, signal), signal, tol=SAMPLING_ERROR
    )


@for_all(signal=signals, effort=0.15)
def test_printed_loss_aims_at_a_mixture_instead(signal):
    loss = sampled_loss(losses.printed_loss, signal)
    assert score_matching.printed_loss_learns_clean_score(loss, signal, tol=SAMPLING_ERROR).violated
    return score_matching.printed_loss_learns_mixture(loss, signal, tol=SAMPLING_ERROR)


def test_corrected_loss_improves_with_data():
    signal = GaussianSignal(noise_std=SCHEDULE.std(104))

    def error(count, seed):
        loss = sampled_loss(losses.ambient_loss, signal, count=count, seed=seed)
        return (score_matching.best_multiple(loss, signal.clean_score) - 1) ** 2

    errors = [np.mean([error(count, seed) for seed in range(20)]) for count in (20, 200, 2000)]
    sampling.score_error_falls(errors).assert_holds()


def test_samples_reach_the_clean_law_only_with_the_clean_score():
    signal = GaussianSignal(horizon=-np.log(ALPHA_BAR[-1]))

    def outcome(score):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(4000, 1, generator=generator, dtype=torch.float64)
        samples = process.reverse_process(
            by_step(score), x, SCHEDULE, start=SCHEDULE.steps, stop=1, generator=generator
        )
        return sampling.consistency_printed(samples.numpy()[:, 0], clean_std=signal.clean_std)

    assert outcome(signal.clean_score).holds
    assert outcome(signal.mixture_score).violated
