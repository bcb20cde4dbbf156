"""The filter's estimators for faulty sensors, each against a dense and obvious computation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from worldlemma import CausalStateFilter
from worldlemma.csr import Channel, Episode
from worldlemma.csr.arrays import weights_of
from worldlemma.csr.diffusion.asynchronous import AsynchronousDiffusion
from worldlemma.csr.diffusion.deconvolution import NoisyMixture
from worldlemma.csr.diffusion.gaps import Completion
from worldlemma.csr.diffusion.networks import score_network, seeded_weights
from worldlemma.csr.episodes import stack
from worldlemma.csr.filter.priors import MixturePrior
from worldlemma.csr.linear.kalman import KalmanPath, LinearStep
from worldlemma.csr.linear.statespace import StateSpace
from worldlemma.csr.sensors import exact, quiet
from worldlemma.csr.sensors.guard import Belief, Guard, Weighing
from worldlemma.csr.sensors.survey import Sensors
from worldlemma.csr.sensors.trends import Trend

seeds = st.integers(0, 2**32 - 1)
masks = st.lists(st.booleans(), min_size=3, max_size=3).map(np.array)
few = settings(max_examples=max(5, settings().max_examples // 5))
FLOAT32 = {"rtol": 2e-3, "atol": 2e-4}


def conditioned(mean, covariance, readout, reading):
    """The law of x given reading = readout x + N(0, I), and the reading's density."""
    total = readout @ covariance @ readout.T + np.eye(len(readout))
    gain = covariance @ readout.T @ np.linalg.inv(total)
    density = multivariate_normal(readout @ mean, total).pdf(reading) if len(reading) else 1.0
    return (
        mean + gain @ (reading - readout @ mean),
        covariance - gain @ readout @ covariance,
        density,
    )


def mixture_posterior(weights, means, covariances, reading, present):
    """The mean and variance of each clean channel, and the density of the readings there are."""
    found = [
        conditioned(mean, covariance, np.eye(len(mean))[present], reading[present])
        for mean, covariance in zip(means, covariances, strict=True)
    ]
    centres, spreads, densities = map(np.array, zip(*found, strict=True))
    shares = weights * densities / (weights @ densities)
    mean = shares @ centres
    return mean, shares @ (spreads.diagonal(0, 1, 2) + (centres - mean) ** 2), weights @ densities


@few
@given(seeds, masks)
def test_the_networks_posterior_and_likelihood_integrate_out_missing_channels(seed, present):
    with seeded_weights(seed):
        network = score_network("mixture", 3, 2, hidden=4, components=3)
        network.base.data.normal_(0, 0.6)
        condition, reading = torch.randn(1, 2), 2 * torch.randn(1, 3)
    diffusion = AsynchronousDiffusion(network, loss="likelihood")
    diffusion.level.fill_(1)
    with torch.no_grad():
        law = network.law(condition)
        log_density = law.log_density(reading, diffusion.level, torch.tensor(present)[None])
    factors = law.factors[0].numpy()
    covariances = [
        np.diag(v) + np.outer(f, f) for v, f in zip(law.variances[0], factors, strict=True)
    ]
    weights, y = law.logits[0].softmax(0).numpy(), reading[0].numpy()
    mean, variance, density = mixture_posterior(
        weights, law.means[0].numpy(), covariances, y, present
    )

    prior = MixturePrior(weights_of(diffusion, as_numpy=True), condition.numpy())
    belief = prior.given(y[None], present[None])
    np.testing.assert_allclose(y * present + belief.change[0], mean, **FLOAT32)
    np.testing.assert_allclose(belief.variance[0], variance, **FLOAT32)
    np.testing.assert_allclose(log_density[0], np.log(density), **FLOAT32)


@few
@given(seeds, masks)
def test_the_denoiser_fills_a_gap_with_the_posterior_mean(seed, present):
    random = np.random.default_rng(seed)
    roots, means, reading = (
        random.normal(size=(2, 3, 3)),
        random.normal(size=(2, 3)),
        random.normal(size=3),
    )
    weights, clean, completion = np.array([0.3, 0.7]), roots @ roots.mT, Completion(3, 2)
    completion.adopt(NoisyMixture(weights, means, clean + np.eye(3), 0), [Channel("noisy")] * 3)
    found = completion.posterior(np.where(present, reading, np.nan)[None])
    wanted = mixture_posterior(weights, means, clean, reading, present)[:2]
    np.testing.assert_allclose(np.concatenate(found), wanted, atol=1e-9)


def linear_steps(model, noise, readings, actions):
    """For each reading: the prediction's variance, and what the update gives."""
    path = KalmanPath(len(noise), 1, variances=True)
    path.adopt(model, noise, np.arange(len(noise)), np.arange(1))
    weights, state = weights_of(path, as_numpy=True), np.zeros((1, path.state_size), np.float32)
    for t, (reading, action) in enumerate(zip(readings, actions, strict=True)):
        step = LinearStep(weights, state, action[None], np.array([min(t, 199)]), noise)
        change, shrinkage, state = step.update(np.nan_to_num(reading)[None], ~np.isnan([reading]))
        yield step.variance[0], change[0], shrinkage[0], state[0]


