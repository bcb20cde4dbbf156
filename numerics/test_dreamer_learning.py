"""The trainer learns, on each device."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from numerics.verdicts import assert_dreamers_targets_conform
from worldlemma import open_run
from worldlemma._core.tensors import read_state, write_state
from worldlemma.dreamer.agent import Agent
from worldlemma.dreamer.config import PRESETS
from worldlemma.dreamer.experience import Player, ReplayBuffer, stack_rows
from worldlemma.dreamer.losses import corrected_tc_penalty, printed_tc_penalty
from worldlemma.dreamer.training import train

CATCH, CARTPOLE = PRESETS["catch"], PRESETS["cartpole"]


@pytest.fixture(scope="module")
def replay():
    player, buffer, random = Player("catch", [0]), ReplayBuffer(700), np.random.default_rng(0)
    for _ in range(700):
        buffer.add(stack_rows([player.advance(int(random.integers(3)))]))
    return buffer


def new_agent(config, device):
    return Agent(config.model.architecture((32, 32, 3), 3), config, torch.device(device))


def test_the_agent_learns_to_catch(tmp_path, device):
    # A policy that cannot see catches about 3.5 balls of 10. The mean of 16 episodes has a
    # standard error of 0.4, so it passes 6 at one of these looks with a chance below 1e-6.
    for steps in range(3360, CATCH.steps + 1, 1120):
        returns = open_run(train(replace(CATCH, steps=steps, device=device), tmp_path)).returns
        if returns.values[-16:].mean() > 6:
            break
    assert returns.values[:8].mean() < 6 < returns.values[-16:].mean()


def test_the_agent_learns_to_balance(tmp_path, device):
    # Random actions last 22 steps with a deviation of 12, so 8 such episodes never average 60.
    for steps in range(2000, 2 * CARTPOLE.steps, 400):
        returns = open_run(train(replace(CARTPOLE, steps=steps, device=device), tmp_path)).returns
        if returns.values[-8:].mean() > 60:
            break
    assert returns.values[:8].mean() < 60 < returns.values[-8:].mean()


@pytest.mark.parametrize(
    ("form", "measure"), [("printed", printed_tc_penalty), ("corrected", corrected_tc_penalty)]
)
def test_the_penalty_lowers_the_total_correlation_of_other_frames(replay, device, form, measure):
    def after_training(weight):
        config = replace(CATCH, batch=8, horizon=1, tc_weight=weight, tc_form=form)
        agent, random = new_agent(config, device), np.random.default_rng(0)
        for _ in range(25):
            agent.update(replay.sample(config.batch, config.length, random))
        frames = replay.sample(400, 1, random)["observation"][0]
        return measure(agent.world_model.embed(torch.from_numpy(frames))).item()

    assert after_training(3.0) < after_training(0.0) - 50


def test_a_snapshot_from_the_cpu_gives_the_same_update_on_each_device(replay, device, tmp_path):
    random, reference, other = (
        np.random.default_rng(0),
        new_agent(CATCH, "cpu"),
        new_agent(CATCH, device),
    )
    for _ in range(3):
        reference.update(replay.sample(CATCH.batch, CATCH.length, random))
    write_state(tmp_path / "agent.safetensors", reference.snapshot())
    other.restore(read_state(tmp_path / "agent.safetensors"))
    clips = replay.sample(CATCH.batch, CATCH.length, random)
    # Both draw the same noise. CUDA's TF32 convolutions can still flip a few sampled classes.
    tolerance = 0 if device == "cpu" else 0.1
    assert other.update(clips) == pytest.approx(
        reference.update(clips), rel=tolerance, abs=tolerance
    )


def test_one_update(benchmark, replay, device):
    agent = new_agent(CATCH, device)
    clips = replay.sample(CATCH.batch, CATCH.length, np.random.default_rng(0))
    before = agent.update(clips)
    after = benchmark.pedantic(agent.update, (clips,), rounds=10)  # its floats wait for the device
    assert after["reconstruction"] < before["reconstruction"]
    assert_dreamers_targets_conform(device)
