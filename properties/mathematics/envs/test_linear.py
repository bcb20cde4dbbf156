"""The Kalman filter against conditioning the joint Gaussian outright."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

from worldlemma import InputError
from worldlemma.envs import LinearSystem, random_rollouts


def joint_law(system, actions):
    """Mean and covariance of the stacked clean observations of len(actions) steps."""
    F, steps = system.transition, len(actions)
    power = np.linalg.matrix_power
    spread = np.block(
        [[power(F, t - k) if k <= t else 0 * F for k in range(steps)] for t in range(steps)]
    )
    view = np.kron(np.eye(steps), system.observation) @ spread
    pushes = np.concatenate([np.zeros(len(F)), *(system.control @ a for a in actions[:-1])])
    shocks = block_diag(system.initial_covariance, *[system.process_covariance] * (steps - 1))
    return view @ pushes, view @ shocks @ view.T


@given(st.integers(0, 2**32), *[st.integers(1, 3)] * 4)
def test_the_filter_gives_the_posterior_mean(seed, states, controls, channels, rank):
    draw = np.random.default_rng(seed).standard_normal
    shock, start = draw((states, rank)), draw((states, rank))
    matrices = 0.5 * draw((states, states)), draw((states, controls)), draw((channels, states))
    system = LinearSystem(*matrices, shock @ shock.T, start @ start.T)
    noise, seen, actions = 0.1 + np.abs(draw(channels)), draw((4, channels)), draw((4, controls))

    filtered = system.kalman_filter(seen[None], actions[None], noise_std=noise)[0]

    for steps in range(1, 5):
        mean, covariance = joint_law(system, actions[:steps])
        noisy = covariance + np.diag(np.tile(noise**2, steps))
        posterior = mean + covariance @ np.linalg.solve(noisy, seen[:steps].ravel() - mean)
        np.testing.assert_allclose(filtered[steps - 1], posterior[-channels:], atol=1e-7)


def test_the_environment_follows_the_systems_law():
    system = LinearSystem.oscillators()
    rollouts = random_rollouts("LinearGaussian", episodes=300, max_episode_steps=4)
    laws = [joint_law(system, rollout.actions) for rollout in rollouts]
    residuals = [r.observations.ravel() - mean for r, (mean, _) in zip(rollouts, laws, strict=True)]
    white = np.linalg.solve(np.linalg.cholesky(laws[0][1]), np.transpose(residuals))
    np.testing.assert_allclose(white @ white.T / 300, np.eye(8), atol=0.33)  # 4 standard errors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"control": np.ones((3, 2))}, r"control \(3, 2\)"),
        ({"transition": np.full((4, 4), np.nan)}, "finite"),
        ({"process_covariance": -np.eye(4)}, "semidefinite"),
    ],
)
def test_an_impossible_system_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        replace(LinearSystem.oscillators(), **change)


def test_the_filter_names_the_shapes_it_needs():
    with pytest.raises(InputError, match=r"\(N, T, 2\)"):
        LinearSystem.oscillators().kalman_filter(np.zeros((5, 2)), np.zeros((5, 2)), noise_std=1)
