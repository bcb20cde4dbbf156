"""Clean returns, and the floors that blind policies set."""

import numpy as np
import pytest

from worldlemma import InputError
from worldlemma.envs import (
    constant_floor,
    evaluate,
    random_floor,
    random_rollouts,
    search_constant_action,
)


class Recorder:
    """Holds one action, and keeps what it was shown."""

    def __init__(self, *action):
        self.action, self.seen = action, []

    def reset(self, count):
        self.seen.append([])

    def act(self, observations):
        self.seen[-1].append(observations)
        return np.tile(np.float32(self.action), (len(observations), 1))


def test_the_policy_sees_noise_and_the_return_has_none():
    clean, noisy = Recorder(0, 0), Recorder(0, 0)
    returns = evaluate(noisy, "LinearGaussian", noise=2.0, episodes=3)
    np.testing.assert_array_equal(returns, evaluate(clean, "LinearGaussian", episodes=3))
    positions = np.array(clean.seen[0])
    np.testing.assert_allclose(returns, -(positions**2).sum(axis=(0, 2)), rtol=1e-5)
    assert np.std(noisy.seen[0] - positions) == pytest.approx(2.0, rel=0.12)  # 4 standard errors


def test_episodes_of_unequal_length_do_not_affect_each_other():
    policy = Recorder(0, 0, 0)
    together = evaluate(policy, "Hopper-P", episodes=12)
    assert [len(group[0]) for group in policy.seen] == [10, 2]
    assert len(set(together)) == 12
    for count in (1, 2, 11):
        np.testing.assert_array_equal(
            evaluate(policy, "Hopper-P", episodes=count), together[:count]
        )


@pytest.mark.parametrize("action", [(0.0,), (0.0, float("nan"))])
def test_unusable_actions_are_refused(action):
    with pytest.raises(InputError, match=r"finite and of shape \(1, 2\)"):
        evaluate(Recorder(*action), "LinearGaussian", episodes=1)


def test_no_episodes_is_not_a_result():
    with pytest.raises(InputError, match="at least 1"):
        random_floor("Pendulum-P", episodes=0)


@pytest.mark.parametrize(
    ("measure", "options"),
    [
        (random_floor, {"episodes": 2.5}),
        (random_floor, {"seed": -1}),
        (constant_floor, {"seed": None}),
        (search_constant_action, {"seed": -1}),
    ],
)
def test_counts_and_seeds_must_be_whole(measure, options):
    with pytest.raises(InputError, match="whole number"):
        measure("Pendulum-P", **options)


def test_a_rollouts_action_and_reward_follow_its_observation():
    (rollout,) = random_rollouts("LinearGaussian", episodes=1, noise=0.5)
    cost = (rollout.clean_observations**2).sum(1) + 0.01 * (rollout.actions**2).sum(1)
    np.testing.assert_allclose(rollout.clean_rewards, -cost, rtol=1e-5)


@pytest.mark.parametrize("floor", [random_floor, constant_floor])
def test_a_floor_is_the_same_on_both_views(floor):
    np.testing.assert_array_equal(floor("Hopper-P", episodes=2), floor("Hopper-V", episodes=2))


def test_hoppers_constant_beats_doing_nothing_which_beats_chance():
    best = constant_floor("Hopper", episodes=10).mean()
    still = constant_floor("Hopper", episodes=10, action=np.zeros(3)).mean()
    assert best > still > random_floor("Hopper", episodes=10).mean()


def test_the_search_beats_its_starting_point():
    found = search_constant_action("Hopper", tries=8, seed=1)
    scores = [constant_floor("Hopper", episodes=2, seed=1, action=a) for a in (found, np.zeros(3))]
    assert scores[0].mean() >= scores[1].mean()
    # On the linear system any steady push only moves the state off the origin.
    assert np.abs(search_constant_action("LinearGaussian", tries=8)).max() < 0.15
