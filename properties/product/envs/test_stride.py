"""The quick step of a robot is the step of the package that defines it."""

import numpy as np
import pytest

from worldlemma import InputError, envs

pytest.importorskip("pybullet_envs_gymnasium")


@pytest.mark.parametrize("robot", ["Hopper", "Walker", "Ant"])
def test_the_observations_rewards_and_falls_are_the_packages(robot):
    """A robot that renders is stepped by the package."""
    with envs.make_env(robot) as ours, envs.make_env(robot, render_mode="rgb_array") as theirs:
        ours.action_space.seed(0)
        falls = 0
        for seed, size in enumerate([1.3, 0.02]):  # beyond the limits, and too weak to stand
            for env in (ours, theirs):
                env.reset(seed=seed)
            for _ in range(80):
                action = size * ours.action_space.sample()
                found, wanted = ours.step(action), theirs.step(action)
                np.testing.assert_allclose(found[0], wanted[0], rtol=0, atol=1e-6)  # float32
                assert found[1:3] == (pytest.approx(wanted[1], abs=1e-6), wanted[2])
                if found[2]:
                    falls += 1
                    break
        assert falls
        with pytest.raises(InputError, match="finite numbers"):
            ours.step(action * np.nan)