@few
@given(seeds)
def test_the_kalman_step_is_exact_when_its_readings_have_gaps(seed):
    random = np.random.default_rng(seed)
    dynamics, readout = 0.5 * random.normal(size=(2, 4)), random.normal(size=(3, 3))
    root, noise = np.tril(random.normal(size=(2, 2))), random.uniform(0.3, 2, 3)
    mean, covariance = random.normal(size=2), np.eye(2)
    model = StateSpace(dynamics, readout, root, np.diag(noise), mean, covariance)
    readings, actions = random.normal(size=(8, 3)), random.normal(size=(8, 1))
    readings[2:][random.random((6, 3)) < 0.4] = np.nan
    for t, (variance, change, shrinkage, state) in enumerate(
        linear_steps(model, noise, readings, actions)
    ):
        if t:
            mean = dynamics @ [*mean, *actions[t], 1]
            covariance = dynamics[:, :2] @ covariance @ dynamics[:, :2].T + root @ root.T
        seen, whitened = ~np.isnan(readings[t]), readout[:, :2] / noise[:, None]
        np.testing.assert_allclose(variance, np.diag(whitened @ covariance @ whitened.T), **FLOAT32)
        errors = (readings[t] - readout[:, 2]) / noise
        mean, covariance, _ = conditioned(mean, covariance, whitened[seen], errors[seen])
        np.testing.assert_allclose(state[:2], mean, **FLOAT32)
        estimate = np.nan_to_num(readings[t]) + change
        np.testing.assert_allclose(estimate, readout @ [*mean, 1], **FLOAT32)
        left = np.diag(whitened @ covariance @ whitened.T)
        np.testing.assert_allclose(shrinkage[seen], 1 - left[seen], **FLOAT32)


def test_an_endless_gap_cannot_overflow_and_its_excess_then_dies_away():
    """The model doubles its state at every step, and its two channels read the same one."""
    noise, one = np.array([0.01, 0.02]), np.eye(1)
    model = StateSpace(np.array([[2.0, 0, 0]]), np.eye(2)[[0, 0]], one, np.diag(noise), [0], one)
    readings = np.concatenate([np.full((80, 2), np.nan), np.ones((4, 2))])
    *_, states = map(
        np.array, zip(*linear_steps(model, noise, readings, np.zeros((84, 1))), strict=True)
    )
    excess = states[:, 16]
    assert excess[79] == pytest.approx(1e6)
    assert states[80, 0] == pytest.approx(1, abs=1e-4)
    assert not states[-1, 16:].any()


@few
@given(seeds, st.floats(0, 5), st.booleans())
def test_a_trend_is_the_kalman_filter_of_an_integrated_random_walk(seed, gap, present):
    random = np.random.default_rng(seed)
    root, mean, (q_level, q_slope) = (
        random.normal(size=(2, 2)),
        random.normal(size=2),
        random.random(2),
    )
    covariance = root @ root.T
    trend = Trend(*mean, *covariance[np.triu_indices(2)]).after(gap, q_level, q_slope)
    kept = trend.slope / mean[1]
    assert 1 / (1 + 0.03 * gap) <= kept + 1e-12 <= 1 + 2e-12
    move = np.array([[1, gap * kept], [0, kept]])
    wander = q_slope * np.array([[gap**3 / 3, gap**2 / 2], [gap**2 / 2, gap]])
    mean, covariance = (
        move @ mean,
        move @ covariance @ move.T + wander + np.diag([q_level * gap, 0]),
    )
    reading = mean[0] + random.uniform(-3, 3)  # not a jump
    if present:
        mean, covariance, _ = conditioned(mean, covariance, np.eye(1, 2), np.array([reading]))
    found = trend.given(np.array(reading), np.array(present))
    np.testing.assert_allclose(found, [*mean, *covariance[np.triu_indices(2)]], atol=1e-9)


@given(st.floats(0.05, 0.95), st.floats(-30, 30))
def test_the_guard_averages_its_hypotheses_by_bayes_rule(shrinkage, reading):
    """At an episode's start, where the model predicts 0 and every filter knows only the range."""
    guard, sensors = (weights_of(each.double(), as_numpy=True) for each in (Guard(), Sensors(1)))
    sensors.spread[:] = 20
    one, state = np.ones((1, 1)), np.zeros((1, Guard().state_size))
    weighing = Weighing(guard, sensors, state, one > 0, one, 0 * one, one / shrinkage - 1)
    belief = Belief(-shrinkage * reading * one, shrinkage * one, (1 - shrinkage) * one)
    found = weighing.conclude(reading * one, one > 0, belief)

    totals = np.append(1 / shrinkage, 1 + 60**2 + guard.q_level + guard.q_slope / 3)
    fits = -(reading**2 / (guard.levels * totals) + np.log(guard.levels * totals)) / 2
    weights = guard.start * np.exp(fits - fits.max())
    # The least expected error, relative to the noise, if no more noise than was fitted is removed.
    stakes = weights / np.minimum(guard.levels, 1)
    changes = -reading / totals / np.maximum(guard.levels, 1)
    assert found.change.item() == pytest.approx(np.average(changes, weights=stakes), abs=1e-6)
    np.testing.assert_allclose(
        found.state[0, -weights.size :], weights.ravel() / weights.sum(), atol=1e-9
    )


