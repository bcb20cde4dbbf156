"""Gymnasium's toy-text environments, whose tables run on past the end of an episode."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import CliffWalkingEnv, TaxiEnv

import worldlemma as wl
from properties.mathematics.bisimulation.instances import golden
from worldlemma import bisimulation as bi


def two_state_env(table):
    spaces = {"observation_space": gym.spaces.Discrete(2), "action_space": gym.spaces.Discrete(1)}
    return SimpleNamespace(unwrapped=SimpleNamespace(P=table, **spaces))


@golden("bisimulation", "frozenlake")
def test_frozen_lake_matches_the_golden_metric(case):
    d = wl.bisimulation_metric(gym.make("FrozenLake-v1"), c_r=1.0, tolerance=case["atol"] / 2)
    np.testing.assert_allclose(d, case["expected"]["d"], rtol=0, atol=case["atol"])


def test_the_cliff_walk_stops_paying_at_the_goal():
    values = bi.optimal_values(CliffWalkingEnv(), gamma=0.9)
    assert values.shape == (48,)
    assert values[47] == 0
    assert values[36] == pytest.approx(-(0.9 ** np.arange(13)).sum())  # 13 steps at -1 each


def test_taxi_values_are_the_returns_of_real_episodes():
    env = TaxiEnv()
    values, policy = bi.optimal_values(env, gamma=0.9), bi.optimal_policy(env, gamma=0.9)
    assert values.shape == (500,)
    for seed in range(5):
        state, _ = env.reset(seed=seed)
        expected, rewards, terminated = values[state], [], False
        while not terminated:
            state, reward, terminated, _, _ = env.step(policy[state])
            rewards.append(reward)
        assert expected == pytest.approx(rewards @ 0.9 ** np.arange(len(rewards)))

    d = wl.bisimulation_metric(env)
    assert (0.1 * np.abs(values[:, None] - values) <= d + 1e-6).all()


def test_an_ending_in_a_live_state_gets_a_state_of_its_own():
    # State 0 pays 1 and ends the episode in state 1, where other episodes start and earn 2.
    env = two_state_env([[[(1.0, 1, 1, True)]], [[(1.0, 1, 2, False)]]])
    assert bi.optimal_values(env, gamma=0.5) == pytest.approx([1, 4, 0])


def test_reward_laws_are_kept_on_request():
    env = two_state_env([[[(0.5, 0, 0, False), (0.5, 0, 1, False)]], [[(1.0, 1, 0.5, False)]]])
    assert wl.bisimulation_metric(env)[0, 1] == 0
    by_law = wl.bisimulation_metric(bi.as_mdp(env, keep_reward_laws=True))
    assert by_law[0, 1] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("Blackjack-v1"), "BlackjackEnv has no table"),
        (lambda: TaxiEnv(fickle_passenger=True), "fickle_passenger=False"),
        (lambda: two_state_env([[[(1.0, 2, 0, False)]]] * 2), "leads to state 2"),
        (lambda: two_state_env([[[(0.5, 0, 0, False)]]] * 2), "sums to 0.5"),
    ],
)
def test_an_environment_without_a_true_table_is_refused(make, message):
    with pytest.raises(wl.InputError, match=message):
        wl.bisimulation_metric(make())


def test_weights_given_by_position_are_not_taken_for_rewards():
    with pytest.raises(wl.InputError, match="by name"):
        wl.bisimulation_metric(CliffWalkingEnv(), 0.1, 0.9)
