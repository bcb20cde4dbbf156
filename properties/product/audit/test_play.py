"""`--env`: each checkpoint plays its own experience, in an environment that must fit it."""

import dataclasses
import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal

import worldlemma as wl
from properties.product.audit import drift
from worldlemma.audit.playing.environment import Environment
from worldlemma.audit.playing.observations import channels_last
from worldlemma.audit.playing.stage import Stage
from worldlemma.audit.report.page import render_page
from worldlemma.cli._auditing import keywords
from worldlemma.cli.demo import PAIR
from worldlemma.protocols import ActionPart, Interface, Traits

SMALL = {"frame_count": 256, "device": "cpu"}


def memoryless(**changes):
    made = drift.agent(**changes)
    made.observe = lambda memory, action, inputs: (inputs, inputs)
    return made


def played(tmp_path, *agents, out=None, **options):
    run = dataclasses.replace(drift.run_of(tmp_path, *agents), replay=None)
    return wl.audit_run(run, out, env=drift.Env, **SMALL, **options)


def test_each_checkpoint_is_judged_on_its_own_play(tmp_path):
    harmful = memoryless(policy=lambda s: Normal(0.15 * s[:, :1], 2.5), imagine=None)
    flattered = memoryless(predict_reward=lambda s: 1 - s[:, 0] ** 2)
    broken = memoryless(policy=lambda s: s[:, :1] * torch.nan)
    result = played(tmp_path, memoryless(), flattered, broken, harmful)
    exact, hopeful, nan, bad = result["checkpoints"]

    # x has the variance 1 at the start, and shrinks by 0.16 a step towards 0.1 / 0.84.
    lasting, settled = 1 - drift.END, 0.1 / 0.84
    truth = -settled / drift.END - (1 - settled) * 0.16 / (1 - 0.16 * lasting)
    low, high = exact["intervals"]["real_return"]
    assert low < truth < high
    assert exact["return"] == exact["real_return"] > exact["real_random_return"]
    low, high = exact["intervals"]["optimism"]
    assert low < 0 < high
    bonus = sum((drift.DISCOUNT * lasting) ** k for k in range(15))
    assert hopeful["optimism"] == pytest.approx(bonus, rel=0.05)

    assert nan["real_return"] is None
    assert "NaN" in nan["unmeasured"]["real_return"]
    kinds = {(finding["step"], finding["kind"]) for finding in result["findings"]}
    assert {(bad["step"], "no_real_gain"), (nan["step"], "not_finite")} <= kinds
    assert exact["step"] not in {step for step, _ in kinds}
    assert "An episode." in render_page([json.loads(json.dumps(result))])


def test_auditing_again_plays_nothing_and_another_environment_is_refused(tmp_path, no_page):
    agent, calls = memoryless(), []
    observe = agent.observe
    agent.observe = lambda *given: calls.append(1) or observe(*given)
    first = played(tmp_path, agent, out=tmp_path / "out")
    calls.clear()
    assert played(tmp_path, agent, out=tmp_path / "out")["checkpoints"] == first["checkpoints"]
    assert len(calls) == 1  # the trial of the fit
    with pytest.raises(wl.InputError, match="other inputs"):
        played(tmp_path, agent, out=tmp_path / "out", episodes=3)


def test_an_agent_with_only_a_trace_plays_as_one_that_observes(tmp_path):
    traced, observing = (played(tmp_path, made) for made in (drift.agent(), memoryless()))
    assert traced["checkpoints"][0]["real_return"] == observing["checkpoints"][0]["real_return"]


def test_a_model_without_an_actor_is_audited_on_random_play(tmp_path):
    result = played(tmp_path, memoryless(policy=None, value=None))
    (row,) = result["checkpoints"]
    assert (row["real_return"], row["unmeasured"]["real_return"]) == (
        None,
        "The agent has no actor.",
    )
    assert row["reward_r2"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("CartPole-v1", "takes one of 3 discrete actions, and the environment one of 2"),
        ("Pendulum-v1", "and the environment 1 continuous value"),
        ("MountainCar-v0", "sees frames of shape (32, 32, 3), and the environment shows Box"),
        ("Nothing-v7", "Cannot make the environment Nothing-v7"),
        ("absent.py:make", "Cannot import absent.py"),
    ],
)
def test_an_environment_that_does_not_fit_is_refused(command, tmp_path, env, words):
    result = command("audit", PAIR[0], "--env", env, "--out", tmp_path / "out")
    assert result.status == 2
    assert words in result.err
    assert not (tmp_path / "out" / "audit.json").exists()


def test_a_model_that_states_no_interface_is_refused_by_its_own_error(tmp_path):
    run = drift.run_of(tmp_path, torch.nn.Linear(7, 2))
    with pytest.raises(wl.InputError, match=r"CartPole-v1 does not fit the model.*shape \(4,\)"):
        wl.audit_run(run, env="CartPole-v1")