def allowance(roughness, steps, **means):
    usual = dict.fromkeys(quiet.Evidence._fields, 1) | {"squared_change": 0.9, "shrinkage": 0.9}
    sums = quiet.Evidence(**usual | {"log_difference": np.log(1 + roughness)} | means)
    return quiet.allowance(
        steps * np.array(sums)[None, None, :, None], np.array([roughness]), 16
    ).item()


def best_scale(noise, shrinkage, squared_change):
    """A correction of slope -λ, scaled by t, has the error r - 2 t λ r + t² E[c²]."""
    scales = np.linspace(0, 1, 2001)
    return scales[np.argmin(scales**2 * squared_change - 2 * scales * shrinkage * noise)]


@given(st.floats(0, 0.7), st.floats(0.001, 0.6))
def test_a_fall_in_the_models_error_scales_corrections_to_the_least_error(share, noise):
    surprise = share + (1 - share) * noise
    wanted = best_scale(noise, 0.5, 0.5 * surprise)
    fallen = {"surprise": surprise, "model_shrinkage": 1 - share}
    assert allowance(1, 1e6, **fallen) == pytest.approx(wanted, abs=1e-3)
    assert allowance(1, 1, **fallen) == 1  # one step proves nothing


@given(st.floats(0.001, 0.5), st.floats(0.5, 1.4), st.floats(0, 0.2))
def test_a_fall_in_the_differences_does_so_too_unless_little_would_be_gained(noise, excess, rough):
    fallen = {"log_difference": np.log(noise + rough)}
    found = allowance(rough, 1e6, squared_change=0.9 * noise * excess, **fallen)
    assert found == pytest.approx(best_scale(noise, 0.9, 0.9 * noise * excess), abs=1e-3)
    assert allowance(rough, 1e6, squared_change=3 * noise, **fallen) == 0


def test_the_logarithms_of_fourth_differences_measure_the_noise():
    steps, present, history, logs = (
        np.arange(60),
        np.ones((2000, 1), bool),
        np.zeros((2000, 1, 5)),
        [],
    )
    for reading in np.random.default_rng(0).normal(steps[:, None, None] ** 3, 0.3, (60, 2000, 1)):
        history, *difference = quiet.differenced(history, reading, present)
        logs.append(quiet.evidence(*[reading] * 4, *difference, 0).log_difference)
    assert not np.any(logs[:4])
    assert np.exp(np.mean(logs[4:])) == pytest.approx(0.3**2, rel=0.035)  # four sigma


def test_roughness_is_the_noise_whatever_the_smooth_motion():
    steps, noise = np.arange(20_000), np.random.default_rng(0).normal(0, 0.1, 20_000)
    assert exact.roughness(noise + 9 * np.sin(steps / 4)) == pytest.approx(0.1, rel=0.05)  # 4 sigma


@pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")
@pytest.mark.parametrize("guarded", [True, False])
def test_training_and_stepping_use_one_model(guarded):
    """The loss that training takes in torch is the density that the step's own prior gives."""
    random = np.random.default_rng(0)
    actions, times = random.normal(size=(4, 12, 1)), random.uniform(1, 3, (4, 12)).cumsum(1)
    readings = np.concatenate(
        [random.normal(size=(4, 12, 1)), random.integers(2, size=(4, 12, 1))], -1
    )
    readings[..., 1] += 0 if guarded else random.normal(size=(4, 12))
    causal = CausalStateFilter(2, 1, noise_std=0.5, guarded=guarded, memory_dim=4, hidden_dim=4)
    causal.fit(readings, actions, None, times=times, updates=3)
    model, seen = causal.model, []
    model.observation_denoiser.network.head.register_forward_hook(
        lambda _, x, __: seen.append(x[0])
    )
    model.lstm.register_forward_hook(lambda _, __, y: seen.append(y[0][0]))
    episode = Episode(readings[0], actions[0], np.zeros(12), times=times[0])
    batch = causal._focus._whole._batch(stack([episode]))
    with torch.no_grad():
        model.losses(batch, torch.Generator())
        memory, context = seen
        network = model.observation_denoiser.denoise(batch.observations[0], context).numpy()
        model.linear_share.zero_()
        stepped = [step.beliefs[0].change[0] for step in model._scan_batch(batch)]
    np.testing.assert_allclose(causal.replay([episode])[0].latents, memory, **FLOAT32)
    if not guarded:  # with the guard, the exact channel is integrated out
        np.testing.assert_allclose(readings[0] + 0.5 * np.array(stepped), network, **FLOAT32)
    else:
        law = MixturePrior(weights_of(model.observation_denoiser, as_numpy=True), context.numpy())
        centred = (readings[0] - model.observation_units.centre.numpy()) / 0.5
        wanted = law.given(centred, np.tile([True, False], (12, 1))).change
        np.testing.assert_allclose(np.array(stepped)[:, 0], wanted[:, 0], **FLOAT32)
