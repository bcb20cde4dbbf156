"""Distractors have the stated laws, and leave the task as it was."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

from worldlemma import InputError
from worldlemma.envs import Distractors, make_env, random_rollouts

KINDS = {"white": 2, "slow": 2, "periodic": 2}


def observed(task="LinearGaussian", episodes=2, **options):
    rollouts = random_rollouts(task, episodes=episodes, **options)
    return np.stack([r.observations for r in rollouts]), np.stack([r.rewards for r in rollouts])


@pytest.mark.parametrize("task", ["Pendulum-P", "Hopper-V", "MountainCarContinuous-v0"])
def test_the_tasks_own_channels_and_rewards_stay_as_they_were(task):
    plain, rewards = observed(task, max_episode_steps=5)
    seen, paid = observed(task, max_episode_steps=5, distractors=KINDS)
    np.testing.assert_array_equal(seen[..., :-6], plain)
    np.testing.assert_array_equal(paid, rewards)


def test_each_kind_has_variance_one_and_its_own_memory():
    seen = observed(episodes=60, distractors=KINDS)[0][..., 2:].astype(float)
    # The slow ones give about 300 independent values, so a variance has standard error 0.08.
    np.testing.assert_allclose(np.cov(seen.reshape(-1, 6).T), np.eye(6), atol=0.3)
    kept = (seen[:, 1:] * seen[:, :-1]).sum((0, 1)) / np.square(seen[:, :-1]).sum((0, 1))
    np.testing.assert_allclose(kept[:2], 0, atol=0.05)  # four standard errors, here and below
    np.testing.assert_allclose(kept[2:4], 0.95, atol=0.016)
    for wave in np.moveaxis(seen[..., 4:], -1, 0):  # x(t - 1) + x(t + 1) = 2 cos(ω) x(t)
        middle, around = wave[:, 1:-1], wave[:, :-2] + wave[:, 2:]
        cosine = (middle * around).sum() / np.square(middle).sum() / 2
        np.testing.assert_allclose(around, 2 * cosine * middle, atol=1e-5)
        assert 10 <= 2 * np.pi / np.arccos(cosine) <= 100
        assert wave[:, 0].std() > 0.7


def test_mixing_is_one_rotation_that_the_distractors_seed_chooses():
    def rotation(seed, episode_seed):
        plain, mixed = (
            observed(seed=episode_seed, distractors=KINDS | {"mixed": mixed, "seed": seed})[0]
            for mixed in (False, True)
        )
        return np.linalg.lstsq(plain.reshape(-1, 8), mixed.reshape(-1, 8))[0]

    first = rotation(0, 0)
    np.testing.assert_allclose(first @ first.T, np.eye(8), atol=1e-4)
    np.testing.assert_allclose(first, rotation(0, 1), atol=1e-4)
    assert np.abs(first).max() < 0.95
    assert np.abs(first - rotation(1, 0)).max() > 0.3


def test_a_copy_and_a_rebuilt_spec_give_the_same_observations():
    env = make_env("Pendulum-P", noise=0.1, distractors=Distractors(**KINDS, mixed=True))
    rebuilt = gymnasium.make(EnvSpec.from_json(env.spec.to_json()))
    np.testing.assert_array_equal(env.reset(seed=3)[0], rebuilt.reset(seed=3)[0])
    twin, action = copy.deepcopy(env), np.ones(1, np.float32)
    np.testing.assert_array_equal(env.step(action)[0], twin.step(action)[0])


@pytest.mark.parametrize(
    ("distractors", "message"),
    [(16, "each kind"), ({"slow": -1}, "slow"), ({"pink": 1}, "pink"), ({"mixed": True}, "to mix")],
)
def test_bad_distractors_are_explained(distractors, message):
    with pytest.raises(InputError, match=message):
        make_env("Pendulum-P", distractors=distractors)