class Counter(gymnasium.Env):
    """Shows and pays the number of its steps, and remembers its actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.taken = observation_space, action_space, []

    def seen(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.seen(space[key]) for key in reversed(list(space))}
        return np.full(space.shape, len(self.taken) + np.prod(space.shape) % 7, space.dtype)

    def reset(self, *, seed=None, options=None):
        return self.seen(self.observation_space), {}

    def step(self, action):
        self.taken.append(action)
        return self.seen(self.observation_space), len(self.taken), len(self.taken) == 5, False, {}


def staged(observation_space, action_space=None, keys=(), extra_keys=(), **wanted):
    env = Counter(observation_space, action_space or spaces.Discrete(2))
    traits = Traits(input_keys=keys, extra_keys=extra_keys, interface=Interface(**wanted))
    return Stage(Environment.of(lambda: env, {}), traits, None), env


def box(*shape, dtype=np.float32):
    return spaces.Box(0, 255, shape, dtype)


def test_actions_are_stretched_and_repeated_and_their_rewards_added():
    bounds = spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf]))
    stage, env = staged(box(7), bounds, observation=(7,), action_repeat=3)
    stage.reset(0)
    first, second = stage.step(np.float32([0.5, 3])), stage.step(np.float32([-9, 0]))
    assert np.array(env.taken).tolist() == [[3, 3]] * 3 + [[0, 0]] * 2
    assert (first.reward, first.last, second.reward, second.terminal) == (6, False, 9, True)


def test_discrete_actions_keep_their_offset_and_a_time_limit_is_not_terminal():
    parts = (ActionPart(2, True), ActionPart(3, True))
    space = spaces.MultiDiscrete([2, 3], start=[5, -1])
    stage, env = staged(box(7), space, observation=(7,), actions=parts, time_limit=1)
    stage.reset(0)
    arrival = stage.step(np.float32([0, 1, 0, 0, 1]))
    assert (env.taken[0].tolist(), arrival.last, arrival.terminal) == ([6, 1], True, False)


def test_odd_bounds_and_soft_choices_give_the_action_that_was_meant():
    most = np.finfo(np.float32).max
    for space, action, meant in (
        (spaces.Box(-most, most, (1,)), [0.5], [0.5]),
        (spaces.Box(-2, 2, (2,), int), [0.9, -0.9], [2, -2]),
        (spaces.Discrete(3), [0, 0.99999994, 0], 1),
        (spaces.MultiDiscrete([2, 2]), [1.5, 7, 0.6, 0.4], [1, 0]),
    ):
        stage, env = staged(box(7), space, observation=(7,))
        stage.reset(0)
        stage.step(np.float32(action))
        assert env.taken[0].tolist() == meant


def test_frames_of_floats_are_frames():
    env = Counter(spaces.Box(0, 1, (3, 7, 7)), spaces.Discrete(2))
    for interface, white in ((None, 1), (Interface(observation=(7, 7, 3)), 255)):
        env.taken.clear()
        stage = Stage(Environment.of(lambda: env, {}), Traits(interface=interface), None)
        stage.reset(0)
        frame = stage.step(np.float32([1, 0])).observation
        assert (frame.shape, frame.max()) == ((7, 7, 3), white)


@pytest.mark.parametrize("shape", [(7, 7, 20), (8, 8, 17), (84, 84, 4), (6, 6, 6), (30, 40, 3)])
def test_the_channels_are_found_on_either_side(shape):
    frame = np.zeros(shape)
    assert channels_last(frame).shape == channels_last(frame.transpose(2, 0, 1)).shape == shape


def test_functions_that_differ_only_in_their_values_are_other_environments():
    def closure(limit):
        return lambda: gymnasium.make("CartPole-v1", max_episode_steps=limit)

    def bound(limit):
        return partial(gymnasium.make, "CartPole-v1", max_episode_steps=limit)

    for maker in (closure, bound):
        a, b, again = (Environment.of(maker(limit), {}).identity for limit in (5, 9, 5))
        assert a == again != b


def test_an_option_may_have_an_exponent():
    assert keywords("--env-option", ["a=1e-3", "b='1e-3'"]) == {"a": 0.001, "b": "1e-3"}


def test_frames_are_shrunk_made_grey_and_stacked_oldest_first():
    stage, _ = staged(box(3, 14, 14, dtype=np.uint8), observation=(7, 7, 3), frame_stack=3)
    stage.reset(0)
    frames = [stage.step(np.float32([1, 0])).observation for _ in range(3)]
    assert frames[0].shape == (7, 7, 3)
    assert [frame[0, 0].tolist() for frame in frames] == [[0, 0, 1], [0, 1, 2], [1, 2, 3]]


def test_keys_are_read_in_the_agents_order_with_the_reward_among_them():
    space = spaces.Dict(a=box(1), b=box(2), unused=box(3), pixels=box(7, 7, 3, dtype=np.uint8))
    extras = {"extra_keys": (("a", 1), ("reward", 1), ("b", 2)), "extras": 4}
    stage, _ = staged(
        space, keys=(("image", 3),), observation=(7, 7, 3), reward_key="reward", **extras
    )
    stage.reset(0)
    assert stage.step(np.float32([1, 0])).extras.tolist() == [2, 1, 3, 3]


@pytest.mark.parametrize(
    ("space", "wanted", "words"),
    [
        (box(4), {"observation": (3,)}, "observes 3 numbers, and the environment shows 4"),
        (spaces.Dict(a=box(3)), {"observation": (3,), "keys": (("b", 3),)}, "the agent reads b"),
        (box(8, 8, 3, dtype=np.uint8), {"observation": (3,)}, "the agent reads 3 numbers"),
        (box(8, 8, 3, dtype=np.uint8), {"observation": (9, 9, 3)}, r"the shape \(8, 8, 3\)"),
        (box(8, 8, dtype=np.uint8), {"observation": (8, 8, 3)}, r"the shape \(8, 8, 1\)"),
    ],
)
def test_observations_that_do_not_fit_are_named(space, wanted, words):
    with pytest.raises(wl.InputError, match=words):
        staged(space, **wanted)[0].reset(0)
