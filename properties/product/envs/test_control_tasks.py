"""The control tasks: their sizes, their noise, and what they keep from the agent."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from worldlemma import InputError
from worldlemma.envs import CONTROL_TASKS, NoisyObservation, bullet, make_env, random_rollouts

# Table 2 of the CSR-ADM paper: channels of the whole, -P and -V observations, and actions.
TABLE_2 = {"Hopper": (15, 9, 6, 3), "Walker": (22, 13, 9, 6), "Ant": (28, 17, 11, 8)}


def play(env, seed, steps=25):
    """Each observation and reward of an episode's start, under a fixed sequence of actions."""
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (steps, *env.action_space.shape))
    first, _ = env.reset(seed=seed)
    results = [env.step(action.astype(np.float32)) for action in actions]
    return np.array([first, *(r[0] for r in results)]), np.array([r[1] for r in results])


# Gaussian noise is unbounded, Pendulum's torque is in [-2, 2], and the wrappers are the point.
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized|unwrapped version)")
@pytest.mark.filterwarnings("error:.*WARN(?!.*(infinity|symmetric and|unwrapped version))")
@pytest.mark.parametrize("task", CONTROL_TASKS)
def test_every_task_passes_gymnasiums_checks(task):
    with gymnasium.make(f"worldlemma/{task}-v0", noise=0.1) as env:
        check_env(env, skip_render_check=True)


@pytest.mark.parametrize("robot", TABLE_2)
def test_robots_have_the_papers_sizes(robot):
    *sizes, actions = TABLE_2[robot]
    for view, size in zip(("", "-P", "-V"), sizes, strict=True):
        with make_env(robot + view) as env:
            assert env.reset(seed=0)[0].shape == env.observation_space.shape == (size,)
            assert env.action_space.shape == (actions,)
            assert env.spec.max_episode_steps == 1000


def test_hoppers_views_split_positions_from_velocities():
    whole, positions, velocities = (play(make_env(f"Hopper{v}"), 0)[0] for v in ("", "-P", "-V"))
    np.testing.assert_array_equal(positions, whole[:, [0, 1, 2, 6, 7, 8, 10, 12, 14]])
    np.testing.assert_array_equal(velocities, whole[:, [3, 4, 5, 9, 11, 13]])
    assert not velocities[0].any()  # the robot starts at rest


def test_pendulum_is_gymnasiums_own():
    observations, rewards = play(gymnasium.make("Pendulum-v1"), 3)
    for task, channels in (("Pendulum-P", [0, 1]), ("Pendulum-V", [2])):
        ours, our_rewards = play(make_env(task), 3)
        np.testing.assert_array_equal(ours, observations[:, channels])
        np.testing.assert_array_equal(our_rewards, rewards)


@pytest.mark.parametrize("task", ["Hopper-P", "Walker-V", "Ant", "Pendulum-P", "LinearGaussian"])
def test_an_episode_depends_on_its_seed_alone(task):
    with make_env(task, noise=0.1) as env:
        first, other, again = play(env, 5), play(env, 6), play(env, 5)
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first[0], other[0])


def test_noise_has_the_stated_size_and_is_independent():
    rollouts = random_rollouts("LinearGaussian", episodes=30, noise=[0.2, 1.0], reward_noise=0.5)
    seen = np.concatenate([r.observations - r.clean_observations for r in rollouts])
    earned = np.concatenate([r.rewards - r.clean_rewards for r in rollouts])
    noise = np.column_stack([seen, earned]) / [0.2, 1.0, 0.5]
    with_previous = np.hstack([noise[1:], noise[:-1]])
    # 3000 draws: a variance has standard error 0.026 and a covariance 0.018. Four of the former.
    np.testing.assert_allclose(with_previous.T @ with_previous / len(noise), np.eye(6), atol=0.1)


def test_spikes_and_gaps_come_at_the_stated_rates_and_spare_the_other_readings():
    rollouts = random_rollouts("LinearGaussian", episodes=15, spikes=0.1, gaps=0.2)
    errors = np.concatenate([r.observations - r.clean_observations for r in rollouts]).ravel()
    present = errors[~np.isnan(errors)]
    spikes = present[present != 0]
    # 3000 readings: four standard errors are 0.03 and 0.025.
    assert len(present) / len(errors) == pytest.approx(0.8, abs=0.03)
    assert len(spikes) / len(present) == pytest.approx(0.1, abs=0.025)
    assert [abs(spikes).min(), -spikes.min(), spikes.max()] == pytest.approx([2, 8, 8], abs=0.3)


