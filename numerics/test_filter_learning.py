"""The filter against the best possible. `python -m experiments.denoising` has the full sizes."""

import numpy as np
import pytest

from experiments.denoising import finite, sequences
from worldlemma import CausalStateFilter
from worldlemma.csr import CollapseWarning

briefly_trained = pytest.mark.filterwarnings("ignore::worldlemma.csr.CollapseWarning")


@briefly_trained
@pytest.mark.parametrize("name", ["oscillators", "dense, 6 states", "double integrator"])
def test_linear_systems_are_filtered_within_ten_percent_of_kalman(name, device):
    result = sequences.measure_linear(name, seed=1, episodes=100, updates=30, device=device)
    assert result["ratio"] < 1.1


def test_the_noise_is_estimated_within_twenty_percent():
    for name in ("oscillators", "dense, 6 states"):
        assert sequences.measure_noise(name, seed=1, episodes=40)["error"] < 0.2


def test_pendulum_error_is_ten_times_below_the_sensors():
    assert sequences.measure_pendulum(seed=1, updates=1000)["gain"] > 10


def test_distances_follow_the_exact_metric_and_ignore_the_distractor():
    result = finite.measure(seed=1)
    assert result["rank_correlation"] >= 0.9
    assert result["distractor_share"] < 0.1 < result["raw_distractor_share"]


@pytest.fixture(scope="module")
def pendulum():
    return sequences.rollouts("Pendulum-P", 10, 0.5, seed=0)


def test_reward_noise_is_reduced():
    observations, actions, rewards, _ = sequences.rollouts(
        "LinearGaussian", 40, 0.1, seed=0, reward_noise=0.0
    )
    noisy = np.random.default_rng(0).normal(rewards, 1.0)
    model = CausalStateFilter(2, 2, noise_std=0.1, reward_noise_std=1.0, bisimulation=False)
    model.fit(observations[:30], actions[:30], noisy[:30], updates=200)
    denoised = model.denoise_rewards(observations[30:], actions[30:], noisy[30:])
    shrinkage_alone = rewards.var() / (rewards.var() + 1)
    assert np.mean((denoised - rewards[30:]) ** 2) < shrinkage_alone / 2


@pytest.mark.parametrize("seed", [0, 3])
def test_constant_rewards_collapse_the_codes_but_not_the_memory(pendulum, seed):
    observations, actions, rewards, _ = pendulum
    model = CausalStateFilter(observations.shape[-1], 1, noise_std=0.5, seed=seed)
    model.fit(observations, actions, 0 * rewards, updates=200)
    with pytest.warns(CollapseWarning, match="bisimulation codes"):
        model.causal_states(observations, actions)
    assert model.last_health.rank > model.last_health.observation_rank


def test_the_printed_encoder_collapses_and_says_so(pendulum):
    observations, actions, rewards, _ = pendulum
    model = CausalStateFilter(
        observations.shape[-1], 1, variant="paper", score="mlp", hidden_dim=64, learning_rate=3e-3
    )
    with pytest.warns(CollapseWarning, match="encoder"):
        model.fit(observations, actions, rewards, updates=300)
