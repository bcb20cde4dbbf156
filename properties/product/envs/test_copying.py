"""Every task can be pickled and rendered as Gymnasium's own can."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest

from worldlemma import envs

TASKS = ["Pendulum-V", "Hopper-P", "Walker", "Ant-V", "LinearGaussian", "Catch", "Crafter", "Pong"]


def make(task, **options):
    noise = {"noise": 0.1} if task in envs.CONTROL_TASKS else {}
    env = gymnasium.make(f"worldlemma/{task}-v0", **noise, **options)
    env.action_space.seed(0)
    return env


@pytest.mark.parametrize("task", TASKS)
def test_a_copy_made_within_an_episode_goes_on_as_the_original(task):
    with make(task) as env:
        env.reset(seed=3)
        for _ in range(25):
            env.step(env.action_space.sample())
        twins = [pickle.loads(pickle.dumps(env)), copy.deepcopy(env)]
        actions = [env.action_space.sample() for _ in range(5)]

        def future(env):
            steps = [env.step(action)[:4] for action in actions]
            return steps if task == "Crafter" else [*steps, env.reset()[0]]  # its worlds are slow

        expected = future(env)
    for twin in twins:
        with twin:
            np.testing.assert_equal(future(twin), expected)


def test_a_robot_can_be_pickled_before_its_first_episode():
    with make("Hopper-P") as env, pickle.loads(pickle.dumps(env)) as twin:
        np.testing.assert_equal(twin.reset(seed=1), env.reset(seed=1))


@pytest.mark.parametrize("task", TASKS)
def test_rgb_array_list_gives_a_frame_for_each_observation(task):
    with make(task, render_mode="rgb_array_list") as env:
        env.reset(seed=0)
        for _ in range(2):
            env.step(env.action_space.sample())
        frames = np.array(env.render())
    assert (len(frames), frames.shape[3], frames.dtype) == (3, 3, np.uint8)
    assert (frames[0] != frames[-1]).any()