def test_noise_does_not_echo_the_tasks_own_random_numbers():
    rollouts = random_rollouts("LinearGaussian", episodes=200, noise=1.0, max_episode_steps=1)
    start = np.array([r.clean_observations[0] for r in rollouts])
    noise = np.array([r.observations[0] for r in rollouts]) - start
    assert np.abs(np.corrcoef(start.T, noise.T)[:2, 2:]).max() < 0.28  # four standard errors


@pytest.mark.parametrize("task", ["Hopper-P", "Pendulum-V", "LinearGaussian"])
def test_nothing_clean_comes_out(task):
    noisy, clean = make_env(task, noise=0.1), make_env(task)
    for ours, true in zip(play(noisy, 0), play(clean, 0), strict=True):
        assert (ours != true).all()
    assert noisy.reset(seed=0)[1] == noisy.step(noisy.action_space.sample())[4] == {}


def test_falling_terminates_and_the_time_limit_truncates():
    for limit, expected in ((1000, (True, False)), (2, (False, True))):
        with make_env("Hopper-P", max_episode_steps=limit) as env:
            env.reset(seed=0)
            while not any(ending := env.step(np.ones(3, np.float32))[2:4]):
                pass
        assert ending == expected


def test_closing_one_robot_leaves_the_next_alone():
    first = make_env("Hopper")
    first.close()
    with make_env("Hopper", render_mode="rgb_array") as second:  # reuses the simulation's number
        first.close()
        del first
        second.reset(seed=0)
        assert second.render().std() > 0


def test_robots_are_silent_and_repeat_across_processes():
    script = (
        "import gymnasium, numpy\n"
        "env = gymnasium.make('worldlemma.envs:worldlemma/Hopper-P-v0', noise=0.1)\n"
        "env.reset(seed=1)\n"
        "print([env.step(numpy.ones(3, 'f'))[1] for _ in range(9)])\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    with make_env("Hopper-P", noise=0.1) as env:
        env.reset(seed=1)
        assert done.stdout == f"{[env.step(np.ones(3, 'f'))[1] for _ in range(9)]}\n"


@pytest.mark.parametrize(
    "task", ["Hopper-P", "pybullet_envs:HopperBulletEnv-v0", "HopperPyBulletEnv-v0"]
)
def test_a_missing_pybullet_is_named_with_its_extra(monkeypatch, task):
    """bulletphysics/bullet3#4368: PyBullet's own `pybullet_envs` needs a long-gone Gym."""
    for module in ("pybullet", "pybullet_envs", "pybullet_envs_gymnasium.gym_locomotion_envs"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pybullet_envs_gymnasium.*'bullet' extra"):
        make_env(task)


def test_a_robot_of_another_size_is_refused_before_its_channels_are_picked(monkeypatch):
    monkeypatch.setitem(bullet._CLASSES, "Hopper", "Walker2DBulletEnv")
    with pytest.raises(InputError, match=r"22 channels.*15.*pybullet_envs_gymnasium"):
        make_env("Hopper-P")


@pytest.mark.parametrize("task", ["Pendulum", "Hopper", "LinearGaussian"])
def test_every_body_can_be_told_not_to_render(task):
    with make_env(task, render_mode=None) as env:
        assert env.render_mode is None


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("Hoper-P", {}, "Unknown task 'Hoper-P'.*Hopper-P"),
        ("no_such_module:Task-v0", {}, "cannot make"),
        ("FrozenLake-v1", {}, "one-dimensional Box"),
        ("LinearGaussian", {"system": np.eye(2)}, "LinearSystem"),
        ("Pendulum-P", {"noise": [0.1, [0.1]]}, "one per channel"),
        ("Pendulum-P", {"gaps": 1}, "gaps is 1. Give a chance"),
        ("Pendulum-P", {"noise": -0.1}, "0 or more"),
        ("Pendulum-P", {"noise": float("nan")}, "0 or more"),
        ("Pendulum-P", {"noise": [0.1, 0.1, 0.1]}, "or 2: one per channel"),
        ("Pendulum-P", {"reward_noise": float("inf")}, "0 or more"),
    ],
)
def test_bad_requests_are_explained(task, options, message):
    with pytest.raises(InputError, match=message):
        make_env(task, **options)


def test_the_noise_wrapper_suits_other_environments():
    env = NoisyObservation(gymnasium.make("CartPole-v1"), 100.0)
    assert env.reset(seed=0)[0] in env.observation_space
    np.testing.assert_array_equal(
        env.reset(seed=0)[0], make_env("CartPole-v1", noise=100.0).reset(seed=0)[0]
    )


@pytest.mark.parametrize(("task", "message"), [("a:b:c", "Unknown.*Catch"), ("catch", "frames")])
def test_a_name_that_is_no_control_task_is_explained(task, message):
    with pytest.raises(InputError, match=message):
        make_env(task)
