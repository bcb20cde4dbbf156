"""Crafter, Pong and Catch through Gymnasium."""

import math
import subprocess
import sys

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from worldlemma import InputError
from worldlemma.envs.catch import CatchEnv
from worldlemma.envs.crafter import ACHIEVEMENTS, CrafterEnv, achievement_score
from worldlemma.envs.pong import PongEnv

# A short day-and-night in which the player cannot die, so that many creatures are despawned.
EPISODE = """
import hashlib, numpy as np
from worldlemma.envs.crafter import CrafterEnv
env = CrafterEnv(render_mode="rgb_array")
digest = hashlib.sha256(env.reset(seed=0)[0].tobytes())
for action in np.random.default_rng(0).integers(5, size=330):
    env._game._player.health = 9
    digest.update(env.step(action)[0].tobytes())
    if RENDER:
        env.render()
digest.update(env._game._world._obj_map.tobytes())
"""


@pytest.mark.parametrize("make", [CatchEnv, CrafterEnv, PongEnv])
@pytest.mark.filterwarnings("error")
def test_gymnasium_accepts_the_environment(make):
    if make is PongEnv:
        pytest.importorskip("ale_py")
    with make(render_mode="rgb_array") as env:
        check_env(env, skip_render_check=True)
        assert env.render().shape[-1] == 3


@pytest.mark.parametrize("make", [CatchEnv, CrafterEnv, PongEnv])
def test_an_action_outside_the_space_is_refused(make):
    if make is PongEnv:
        pytest.importorskip("ale_py")
    with make() as env:
        env.reset(seed=0)
        for action in (-1, env.action_space.n):
            with pytest.raises(InputError, match=f"no action {action}"):
                env.step(action)


def test_crafter_repeats_in_another_process_whether_or_not_it_is_rendered():
    here = {"RENDER": True}
    exec(EPISODE, here)
    script = f"RENDER = False\n{EPISODE}\nprint(digest.hexdigest())"
    there = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert there.stdout.decode().strip() == here["digest"].hexdigest()


def test_in_crafter_death_terminates_and_the_time_limit_truncates():
    env = CrafterEnv(length=2)
    first = env.reset(seed=1)[0]
    assert [env.step(0)[2:4] for _ in range(2)] == [(False, False), (False, True)]
    assert not np.array_equal(env.reset()[0], first)
    env._game._player.health = 0
    assert env.step(0)[2:4] == (True, False)


def test_the_achievement_score_is_a_geometric_mean_of_percentages():
    nothing, everything = (dict.fromkeys(ACHIEVEMENTS, count) for count in (0, 3))
    assert achievement_score([nothing]) == 0
    assert achievement_score([everything, nothing]) == pytest.approx(50)
    one = nothing | {"collect_wood": 2}
    assert achievement_score([one]) == pytest.approx(math.pow(101, 1 / 22) - 1)
    with pytest.raises(InputError, match="at least one"):
        achievement_score([])


def test_pong_stacks_frames_from_oldest_to_newest_and_repeats_each_action():
    pytest.importorskip("ale_py")
    with PongEnv(size=84, stack=4) as env:
        env.reset(seed=0)
        frames, rewards = zip(*(env.step(0)[:2] for _ in range(80)), strict=True)
        assert env._game.unwrapped.ale.getEpisodeFrameNumber() == 4 * 80
    assert frames[-1].shape == (84, 84, 4)
    assert np.array_equal(frames[40][..., :3], frames[39][..., 1:])
    assert not np.array_equal(frames[40][..., 3], frames[39][..., 3])
    assert set(rewards) == {0, -1}


def test_every_ball_of_catch_can_be_caught_from_the_pixels():
    env, columns = CatchEnv(balls=200), np.arange(32)
    (frame, _), total, truncated = env.reset(seed=0), 0, False
    while not truncated:
        ball = np.average(columns, weights=frame[..., 0].sum(0) * (frame[:27, :, 0].sum(0) > 0))
        paddle = np.average(columns, weights=frame[-1, :, 2])
        action = 1 + int(np.clip(round((ball - paddle) / 4), -1, 1))
        frame, reward, _, truncated, _ = env.step(action)
        total += reward
    assert total == 200
